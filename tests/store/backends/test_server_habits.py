"""What real servers, and the gateways in front of them, do to a transfer."""

import contextlib
import http.server
import time
from types import SimpleNamespace

import pytest

from build_farm import DamagedStoreError, StoreError, UntrustedError, api
from build_farm.store.backends import watchdog
from build_farm.store.backends.registry import open_storage
from tests.support import registries, servers, synthetic
from tests.support.servers import s3_error

SIGN_IN = b"\n<!DOCTYPE html><html><body>Sign in<br></body></html>"


@pytest.fixture(params=["http", "s3", "oci"])
def remote(request, tmp_path):
    """A signed release behind a proxy. `fetch` takes it into a new store."""
    synthetic.release(tmp_path / "ci", targets=["gfx942"], size=20_000)
    api.keygen(tmp_path / "key")
    api.sign("demo", key=tmp_path / "key.key", store=tmp_path / "ci")
    with contextlib.ExitStack() as stack:
        if request.param == "http":
            proxy = stack.enter_context(servers.Proxy(stack.enter_context(servers.static_files(tmp_path / "ci"))))
            url = proxy.url
        else:
            if request.param == "s3":
                proxy, url = request.getfixturevalue("proxy"), request.getfixturevalue("bucket")
            else:
                proxy = stack.enter_context(servers.Proxy(f"http://{request.getfixturevalue('registry_server')}"))
                url = registries.new_repository(proxy.url.removeprefix("http://"))
            api.push("demo", url, store=tmp_path / "ci")

        def fetch():
            proxy.traffic()
            return api.fetch("demo", url, store=tmp_path / f"site-{time.time_ns()}", trust=tmp_path / "key.pub")

        yield SimpleNamespace(proxy=proxy, url=url, fetch=fetch)


@pytest.mark.parametrize(
    ("answer", "message"), [(s3_error(403, "AccessDenied"), "403"), ((200, {}, SIGN_IN), "HTML page")]
)
@pytest.mark.slow
def test_a_session_that_ends_at_any_request_is_not_reported_as_damage(remote, answer, message):
    remote.fetch()
    for last in range(len(remote.proxy.requests)):
        remote.proxy.before = lambda request, last=last: answer if len(remote.proxy.requests) > last else None
        with pytest.raises(StoreError, match=message) as error:
            remote.fetch()
        assert not isinstance(error.value, DamagedStoreError | UntrustedError)


@pytest.mark.parametrize("remote", ["http", "s3"], indirect=True)
def test_a_forbidden_pack_is_reported_with_its_status(remote):
    remote.proxy.before = lambda request: s3_error(403, "AccessDenied") if "/packs/" in request.path else None
    with pytest.raises(StoreError, match=r"cannot read .*/packs/.*403"):
        remote.fetch()


@pytest.mark.parametrize("remote", ["http", "oci"], indirect=True)
def test_the_user_agent_is_not_one_of_pythons(remote):
    remote.fetch()
    assert {request.headers["User-Agent"] for request in remote.proxy.requests} == {"build-farm"}


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n", b"HTTP/1.1 200 OK\r\nName: "])
@pytest.mark.parametrize("scheme", ["http", "s3", "oci"])
def test_a_server_that_drips_its_body_or_its_headers_is_given_up_on(scheme, start, tmp_path, monkeypatch):
    class Dripping(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(start)
            while not given_up:
                self.wfile.write(b"x")
                time.sleep(0.02)

    given_up = False
    monkeypatch.setattr(watchdog, "STALL_SECONDS", 0.2)
    with servers.serving(Dripping) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        try:
            with pytest.raises(StoreError, match="the server is too slow"):
                api.fetch(
                    "demo", "s3://bucket" if scheme == "s3" else f"{url.replace('http', scheme)}/farm", store=tmp_path
                )
        finally:
            given_up = True


def test_a_slow_download_that_makes_progress_is_waited_for(monkeypatch):
    class Steady(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            for _ in range(15):
                self.wfile.write(bytes(watchdog.CHUNK_BYTES))
                time.sleep(0.1)

    monkeypatch.setattr(watchdog, "STALL_SECONDS", 1.2)
    with servers.serving(Steady) as url:
        assert len(open_storage(url).read("file")) == 15 * watchdog.CHUNK_BYTES


def test_a_server_that_matches_only_unquoted_etags_still_loses_no_update(bucket, proxy):
    def like_ceph(request):
        if (etag := request.headers["If-Match"]) and etag.startswith('"'):
            return s3_error(412, "PreconditionFailed")
        if etag and rivals:
            rival.write("ref", rivals.pop())

    rival, rivals = open_storage(bucket), [b"second"]
    rival.write("ref", b"first")
    proxy.before = like_ceph
    open_storage(bucket).update("ref", lambda old: old + b" and ours")
    assert rival.read("ref") == b"second and ours"
