"""What the network back ends share: reading a file by ranges, bounded downloads, and messages without secrets."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator

from build_farm.model.errors import StoreError
from build_farm.store.backends.base import MAX_PACK_BYTES, check_size
from build_farm.store.backends.watchdog import CHUNK_BYTES, note_progress

# Opening a file reads this range: a pack's index, or all of a small pack.
TAIL_BYTES = 16 * 2**10
TAIL = f"bytes=-{TAIL_BYTES}"
EXPIRED = "Check the credentials, which may have expired."
WEB_PAGE = "the server sent an HTML page instead, such as a sign-in page. Check the URL and the credentials."
# No file of a store starts like this. Content-Type is no guide, since servers guess it.
_MARKUP = re.compile(rb"\s*<(!|\?xml|(html|head|body|meta|title|script|form|div|h1|a|p)\b)", re.IGNORECASE)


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


def chunks(read: Callable[[int], bytes], limit: int, what: str, *, is_range: bool) -> Iterator[bytes]:
    """Yield a response's body. Fail if it is a web page, or once it exceeds `limit`."""
    size = 0
    while chunk := read(CHUNK_BYTES):
        note_progress()
        if not size and not is_range and _MARKUP.match(chunk.removeprefix(BOM_UTF8)):
            raise request_error("read", what, WEB_PAGE)
        check_size(size := size + len(chunk), limit, what)
        yield chunk


def request_error(verb: str, url: str, why: str, kind: type[StoreError] = StoreError) -> StoreError:
    """Describe a failed request. Any URL in `why` loses its user, password and query."""
    why = re.sub(r"(://[^\s?]*)\?[^\s\"']*", r"\1", re.sub(r"://\S*@", "://", why))
    return kind(f"cannot {verb} {url}: {why}")
