"""Sending HTTP requests, with retries, redirects and proxies. Static file servers and registries share it."""

import os
import ssl
import tempfile
from base64 import b64encode
from collections.abc import Callable, Mapping
from ipaddress import ip_address
from typing import TypeVar
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse as Response
from urllib3.exceptions import HTTPError, MaxRetryError, ResponseError

from build_farm.store.backends.base import MAX_DOCUMENT_BYTES, MAX_PACK_BYTES, OpenFile
from build_farm.store.backends.directory import LocalFile, os_errors
from build_farm.store.backends.ranges import RemoteFile, chunks, request_error
from build_farm.store.backends.watchdog import CHUNK_BYTES, Upload, note_progress, watched

__all__ = ["HttpClient", "Response", "basic_auth", "is_loopback", "login_of", "open_response", "origin", "read_body"]

T = TypeVar("T")

_RETRY = urllib3.Retry(total=6, backoff_factor=0.08, backoff_jitter=0.1)
_MAX_REDIRECTS = 10
# Cloudflare refuses Python's default user agent.
_USER_AGENT = "build-farm"


class HttpClient:
    def __init__(self, *, proxy_loopback: bool = True) -> None:
        self._proxy_loopback = proxy_loopback
        self._pools: dict[tuple[int, str | None], urllib3.PoolManager] = {}

    def request(
        self,
        method: str,
        url: str,
        what: str,
        consume: Callable[[Response], T],
        headers: Mapping[str, str],
        body: bytes | None = None,
        *,
        verb: str = "read",
    ) -> T:
        """Return `consume(response)`, and retry both after a transient failure. Errors name `what`, never `url`."""

        def attempt() -> T:
            note_progress()
            with self._follow(method, url, headers, body) as response:
                if response.status in (408, 429) or (response.status >= 500 and response.status not in (501, 507)):
                    raise ResponseError(f"HTTP {response.status}")
                result = consume(response)
                if response.length_remaining is not None and response.length_remaining < CHUNK_BYTES:
                    response.drain_conn()  # Or the connection would be closed, and not reused.
                return result

        # The pool's own retries would not cover a streamed body, and would log the URL's query as a warning.
        retry = _RETRY
        while True:
            try:
                return watched(attempt, verb, what)
            except _RedirectLoopError:
                raise request_error(verb, what, "there are too many redirects. Check the URL.") from None
            except (HTTPError, ValueError) as error:
                if error.args and isinstance(cause := error.args[0], ssl.SSLCertVerificationError):
                    why = f"its certificate is not trusted ({cause.verify_message}). Name its CA in $SSL_CERT_FILE."
                    raise request_error(verb, what, why) from None
                try:
                    retry = retry.increment("GET", error=error)  # All our requests may be repeated, as a GET may.
                except MaxRetryError:
                    raise request_error(verb, what, f"the request failed ({error}). Check the URL.") from None
                retry.sleep()

    def _follow(self, method: str, url: str, given: Mapping[str, str], body: bytes | None) -> Response:
        """Follow redirects. Each hop chooses its own proxy, and the login stays with the first origin."""
        headers = {"User-Agent": _USER_AGENT, **given} | ({} if body is None else {"Content-Length": str(len(body))})
        for _ in range(_MAX_REDIRECTS + 1):
            response = self._pool(url).urlopen(
                method,
                url,
                body=Upload(body) if body else None,
                headers=headers,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
            response.url = url
            keeps_method = method in ("GET", "HEAD") or response.status in (307, 308)
            if not (location := response.get_redirect_location()) or not keeps_method:
                return response
            response.close()
            if origin(url := urljoin(url, location)) != origin(response.url):
                headers.pop("Authorization", None)
        raise _RedirectLoopError

    def _pool(self, url: str) -> urllib3.PoolManager:
        parts = urlsplit(url)
        is_direct = proxy_bypass(parts.netloc) or (not self._proxy_loopback and is_loopback(url))
        proxy = None if is_direct else getproxies().get(parts.scheme)
        # Keyed by process, since a forked child must not share its parent's connections.
        if (key := (os.getpid(), proxy)) not in self._pools:
            self._pools.setdefault(key, _connect(proxy))
        return self._pools[key]


class _RedirectLoopError(Exception):
    pass


def _connect(proxy: str | None) -> urllib3.PoolManager:
    if not proxy:
        return urllib3.PoolManager(maxsize=32, timeout=30, retries=False)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = login_of(proxy, "Proxy-Authorization")
    return urllib3.ProxyManager(proxy, proxy_headers=login, maxsize=32, timeout=30, retries=False)


def read_body(response: Response, limit: int, what: str) -> bytes:
    return b"".join(chunks(response.read, limit, what, is_range=response.status == 206))


def open_response(response: Response, what: str, get: Callable[[str], bytes | None]) -> OpenFile:
    """Open a file, given the response to a request for its tail. `get` reads another range."""
    if response.status == 206:
        tail = read_body(response, MAX_DOCUMENT_BYTES, what)
        return RemoteFile(what, tail, response.headers.get("Content-Range", ""), get)
    # The server ignores ranges and sends the whole file, so keep it.
    with os_errors("write", "a temporary file"), tempfile.TemporaryFile() as file:
        file.writelines(chunks(response.read, MAX_PACK_BYTES, what, is_range=False))
        file.flush()
        return LocalFile(os.dup(file.fileno()), what)


def origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def is_loopback(url: str) -> bool:
    try:
        return (host := urlsplit(url).hostname) == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


def basic_auth(user: str, password: str) -> str:
    return f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"


def login_of(url: str, header: str) -> dict[str, str]:
    """Return the header for the user and password in a URL, if it has any."""
    parts = urlsplit(url)
    return {header: basic_auth(unquote(parts.username), unquote(parts.password or ""))} if parts.username else {}
