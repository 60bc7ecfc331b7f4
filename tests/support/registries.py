"""Debian's docker-registry on loopback: open, with a password, or with a token server; with or without TLS."""

import base64
import contextlib
import http.server
import json
import os
import socket
import subprocess
import time
from urllib.parse import parse_qs, urlsplit

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding

from tests.support import servers
from tests.support.project import wait_for

PASSWORD, REFRESH_TOKEN = "hunter2", "hunter2-refresh"
_HTPASSWD = "writer:$2b$04$eJJsOi6TL41AwqHmjJloreapVZwHiFrXNJfz6QKY8VZSzES/Ibqeu\n"


def basic(user, password=PASSWORD):
    return base64.b64encode(f"{user}:{password}".encode()).decode()


def new_repository(host):
    return f"oci://{host}/team/kernels-{os.urandom(6).hex()}"


@contextlib.contextmanager
def registry(folder, *, tls=None, auth=None, deletes=True):
    """Yield HOST:PORT. `tls` is a key and a certificate. `auth` is "password", or a TokenServer."""
    port = servers.free_port()
    config = {
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": f"{folder}/data"}, "delete": {"enabled": deletes}},
        "http": {"addr": f"127.0.0.1:{port}", "secret": "test"},
    }
    if tls:
        config["http"]["tls"] = {"key": str(tls[0]), "certificate": str(tls[1])}
    if auth == "password":
        (folder / "htpasswd").write_text(_HTPASSWD)
        config["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
    elif auth:
        names = {"service": "registry", "issuer": "tokens"}
        config["auth"] = {"token": names | {"realm": auth.url, "rootcertbundle": str(auth.certificate)}}
    (folder / "config.yml").write_text(json.dumps(config))
    command = [servers.find_tool("docker-registry"), "serve", folder / "config.yml"]
    server = subprocess.Popen(command, env={}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def is_ready():
        assert server.poll() is None
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    try:
        wait_for(is_ready)
        yield f"127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


class TokenServer(contextlib.ExitStack):
    """Signs tokens that the registry checks. `writer` and the refresh token may do anything, and others only pull."""

    def __init__(self, key, certificate):
        super().__init__()
        self.certificate, self.issued = certificate, []
        self._key = serialization.load_pem_private_key(key.read_bytes(), None)
        logins = {f"Basic {basic(user)}": user for user in ("writer", "reader")} | {None: "anonymous"}
        tokens = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def log_message(self, *_):
                pass

            def do_GET(self):
                self.answer(logins.get(self.headers["Authorization"]), parse_qs(urlsplit(self.path).query), "token")

            def do_POST(self):
                form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
                self.answer("writer" if form["refresh_token"] == [REFRESH_TOKEN] else None, form, "access_token")

            def answer(self, user, query, field):
                self.send_response(200 if user else 401)
                self.end_headers()
                if user:
                    token = tokens.sign(user, query["service"][0], " ".join(query["scope"]).split())
                    self.wfile.write(json.dumps({field: token}).encode())

        self.url = f"{self.enter_context(servers.serving(Handler))}/token"

    def sign(self, user, service, scopes):
        def encode(data):
            return base64.urlsafe_b64encode(data if isinstance(data, bytes) else json.dumps(data).encode()).strip(b"=")

        access = [
            {"type": kind, "name": name, "actions": actions.split(",") if user == "writer" else ["pull"]}
            for kind, name, actions in (scope.split(":") for scope in scopes)
        ]
        now, chain = int(time.time()), ["".join(self.certificate.read_text().splitlines()[1:-1])]
        claims = {"iss": "tokens", "aud": service, "sub": user, "nbf": now - 60, "exp": now + 600, "access": access}
        text = encode({"alg": "RS256", "x5c": chain}) + b"." + encode(claims | {"jti": str(len(self.issued))})
        self.issued.append((text + b"." + encode(self._key.sign(text, padding.PKCS1v15(), hashes.SHA256()))).decode())
        return self.issued[-1]
