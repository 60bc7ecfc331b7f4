"""Read-only storage behind an HTTP(S) URL. Any server of static files works."""

from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urlsplit

from build_farm.model.errors import StoreError, UsageError
from build_farm.store.backends.base import MAX_DOCUMENT_BYTES, MAX_PACK_BYTES, ForbiddenError, OpenFile, Storage
from build_farm.store.backends.http_client import HttpClient, Response, login_of, open_response, read_body
from build_farm.store.backends.ranges import EXPIRED, TAIL, request_error

T = TypeVar("T")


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
        self._client = HttpClient()

    def read(self, name: str, span: str = "") -> bytes | None:
        limit, url = MAX_PACK_BYTES if span else MAX_DOCUMENT_BYTES, f"{self.location}/{name}"
        return self._get(url, span, lambda response: read_body(response, limit, url))

    def open(self, name: str) -> OpenFile | None:
        url = f"{self.location}/{name}"
        return self._get(url, TAIL, lambda response: open_response(response, url, lambda span: self.read(name, span)))

    def _get(self, url: str, span: str, consume: Callable[[Response], T]) -> T | None:
        def if_present(response: Response) -> T | None:
            if response.status in (404, 410, 416):  # An empty file has no range.
                return None
            if response.status < 300:
                return consume(response)
            remedy = EXPIRED if response.status in (401, 403) else "Check the URL."
            why = f"the server returned HTTP {response.status}. {remedy}"
            raise request_error("read", url, why, ForbiddenError if response.status == 403 else StoreError)

        headers = login_of(self.address, "Authorization") | ({"Range": span} if span else {})
        return self._client.request("GET", url + self._query, url, if_present, headers)
