"""What HTTP adds to the storage contract: logins, redirects, proxies and retries."""

import base64
import logging

import pytest
import urllib3

from build_farm import StoreError
from build_farm.store.backends import http_client
from build_farm.store.backends.registry import open_storage
from tests.support import servers

LOGIN = f"Basic {base64.b64encode(b'me:hunter@2').decode()}"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(http_client, "_RETRY", urllib3.Retry(total=2))
    for name in ("http_proxy", "HTTP_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "file").write_bytes(b"content")
    with servers.static_files(tmp_path) as url:
        yield url


@pytest.fixture
def front(files):
    with servers.Proxy(files) as server:
        yield server


def with_login(url):
    return url.replace("//", "//me:hunter%402@")


def test_a_redirect_is_followed_without_the_login(files, front):
    with servers.Proxy(files) as other:
        front.before = lambda request: (302, {"Location": f"{other.url}/file"}, b"")
        assert open_storage(f"{with_login(front.url)}?token=t").open("moved").read(0, 9) == b"content"
    (first,), (second,) = front.requests, other.requests
    assert (first.path, first.headers["Authorization"]) == ("/moved?token=t", LOGIN)
    assert (second.headers["Authorization"], second.headers["Range"]) == (None, first.headers["Range"])


def test_a_redirect_loop_is_an_error(front):
    front.before = lambda request: (302, {"Location": "/again"}, b"")
    with pytest.raises(StoreError, match="too many redirects"):
        open_storage(front.url).read("file")


def test_the_proxy_of_the_environment_is_used_unless_the_host_is_exempt(files, front, monkeypatch):
    front.before = lambda request: (200, {}, b"proxied")
    monkeypatch.setenv("http_proxy", with_login(front.url))
    assert open_storage(files).read("file") == b"proxied"
    assert [(r.path, r.headers["Proxy-Authorization"]) for r in front.requests] == [(f"{files}/file", LOGIN)]
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert open_storage(files).read("file") == b"content"


@pytest.mark.parametrize("method", ["read", "open"])
def test_a_server_error_and_a_truncated_body_are_retried(front, method):
    front.before = lambda request: (503, {}, b"") if len(front.requests) == 1 else None
    front.after = lambda request, body: body[:3] if len(front.requests) == 2 else body
    result = getattr(open_storage(front.url), method)("file")
    assert (result if method == "read" else result.read(0, 9), len(front.requests)) == (b"content", 3)


@pytest.mark.parametrize(("status", "requests"), [(503, 3), (401, 1), (400, 1)])
def test_only_a_transient_status_is_retried(front, status, requests):
    front.before = lambda request: (status, {}, b"")
    with pytest.raises(StoreError, match=f"HTTP {status}"):
        open_storage(front.url).read("file")
    assert len(front.requests) == requests


@pytest.mark.parametrize("as_proxy", [False, True])
def test_an_unreachable_server_is_reported_without_secrets(files, monkeypatch, caplog, as_proxy):
    down = with_login(f"http://127.0.0.1:{servers.free_port()}")
    monkeypatch.setenv("http_proxy", down if as_proxy else "")
    with caplog.at_level(logging.INFO), pytest.raises(StoreError, match="the request failed") as error:
        open_storage(f"{files if as_proxy else down}?token=hunter").read("file")
    assert "hunter" not in str(error.value) + caplog.text
