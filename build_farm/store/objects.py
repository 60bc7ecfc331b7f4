"""A store's blobs, for a writer. A build stages each code object as it arrives, and packs them all at its end."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import zstandard

from build_farm.model.encoding import digest_of, hex_of, is_digest
from build_farm.model.errors import DamagedStoreError, NewerFormatError
from build_farm.store.backends.base import Stat, Storage
from build_farm.store.claims import Claim
from build_farm.store.documents import damaged, decode_if_sound, decompress
from build_farm.store.packs import Frame, Pack, compress, encode_pack, open_pack
from build_farm.store.parallel import for_each, in_order
from build_farm.store.releases import Layout

# A larger frame compresses better, and takes longer to read one object from.
FRAME_BYTES = 2 * 2**20
PACK_BYTES = 64 * 2**20
_NEWEST_PACKS, _NEWEST_RELEASES = 16, 4


class Objects:
    def __init__(self, storage: Storage, claim: Claim) -> None:
        self.storage = storage
        self.claim = claim
        self._packs: dict[str, Pack] = {}
        self._intact: dict[str, bool] = {}

    def stage(self, code: bytes) -> None:
        self.storage.write(f"staged/{hex_of(digest_of(code))}", zstandard.compress(code), durable=False)

    def unstage(self, digests: Iterable[str]) -> None:
        for name in set(self.storage.scan("staged")).intersection(map(hex_of, digests)):
            self.storage.delete(f"staged/{name}")

    def sound(self, digests: Collection[str]) -> set[str]:
        """Those of `digests` that are here and undamaged."""
        # Staged ones first: a build beside us packs them before it deletes them.
        names = self.storage.scan("staged")
        staged = {digest for digest in digests if hex_of(digest) in names and self._staged(digest)}
        return staged | self.locate(set(digests) - staged).keys()

    def locate(self, digests: Collection[str], *, thorough: bool = True) -> dict[str, str]:
        """The name of an undamaged pack for each of `digests` that one holds. Those packs are claimed.

        Of a remote's packs, which may be thousands, the likely ones are searched. All are searched only if that
        leaves most of `digests` missing, and if `thorough`.
        """
        if not digests:
            return {}
        listed = self.storage.scan("packs")
        likely, others = likely_packs(self.storage, listed) if self.storage.remote else (list(listed), [])
        found = self._search(likely, listed, digests)
        if others and thorough and len(found) < len(digests) / 2:
            found = self._search(others, listed, digests)
        self.claim.keep(f"packs/{name}" for name in set(found.values()))
        # A `gc` that began before the claim may have removed one meanwhile.
        left = self.storage.scan("packs") if found else {}
        return {digest: name for digest, name in found.items() if name in left}

    def opened(self, name: str) -> Pack:
        """A pack that was located or written."""
        if name not in self._packs:
            pack = open_pack(name, self.storage.open(f"packs/{name}"))
            if not isinstance(pack, Pack):
                raise pack
            self._packs[name] = pack
        return self._packs[name]

    def read(self, digest: str) -> bytes:
        if code := self._staged(digest):
            return code
        # A build beside us has packed it, and then most likely its neighbours too.
        known = [name for name, pack in self._packs.items() if self._intact.get(name) and digest in pack.places()]
        for name in known or self.locate([digest]).values():
            if code := self.opened(name).read(digest):
                return code
        raise damaged(digest, "it went missing during the build")

    def pack(self, groups: Iterable[Iterable[bytes]], threads: int) -> dict[str, str]:
        """Compress blobs in order and write them. No frame spans two groups."""
        return self.write(in_order(compress, (run for group in groups for run in _runs(group)), threads))

    def write(self, frames: Iterable[Frame]) -> dict[str, str]:
        """Write as few packs as will hold the frames, and return the pack of each blob."""
        placed: dict[str, str] = {}
        batch, size = [], 0
        for frame in frames:
            batch.append(frame)
            if (size := size + len(frame.data)) >= PACK_BYTES:
                placed |= self._write(batch)
                batch, size = [], 0
        return placed | self._write(batch) if batch else placed

    def _write(self, frames: Sequence[Frame]) -> dict[str, str]:
        data = encode_pack(frames)
        name = hex_of(digest_of(data))
        self.claim.keep([f"packs/{name}"])  # An old pack of the same bytes may be on its way out.
        self.storage.write(f"packs/{name}", data)
        self._packs.pop(name, None)
        self._intact[name] = True
        return {digest: name for frame in frames for digest in frame.blobs}

    def _search(self, names: Iterable[str], listed: Mapping[str, Stat], digests: Collection[str]) -> dict[str, str]:
        """Among these packs, and all that were of use before."""
        new = [name for name in names if is_digest(f"sha256:{name}") and name not in self._packs]
        relevant = for_each(self.storage, lambda name: self._relevant(name, digests), new)
        self._packs |= {pack.name: pack for pack in relevant if pack}
        found: dict[str, str] = {}
        missing = set(digests)
        # The largest first, so that a release needs few.
        for name in sorted(self._packs.keys() & listed, key=lambda name: (-listed[name].size, name)):
            if (here := missing.intersection(self._packs[name].places())) and self._is_intact(self._packs[name]):
                found.update(dict.fromkeys(here, name))
                missing -= here
        return found

    def _relevant(self, name: str, digests: Collection[str]) -> Pack | None:
        """The pack, if it lists one of `digests`. No other is kept open, since a store may have thousands."""
        with suppress(NewerFormatError, DamagedStoreError):
            pack = open_pack(name, self.storage.open(f"packs/{name}"))
            if isinstance(pack, Pack) and not pack.places().keys().isdisjoint(digests):
                return pack
        return None

    def _is_intact(self, pack: Pack) -> bool:
        if pack.name not in self._intact:
            self._intact[pack.name] = pack.file.checksum == pack.name or pack.is_intact()
        return self._intact[pack.name]

    def _staged(self, digest: str) -> bytes | None:
        file = self.storage.open(f"staged/{hex_of(digest)}")
        try:
            code = decompress(file.read(0, file.size), digest) if file else None
        except DamagedStoreError:
            return None
        return code if code and digest_of(code) == digest else None


def likely_packs(storage: Storage, listed: Mapping[str, Stat]) -> tuple[list[str], list[str]]:
    """The newest packs and those of the newest releases; and all others, the newest first."""

    def newest(files: Mapping[str, Stat]) -> list[str]:
        names = (name for name in files if is_digest(f"sha256:{name.removesuffix('.json')}"))
        return sorted(names, key=lambda name: -files[name].modified)

    def packs_of(name: str) -> list[str]:
        layout = None
        with suppress(NewerFormatError):
            layout = decode_if_sound(storage.read(f"layouts/{name}"), Layout, name)
        return [pack for own in layout.packs.values() for pack in own] if layout else []

    names = newest(listed)
    likely = set(names[:_NEWEST_PACKS])
    if len(names) > _NEWEST_PACKS:
        likely.update(*for_each(storage, packs_of, newest(storage.scan("layouts"))[:_NEWEST_RELEASES]))
    return [name for name in names if name in likely], [name for name in names if name not in likely]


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
