"""A store behind a read-only HTTP(S) URL: any server of static files will do."""

import base64
import http.client
import os
import ssl
import tempfile
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from build_farm.model.errors import StoreError, UsageError
from build_farm.store.backends.base import (
    MAX_DOCUMENT_BYTES,
    MAX_PACK_BYTES,
    OpenFile,
    Stat,
    UnlistableError,
    too_large,
)
from build_farm.store.backends.directory import LocalFile, explained
from build_farm.store.backends.network import (
    TAIL_BYTES,
    PassingError,
    RemoteFile,
    read_bounded,
    whole_size,
    with_back_off,
    without_secrets,
)
from build_farm.store.backends.readonly import ReadOnly

T = TypeVar("T")
Answer = http.client.HTTPResponse

_TIMEOUT_SECONDS = 30


class Http(ReadOnly):
    remote = True

    def __init__(self, url: str) -> None:
        self.address = url
        try:
            parts = urlsplit(url)
            if not parts.hostname or parts.port == 0 or not url.isascii() or not url.isprintable() or " " in url:
                raise ValueError
        except ValueError:
            raise UsageError("that is no URL. Write https://HOST/PATH, with special characters as %XX.") from None
        self.location = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/")
        self._query = f"?{parts.query}" if parts.query else ""
        self._login = f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else ""
        self._has_read = False

    def read(self, name: str) -> bytes | None:
        return self._get(name, "", lambda answer: self._body(name, answer, MAX_DOCUMENT_BYTES))

    def open(self, name: str) -> OpenFile | None:
        def part(span: str) -> bytes | None:
            return self._get(name, span, lambda answer: self._body(name, answer, MAX_PACK_BYTES))

        def opened(answer: Answer) -> OpenFile:
            if answer.status != 206:
                return self._spooled(name, answer)
            tail = self._body(name, answer, MAX_DOCUMENT_BYTES)
            size = whole_size(answer.headers["Content-Range"], len(tail))
            return RemoteFile(f"{self.location}/{name}", size, tail, part)

        return self._get(name, f"bytes=-{TAIL_BYTES}", opened)

    def scan(self, folder: str) -> dict[str, Stat]:
        raise UnlistableError(f"{self.location} cannot be listed over HTTP. Name a release, or the store behind it.")

    def _body(self, name: str, answer: Answer, limit: int) -> bytes:
        data = read_bounded(answer, limit, f"{self.location}/{name}")
        _check_whole(answer)
        return data

    def _spooled(self, name: str, answer: Answer) -> LocalFile:
        """The server knows no ranges and sends all of the file, so keep it."""
        with explained("write", "a temporary file"):
            file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        with file:
            while chunk := answer.read(2**22):
                with explained("write", "a temporary file"):
                    file.write(chunk)
                if file.tell() > MAX_PACK_BYTES:
                    raise too_large(f"{self.location}/{name}", MAX_PACK_BYTES)
            _check_whole(answer)
            return LocalFile(os.dup(file.fileno()), f"{self.location}/{name}")

    def _get(self, name: str, span: str, take: Callable[[Answer], T]) -> T | None:
        def said(why: str) -> str:
            return f"cannot read {self.location}/{name}: {without_secrets(why)}"

        def attempt() -> T | None:
            request = urllib.request.Request(f"{self.location}/{name}{self._query}")
            if span:
                request.add_header("Range", span)
            if self._login:  # A redirect may lead to another host, which must not see it.
                login = base64.b64encode(self._login.encode()).decode()
                request.add_unredirected_header("Authorization", f"Basic {login}")
            try:
                with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as answer:
                    self._has_read = True
                    return take(answer)
            except urllib.error.HTTPError as error:
                # A public bucket calls an absent file forbidden, and an empty file has no range.
                if error.code in (404, 410, 416) or (error.code == 403 and self._has_read):
                    return None
                if error.code in (401, 403):
                    raise StoreError(said(f"access is refused (HTTP {error.code}). Check the credentials.")) from None
                kind = PassingError if error.code >= 500 or error.code in (408, 429) else StoreError
                raise kind(said(f"the server answers HTTP {error.code}. Check the URL, or try again.")) from None
            except (OSError, http.client.HTTPException, ValueError) as error:
                reason = getattr(error, "reason", error) if isinstance(error, urllib.error.URLError) else error
                if isinstance(reason, ssl.SSLCertVerificationError):
                    why = f"its certificate is not trusted ({reason.verify_message}). Name its CA in $SSL_CERT_FILE."
                    raise StoreError(said(why)) from None
                raise PassingError(said(f"the server is out of reach ({reason}). Check the URL.")) from None

        return with_back_off(attempt)


def _check_whole(answer: Answer) -> None:
    if answer.length:
        raise ConnectionError("the answer broke off")
