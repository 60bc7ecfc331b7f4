"""What storage behind a network shares: reading by ranges, trying again, and keeping secrets out of messages."""

import random
import re
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from build_farm.model.errors import StoreError
from build_farm.store.backends.base import MAX_PACK_BYTES, too_large

T = TypeVar("T")

# Opening a file reads its end, which is a pack's index, or all of a small pack.
TAIL_BYTES = 16 * 2**10
_TRIES = 7
_FIRST_PAUSE_SECONDS = 0.1


class PassingError(StoreError):
    """Another try may succeed."""


class _Body(Protocol):
    def read(self, size: int, /) -> bytes: ...


def with_back_off(attempt: Callable[[], T], tries: int = _TRIES) -> T:
    for done in range(tries - 1):
        try:
            return attempt()
        except PassingError:
            time.sleep(_FIRST_PAUSE_SECONDS * 2 ** min(done, 5) * random.uniform(0.5, 1))
    return attempt()


def without_secrets(text: str) -> str:
    """Any URL in `text` loses its user, password and query."""
    return re.sub(r"(://[^\s?]*)\?[^\s\"']*", r"\1", re.sub(r"://\S*@", "://", text))


def read_bounded(body: _Body, limit: int, what: str) -> bytes:
    chunks, size = [], 0
    while chunk := body.read(2**22):
        chunks.append(chunk)
        if (size := size + len(chunk)) > limit:
            raise too_large(what, limit)
    return b"".join(chunks)


def whole_size(content_range: str | None, received: int) -> int:
    """The size of a file, from the answer to a request for a part of it."""
    found = re.fullmatch(r"bytes \d+-\d+/(\d{1,18})", content_range or "")
    return int(found[1]) if found else received


class RemoteFile:
    remote = True

    def __init__(self, what: str, size: int, tail: bytes, part: Callable[[str], bytes | None], checksum: str = ""):
        """`part` takes the value of a Range header, and gives None if the file is gone."""
        if size > MAX_PACK_BYTES:
            raise too_large(what, MAX_PACK_BYTES)
        self.size = size
        self.checksum = checksum
        self._what = what
        self._tail = tail
        self._part = part

    def read(self, offset: int, size: int) -> bytes:
        end, tail_at = min(offset + size, self.size), self.size - len(self._tail)
        stop = min(end, tail_at)
        head = self._part(f"bytes={offset}-{stop - 1}") if offset < stop else b""
        if head is None or len(head) != max(stop - offset, 0):
            raise StoreError(f"{self._what} changed or went missing while it was read. Try again.")
        return head + self._tail[max(offset - tail_at, 0) : max(end - tail_at, 0)]
