"""What HTTP and S3 share: reading a file by ranges, bounded downloads, and messages without secrets."""

import re
from collections.abc import Callable, Iterator

from build_farm.model.errors import StoreError
from build_farm.store.backends.base import MAX_PACK_BYTES, check_size

# Opening a file reads this range: a pack's index, or all of a small pack.
TAIL = f"bytes=-{16 * 2**10}"


class RemoteFile:
    remote = True
    checksum = ""

    def __init__(self, what: str, tail: bytes, content_range: str, get: Callable[[str], bytes | None]) -> None:
        """`tail` and `content_range` are the response for TAIL. `get` reads another range; None if the file is gone."""
        total = re.fullmatch(r"bytes \d+-\d+/(\d{1,18})", content_range)
        self.size = int(total[1]) if total else len(tail)
        check_size(self.size, MAX_PACK_BYTES, what)
        self._what = what
        self._tail = tail
        self._get = get

    def read(self, offset: int, size: int) -> bytes:
        end, tail_at = min(offset + size, self.size), self.size - len(self._tail)
        stop = min(end, tail_at)
        head = self._get(f"bytes={offset}-{stop - 1}") if offset < stop else b""
        if head is None or len(head) != max(stop - offset, 0):
            raise StoreError(f"{self._what} changed or went missing while it was read. Try again.")
        return head + self._tail[max(offset - tail_at, 0) : max(end - tail_at, 0)]


def chunks(read: Callable[[int], bytes], limit: int, what: str) -> Iterator[bytes]:
    """Yield a response's body, and fail once it exceeds `limit`."""
    size = 0
    while chunk := read(2**22):
        check_size(size := size + len(chunk), limit, what)
        yield chunk


def request_error(verb: str, url: str, why: str) -> StoreError:
    """Describe a failed request. Any URL in `why` loses its user, password and query."""
    why = re.sub(r"(://[^\s?]*)\?[^\s\"']*", r"\1", re.sub(r"://\S*@", "://", why))
    return StoreError(f"cannot {verb} {url}: {why}")
