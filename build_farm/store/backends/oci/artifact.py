"""A release as an OCI artifact, and the OCI tags of releases and refs."""

from collections.abc import Iterable
from typing import Self

import msgspec
from msgspec import Struct

from build_farm.model.encoding import digest_of, hex_of, is_digest
from build_farm.model.release import Ref, is_name
from build_farm.store.backends.oci.distribution import MANIFEST_TYPE
from build_farm.store.backends.remote import UNTAGGED, Part, ref_path
from build_farm.store.documents import damaged

EMPTY_CONFIG = b"{}"
RELEASE_PREFIX, RECENT_PREFIX, HASHED_PREFIX = "_release-", "_recent-", "_ref-"
_SEPARATOR = "__"
_MAX_TAG_LENGTH = 128

_ARTIFACT_TYPE = "application/vnd.build-farm.release.v1"
_PACK_TYPE = "application/vnd.build-farm.pack.v1"
_REF_TYPE = "application/vnd.build-farm.ref.v1+json"
_PART_TYPES = {part: f"application/vnd.build-farm.{part.name.lower()}.v1+json" for part in Part}
_TITLE = "org.opencontainers.image.title"


class Layer(Struct, frozen=True, rename="camel", omit_defaults=True):
    """An OCI descriptor. Its title is the path that the blob has in a store of files."""

    media_type: str
    digest: str
    size: int
    annotations: dict[str, str] = {}

    @classmethod
    def of_pack(cls, name: str, size: int) -> Self:
        return cls(_PACK_TYPE, f"sha256:{name}", size, {_TITLE: f"packs/{name}"})

    @classmethod
    def of_part(cls, release: str, part: Part, data: bytes) -> Self:
        return cls(_PART_TYPES[part], digest_of(data), len(data), {_TITLE: part.path(release)})

    @classmethod
    def of_ref(cls, ref: Ref, data: bytes) -> Self:
        return cls(_REF_TYPE, digest_of(data), len(data), {_TITLE: ref_path(ref)})

    @property
    def title(self) -> str:
        return self.annotations.get(_TITLE, "")


class Artifact(Struct, frozen=True):
    """A release's documents and packs. Under a ref's tag, it also holds the ref's document."""

    parts: dict[Part, Layer] = {}
    packs: tuple[Layer, ...] = ()
    ref: Layer | None = None

    @property
    def release(self) -> str | None:
        return self.parts[Part.ROOT].digest if Part.ROOT in self.parts else None


class _Typed(Struct, frozen=True, rename="camel"):
    artifact_type: str | None = None


class _Manifest(Struct, frozen=True, rename="camel"):
    schema_version: int
    media_type: str
    artifact_type: str
    config: Layer
    layers: tuple[Layer, ...]


def encode_manifest(artifact: Artifact) -> bytes:
    config = Layer("application/vnd.oci.empty.v1+json", digest_of(EMPTY_CONFIG), len(EMPTY_CONFIG))
    layers = (*map(artifact.parts.get, Part), *artifact.packs, artifact.ref)
    return msgspec.json.encode(_Manifest(2, MANIFEST_TYPE, _ARTIFACT_TYPE, config, tuple(filter(None, layers))))


def decode_manifest(data: bytes, what: str) -> Artifact | None:
    """Return None for the manifest of something else, such as an image or a signature."""
    try:
        if msgspec.json.decode(data, type=_Typed).artifact_type != _ARTIFACT_TYPE:
            return None
        layers = msgspec.json.decode(data, type=_Manifest).layers
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise damaged(what, str(error)) from None
    if not all(is_digest(layer.digest) for layer in layers):
        raise damaged(what, "it lists an invalid digest")
    by_type = {layer.media_type: layer for layer in layers}
    parts = {part: by_type[kind] for part, kind in _PART_TYPES.items() if kind in by_type}
    return Artifact(parts, tuple(layer for layer in layers if layer.media_type == _PACK_TYPE), by_type.get(_REF_TYPE))


def release_tag(digest: str) -> str:
    return RELEASE_PREFIX + hex_of(digest)


def ref_tag(ref: Ref) -> str:
    """Return NAME or NAME__TAG, or a hash where that would be ambiguous or too long."""
    tag = f"{ref.name}{_SEPARATOR}{ref.tag}" if ref.tag else ref.name
    is_usable = len(tag) <= _MAX_TAG_LENGTH and _as_ref(tag.split(_SEPARATOR, 1)) == ref
    return tag if is_usable else HASHED_PREFIX + hex_of(digest_of(str(ref).encode()))


def ref_of(tag: str, artifact: Artifact) -> Ref | None:
    """Return the ref that an OCI tag stands for, if any."""
    if not artifact.ref:
        return None
    if tag.startswith(HASHED_PREFIX):
        ref = _as_ref(artifact.ref.title.removesuffix(f"/{UNTAGGED}").split("/")[1:3])
    else:
        ref = _as_ref(tag.split(_SEPARATOR, 1))
    return ref if ref and ref_tag(ref) == tag else None


def _as_ref(parts: Iterable[str]) -> Ref | None:
    names = list(parts)
    return Ref(*names) if names and all(map(is_name, names)) else None
