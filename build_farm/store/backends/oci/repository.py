"""`Remote` on a repository of a container registry.

Each release is an artifact under a tag made of its digest. A ref's tag holds the same layers and the ref's document,
so any tool that copies or signs that one tag covers the whole release.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, compress
from typing import Self, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from build_farm.model.encoding import digest_of, hex_of, is_digest
from build_farm.model.errors import DamagedStoreError, StoreError, UsageError, listing
from build_farm.model.release import Ref
from build_farm.store.backends.base import Change, ForbiddenError, OpenFile
from build_farm.store.backends.oci.artifact import (
    EMPTY_CONFIG,
    RECENT_PREFIX,
    RELEASE_PREFIX,
    Artifact,
    Layer,
    decode_manifest,
    encode_manifest,
    ref_of,
    ref_tag,
    release_tag,
)
from build_farm.store.backends.oci.distribution import Distribution
from build_farm.store.backends.parallel import for_each
from build_farm.store.backends.remote import Part, Remote
from build_farm.store.documents import damaged
from build_farm.store.releases import MissingPackError, parse_layout

T = TypeVar("T")

_UPDATE_TRIES = 12


class _Names(Struct, frozen=True):
    """All that a repository needs to know of the documents: a ref's release, and a root's name."""

    release: str = ""
    name: str = ""


class Repository(Remote):
    remote = writable = True

    def __init__(self, url: str) -> None:
        self._registry = Distribution(url)
        self.location = self.address = self._registry.location
        # Each release as it was last read or written. One that came with a ref is read from that ref's manifest.
        self._seen: dict[str, Artifact] = {}

    @cached_property
    def listable(self) -> bool:  # type: ignore[override]
        """Ask the registry, since it depends on the credentials."""
        try:
            self._registry.list_tags()
        except ForbiddenError:
            return False
        return True

    def require_existing(self) -> Self:
        return self  # A mirror knows a repository only once a tag was pulled through it.

    def create(self) -> Self:
        self._registry.expect_push()
        return self

    def get_ref(self, ref: Ref) -> bytes | None:
        artifact = self._load(ref_tag(ref))
        return self._read(artifact.ref) if artifact else None

    def set_ref(self, ref: Ref, change: Change) -> None:
        def move(old: Artifact) -> Artifact:
            document = change(self._read_if_intact(old.ref))
            digest = _names(document).release
            release = is_digest(digest) and (self._load(release_tag(digest)) or self._find(digest))
            self._registry.put_blob(document)
            return replace(release or Artifact(), ref=Layer.of_ref(ref, document))

        self._update(ref_tag(ref), move)

    def delete_ref(self, ref: Ref) -> bool:
        tag = ref_tag(ref)
        manifest = self._registry.get_manifest(tag)
        if manifest is None or not (artifact := decode_manifest(manifest, f"{self.location}:{tag}")):
            return False
        if not self._registry.delete_tag(tag):
            if aliases := [name for name, other in self._ref_tags().items() if other == artifact and name != tag]:
                raise StoreError(
                    f"{self.location} cannot remove the tag {tag} without {listing(aliases)}, which another tool "
                    "copied from it. Set those again with `build-farm tag` first."
                )
            self._registry.delete_manifest(digest_of(manifest))
        return True

    def list_refs(self) -> list[Ref]:
        refs = filter(None, (ref_of(tag, artifact) for tag, artifact in self._ref_tags().items()))
        return sorted(refs, key=lambda ref: (ref.name, ref.tag or ""))

    def list_releases(self) -> list[str]:
        digests = {f"sha256:{tag.removeprefix(RELEASE_PREFIX)}" for tag in self._tags() if RELEASE_PREFIX in tag}
        digests.update(artifact.release or "" for artifact in self._ref_tags().values())
        return sorted(filter(is_digest, digests))

    def get_release(self, digest: str, part: Part) -> bytes | None:
        # The root is read first, so only that is worth a search.
        artifact = (
            self._find(digest) if part is Part.ROOT else self._seen.get(digest) or self._load(release_tag(digest))
        )
        return self._read(artifact.parts.get(part)) if artifact else None

    def put_release(self, digest: str, changes: Mapping[Part, Change]) -> None:
        def change(tagged: Artifact) -> Artifact:
            old = tagged if tagged.release else copied
            documents.update({part: it(self._read_if_intact(old.parts.get(part))) for part, it in changes.items()})
            parts = old.parts | {part: Layer.of_part(digest, part, data) for part, data in documents.items()}
            packs = self._pack_layers(digest, documents[Part.LAYOUT]) if Part.LAYOUT in documents else old.packs
            if (new := Artifact(parts, packs)).release != digest:
                raise damaged(f"{self.location}:{release_tag(digest)}", "it is missing")
            for_each(self, self._registry.put_blob, list(documents.values()))
            # The refs come first, so that a command that was killed in between still finds something to change.
            if old.release and new != old:
                self._refresh_refs(new)
            return new

        # Another tool may have copied only a ref's tag here.
        copied, documents = self._seen.get(digest, Artifact()), dict[Part, bytes]()
        release = self._update(release_tag(digest), change)
        if Part.ROOT in documents:
            with suppress(StoreError):  # It is only a hint, and tags may be immutable here.
                self._update(RECENT_PREFIX + _names(documents[Part.ROOT]).name, lambda _: release)

    def has_packs(self, names: Collection[str]) -> set[str]:
        return set(compress(names, for_each(self, self._registry.has_blob, [f"sha256:{name}" for name in names])))

    def open_pack(self, name: str) -> OpenFile | None:
        if file := self._registry.open_blob(f"sha256:{name}"):
            file.checksum = name  # A registry checks each upload against its digest.
        return file

    def put_pack(self, name: str, data: bytes) -> None:
        self._registry.put_blob(data)

    def related_packs(self, name: str, refs: Sequence[Ref]) -> set[str]:
        tags = {RECENT_PREFIX + name, *map(ref_tag, [Ref(name), *refs])}
        artifacts = filter(None, for_each(self, self._load_if_intact, sorted(tags)))
        return {hex_of(layer.digest) for artifact in artifacts for layer in artifact.packs}

    def _tags(self) -> list[str]:
        if (tags := self._registry.list_tags()) is None:
            raise StoreError(f"there is no repository at {self.location}. Check its name, or push to it first.")
        return tags

    def _ref_tags(self) -> dict[str, Artifact]:
        """Read every tag that holds a ref's document."""
        tags = [tag for tag in self._tags() if not tag.startswith((RELEASE_PREFIX, RECENT_PREFIX))]
        artifacts = zip(tags, for_each(self, self._peek, tags), strict=True)
        return {tag: artifact for tag, artifact in artifacts if artifact and artifact.ref}

    def _peek(self, tag: str) -> Artifact | None:
        manifest = self._registry.get_manifest(tag)
        return None if manifest is None else decode_manifest(manifest, f"{self.location}:{tag}")

    def _load(self, tag: str) -> Artifact | None:
        return self._remember(self._peek(tag))

    def _load_if_intact(self, tag: str) -> Artifact | None:
        return _if_intact(partial(self._load, tag))

    def _remember(self, artifact: Artifact | None) -> Artifact | None:
        if artifact and artifact.release:
            self._seen[artifact.release] = replace(artifact, ref=None)
        return artifact

    def _find(self, digest: str) -> Artifact | None:
        """Find a release under its own tag, else under a ref's, which may be all that another tool copied."""
        if artifact := self._seen.get(digest) or self._load(release_tag(digest)):
            return artifact
        others = self._ref_tags().values() if self.listable else ()
        return self._remember(next((artifact for artifact in others if artifact.release == digest), None))

    def _read(self, layer: Layer | None) -> bytes | None:
        if layer is None:
            return None
        if (data := self._registry.read_blob(layer.digest)) is None or digest_of(data) != layer.digest:
            why = "it is missing" if data is None else "its bytes do not match its digest"
            raise damaged(f"{self.location}@{layer.digest}", why)
        return data

    def _read_if_intact(self, layer: Layer | None) -> bytes | None:
        return _if_intact(partial(self._read, layer))

    def _pack_layers(self, digest: str, layout: bytes) -> tuple[Layer, ...]:
        def layer(name: str) -> Layer:
            if (size := self._registry.blob_size(f"sha256:{name}")) is None:
                raise MissingPackError(f"packs/{name} is gone from {self.location}. Push {digest} again.")
            return Layer.of_pack(name, size)

        return tuple(map(layer, sorted(set(chain(*parse_layout(digest, layout).values())))))

    def _refresh_refs(self, release: Artifact) -> None:
        """Give the tags of a release's refs its new signatures or targets."""

        def refresh(old: Artifact) -> Artifact:
            return replace(release, ref=old.ref) if old.release == release.release else old

        for tag, artifact in self._ref_tags().items():
            if artifact.release == release.release:
                self._update(tag, refresh)

    def _update(self, tag: str, change: Callable[[Artifact], Artifact]) -> Artifact:
        """Replace a tag's artifact, which is empty if the tag is absent.

        A registry has no conditional write. So the tag is read again just before it is written, which leaves a
        concurrent writer the time of one request to be overwritten in.
        """
        what, manifest = f"{self.location}:{tag}", self._registry.get_manifest(tag)
        for _ in range(_UPDATE_TRIES):
            old: Artifact | None = Artifact()
            with suppress(DamagedStoreError):
                old = old if manifest is None else decode_manifest(manifest, what)
            if old is None:
                raise UsageError(f"{what} is not a build-farm release, so it is not replaced. Use another repository.")
            self._remember(old)
            if (new := change(old)) != old:
                self._registry.put_blob(EMPTY_CONFIG)
                if manifest != (manifest := self._registry.get_manifest(tag)):
                    continue
                self._registry.put_manifest(tag, encode_manifest(new))
            self._remember(new)
            return new
        raise StoreError(f"cannot write {what}: other writers keep changing it. Try again.")


def _if_intact(read: Callable[[], T]) -> T | None:
    """Read for a writer, to which what is damaged is absent."""
    with suppress(DamagedStoreError):
        return read()
    return None


def _names(document: bytes) -> _Names:
    with suppress(msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode(document, type=_Names)
    return _Names()
