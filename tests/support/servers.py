"""Real servers on loopback, and a proxy that counts and disturbs what goes to one."""

import contextlib
import functools
import http.client
import http.server
import logging
import os
import shutil
import socket
import subprocess
import threading
import urllib.request
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tests.support.project import REPOSITORY, wait_for

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "dummy-key",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-for-tests",
    "AWS_DEFAULT_REGION": "us-east-1",
}
on_both_servers = pytest.mark.parametrize("bucket", ["moto", "minio"], indirect=True)


def find_tool(name):
    folders = [f"{REPOSITORY}/.tools/{folder}/bin" for folder in ("s3", "oci", "registry/usr")]
    return shutil.which(name, path=os.pathsep.join([*folders, os.environ["PATH"]]))


def self_signed(folder):
    """Write a key and its certificate for 127.0.0.1, and return their paths."""
    key, certificate = folder / "tls.key", folder / "tls.crt"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
    subprocess.run([*command, *subject], check=True, capture_output=True)
    return key, certificate


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def moto():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    finally:
        server.stop()


@contextlib.contextmanager
def minio(folder):
    address = f"127.0.0.1:{free_port()}"
    env = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": CREDENTIALS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": CREDENTIALS["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [find_tool("minio"), "server", "--quiet", "--address", address, f"{folder}/data"]
    server = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def is_ready():
        assert server.poll() is None
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{address}/minio/health/cluster"):
            return True

    try:
        wait_for(is_ready)
        yield f"http://{address}"
    finally:
        server.kill()
        server.wait()


@functools.cache
def s3_client(endpoint):
    import boto3

    return boto3.client("s3", endpoint_url=endpoint)


def new_bucket(endpoint):
    name = f"test-{os.urandom(6).hex()}"
    s3_client(endpoint).create_bucket(Bucket=name)
    return name


@contextlib.contextmanager
def serving(handler, context=None):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    if context:
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield f"http{'s' if context else ''}://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def static_files(folder, context=None):
    """Python's own file server, which does not support ranges."""

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    return serving(functools.partial(Quiet, directory=str(folder)), context)


def s3_error(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode()


class Proxy(contextlib.ExitStack):
    """`before(request)` may change a request, or answer it with (status, headers, body). `after` may cut the body."""

    def __init__(self, endpoint):
        super().__init__()
        self.requests = []
        self.before = lambda request: None
        self.after = lambda request, body: body
        self._upstream = urlsplit(endpoint).netloc
        proxy = self

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def log_message(self, *_):
                pass

            def relay(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                request = SimpleNamespace(method=self.command, path=self.path, headers=self.headers, size=len(body))
                proxy.requests.append(request)
                status, headers, whole = proxy.before(request) or proxy._forward(request, body)
                length = headers.get("Content-Length", 0) if self.command == "HEAD" else len(whole)
                sent = proxy.after(request, whole)
                request.size += len(sent)
                self.send_response_only(status)
                for name, value in (headers | {"Content-Length": length}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.close_connection = len(sent) < len(whole)
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(sent)

            do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = relay

        self.url = self.enter_context(serving(Handler))

    def traffic(self):
        """The number of requests and of bytes since the last call."""
        requests, self.requests = self.requests, []
        return len(requests), sum(request.size for request in requests)

    def _forward(self, request, body):
        with contextlib.closing(http.client.HTTPConnection(self._upstream)) as upstream:
            headers = {name: value for name, value in request.headers.items() if name.lower() != "expect"}
            upstream.request(request.method, request.path, body, headers)
            response = upstream.getresponse()
            dropped = ("transfer-encoding", "connection")
            return (
                response.status,
                {k.title(): v for k, v in response.getheaders() if k.lower() not in dropped},
                response.read(),
            )
