"""Read-only storage behind an HTTP(S) URL. Any server of static files works."""

import os
import ssl
import tempfile
from base64 import b64encode
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import HTTPError, MaxRetryError, ResponseError

from build_farm.model.errors import UsageError
from build_farm.store.backends.base import MAX_DOCUMENT_BYTES, MAX_PACK_BYTES, OpenFile, Storage
from build_farm.store.backends.directory import LocalFile, os_errors
from build_farm.store.backends.ranges import TAIL, RemoteFile, chunks, request_error

T = TypeVar("T")

_RETRY = urllib3.Retry(total=6, backoff_factor=0.08, backoff_jitter=0.1)
_MAX_REDIRECTS = 10


class Http(Storage):
    remote = True

    def __init__(self, url: str) -> None:
        self.address = url
        try:
            parts = urlsplit(url)
            if not parts.hostname or parts.port == 0 or not url.isascii() or not url.isprintable() or " " in url:
                raise ValueError
        except ValueError:
            raise UsageError("invalid URL. Write https://HOST/PATH, with special characters as %XX.") from None
        self.location = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/")
        self._query = f"?{parts.query}" if parts.query else ""
        self._pools: dict[tuple[int, str | None], urllib3.PoolManager] = {}
        self._has_read = False

    def read(self, name: str, span: str = "") -> bytes | None:
        limit, url = MAX_PACK_BYTES if span else MAX_DOCUMENT_BYTES, f"{self.location}/{name}"
        return self._get(url, span, lambda response: b"".join(chunks(response.read, limit, url)))

    def open(self, name: str) -> OpenFile | None:
        def as_file(response: urllib3.BaseHTTPResponse) -> OpenFile:
            if response.status == 206:
                tail = b"".join(chunks(response.read, MAX_DOCUMENT_BYTES, url))
                return RemoteFile(url, tail, response.headers.get("Content-Range", ""), lambda s: self.read(name, s))
            # The server ignores ranges and sends the whole file, so keep it.
            with os_errors("write", "a temporary file"), tempfile.TemporaryFile() as file:
                file.writelines(chunks(response.read, MAX_PACK_BYTES, url))
                file.flush()
                return LocalFile(os.dup(file.fileno()), url)

        url = f"{self.location}/{name}"
        return self._get(url, TAIL, as_file)

    def _get(self, url: str, span: str, consume: Callable[[urllib3.BaseHTTPResponse], T]) -> T | None:
        # The pool's own retries would not cover a streamed body, and would log the URL's query as a warning.
        retry = _RETRY
        while True:
            try:
                with self._request(url + self._query, {"Range": span} if span else {}) as response:
                    return consume(response) if self._is_present(url, response.status) else None
            except (HTTPError, ValueError) as error:
                if error.args and isinstance(cause := error.args[0], ssl.SSLCertVerificationError):
                    why = f"its certificate is not trusted ({cause.verify_message}). Name its CA in $SSL_CERT_FILE."
                    raise request_error("read", url, why) from None
                try:
                    retry = retry.increment("GET", error=error)
                except MaxRetryError:
                    raise request_error("read", url, f"the request failed ({error}). Check the URL.") from None
                retry.sleep()

    def _is_present(self, url: str, status: int) -> bool:
        # A public bucket reports an absent file as forbidden, and an empty file has no range.
        if status in (404, 410, 416) or (status == 403 and self._has_read):
            return False
        if status >= 500 or status in (408, 429):
            raise ResponseError(f"HTTP {status}")
        if status >= 300:
            remedy = "Check the credentials." if status in (401, 403) else "Check the URL."
            raise request_error("read", url, f"the server returned HTTP {status}. {remedy}")
        self._has_read = True
        return True

    def _request(self, url: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
        """Send a GET and follow redirects. Each hop chooses its own proxy, and only the first gets the login."""
        login = _basic_auth("Authorization", self.address)
        for _ in range(_MAX_REDIRECTS + 1):
            response = self._pool(url).request(
                "GET", url, headers=headers | login, redirect=False, preload_content=False, decode_content=False
            )
            if not (location := response.get_redirect_location()):
                return response
            response.close()
            url, login = urljoin(url, location), {}
        raise request_error("read", self.location, "there are too many redirects. Check the URL.")

    def _pool(self, url: str) -> urllib3.PoolManager:
        parts = urlsplit(url)
        proxy = None if proxy_bypass(parts.netloc) else getproxies().get(parts.scheme)
        # Keyed by process, since a forked child must not share its parent's connections.
        if (key := (os.getpid(), proxy)) not in self._pools:
            self._pools[key] = _connect(proxy)
        return self._pools[key]


def _connect(proxy: str | None) -> urllib3.PoolManager:
    if not proxy:
        return urllib3.PoolManager(maxsize=32, timeout=30, retries=False)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = _basic_auth("Proxy-Authorization", proxy)
    return urllib3.ProxyManager(proxy, proxy_headers=login, maxsize=32, timeout=30, retries=False)


def _basic_auth(header: str, url: str) -> dict[str, str]:
    parts = urlsplit(url)
    login = b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
    return {header: f"Basic {login}"} if parts.username else {}
