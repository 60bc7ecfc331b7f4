"""Writing blobs. A build stages each code object as it arrives, and packs them all at its end."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import zstandard

from build_farm.model.encoding import digest_of, hex_of
from build_farm.model.errors import DamagedStoreError, NewerFormatError
from build_farm.store.documents import damaged, decompress
from build_farm.store.packs import Frame, Pack, encode_pack, open_pack
from build_farm.store.releases import pack_names
from build_farm.store.storage import Storage

# A larger frame compresses better, and takes longer to read one object from.
FRAME_BYTES = 2 * 2**20
PACK_BYTES = 64 * 2**20


class Objects:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._intact: dict[str, bool] = {}

    def stage(self, code: bytes) -> None:
        self._storage.write(f"staged/{hex_of(digest_of(code))}", zstandard.compress(code), durable=False)

    def unstage(self, digests: Iterable[str]) -> None:
        for name in set(self._storage.list("staged")).intersection(map(hex_of, digests)):
            self._storage.delete(f"staged/{name}")

    def sound(self, digests: Collection[str]) -> set[str]:
        """Those of `digests` that are here and undamaged."""
        # Staged ones first: a build beside us packs them before it deletes them.
        names = set(self._storage.list("staged"))
        staged = {digest for digest in digests if hex_of(digest) in names and self._staged(digest)}
        return staged | self.locate(set(digests) - staged).keys()

    def locate(self, digests: Collection[str]) -> dict[str, str]:
        """The name of an undamaged pack for each of `digests` that one holds."""
        found: dict[str, str] = {}
        missing = set(digests)
        for name in pack_names(self._storage):
            if missing and (pack := self._open(name)) and (here := missing.intersection(pack.digests())):
                if name not in self._intact:
                    self._intact[name] = pack.is_intact()
                if self._intact[name]:
                    found.update(dict.fromkeys(here, name))
                    missing -= here
        return found

    def read(self, digest: str) -> bytes:
        if code := self._staged(digest):
            return code
        for name in self.locate([digest]).values():
            if (pack := self._open(name)) and (code := pack.read(digest)):
                return code
        raise damaged(digest, "it went missing during the build")

    def pack(self, groups: Iterable[Iterable[bytes]], threads: int) -> list[str]:
        """Write blobs in order, as few packs as will hold them. No frame spans two groups."""
        names, frames, size = [], [], 0
        for frame in _compressed((run for group in groups for run in _runs(group)), threads):
            frames.append(frame)
            size += len(frame.data)
            if size >= PACK_BYTES:
                names.append(self._write(frames))
                frames, size = [], 0
        return [*names, self._write(frames)] if frames else names

    def _write(self, frames: Sequence[Frame]) -> str:
        data = encode_pack(frames)
        name = hex_of(digest_of(data))
        self._storage.write(f"packs/{name}", data)
        self._intact[name] = True
        return name

    def _open(self, name: str) -> Pack | None:
        try:
            pack = open_pack(name, self._storage.open(f"packs/{name}"))
        except NewerFormatError:
            return None
        return pack if isinstance(pack, Pack) else None

    def _staged(self, digest: str) -> bytes | None:
        data = self._storage.read(f"staged/{hex_of(digest)}")
        try:
            code = decompress(data, digest) if data else None
        except DamagedStoreError:
            return None
        return code if code and digest_of(code) == digest else None


def _runs(blobs: Iterable[bytes]) -> Iterator[list[bytes]]:
    run: list[bytes] = []
    size = 0
    for blob in blobs:
        run.append(blob)
        size += len(blob)
        if size >= FRAME_BYTES:
            yield run
            run, size = [], 0
    if run:
        yield run


def _compressed(runs: Iterable[list[bytes]], threads: int) -> Iterator[Frame]:
    """Like `Executor.map`, but it reads no further ahead than it must, to keep memory flat."""
    with ThreadPoolExecutor(threads) as executor:
        pending: deque[Future[Frame]] = deque()
        for run in runs:
            pending.append(executor.submit(Frame, run))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
