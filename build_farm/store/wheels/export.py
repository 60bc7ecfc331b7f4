"""Writing a release as wheels. Their bytes depend on the release and its signatures, and not on the source store."""

import base64
import hashlib
import os
import re
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from build_farm._atomic import open_atomically
from build_farm.model.encoding import hex_of
from build_farm.model.errors import UsageError
from build_farm.model.release import Ref, parse_ref
from build_farm.model.results import Wheel, Wheels
from build_farm.store.backends.directory import Directory
from build_farm.store.backends.files import FileRemote
from build_farm.store.claims import Claim
from build_farm.store.pack_writer import PackWriter
from build_farm.store.refs.moves import move_ref
from build_farm.store.releases import StoredRelease, blobs_of_shard, write_release
from build_farm.store.trust import read_signatures
from build_farm.store.wheels.installed import FOLDER

_TAG = "py3-none-any"
_COMPRESSING_THREADS = 4
# A version in the normal form of PEP 440. The light install has no `packaging`.
_NUMBER = "(0|[1-9][0-9]*)"
_LABEL = f"({_NUMBER}|[0-9]*[a-z][a-z0-9]*)"
_VERSION = (
    rf"([1-9][0-9]*!)?{_NUMBER}(\.{_NUMBER})*((a|b|rc){_NUMBER})?(\.post{_NUMBER})?(\.dev{_NUMBER})?"
    rf"(\+{_LABEL}(\.{_LABEL})*)?"
)


def export_wheels(
    release: StoredRelease, ref: str, targets: Sequence[str], to: str | os.PathLike[str], version: str | None
) -> Wheels:
    """Write a wheel for each target. In it, the release has its name as a ref, and also the tag of `ref`."""
    name = release.root.name
    version = f"0+r{hex_of(release.digest)[:12]}" if version is None else _checked(version)
    refs = {Ref(name), *([named] if isinstance(named := parse_ref(ref), Ref) else [])}
    wheels = []
    try:
        os.makedirs(to, exist_ok=True)
        for target in targets:
            project = re.sub(r"[-_.]+", "-", f"{name}-kernels-{target}").lower()
            stem = f"{project.replace('-', '_')}-{version}"
            metadata = {
                "METADATA": f"Metadata-Version: 2.1\nName: {project}\nVersion: {version}\n"
                f"Summary: GPU kernels for {target}: the build-farm release {name}, {release.digest}\n",
                "WHEEL": f"Wheel-Version: 1.0\nGenerator: build-farm\nRoot-Is-Purelib: true\nTag: {_TAG}\n",
            }
            with tempfile.TemporaryDirectory(prefix=".wheel-", dir=to) as folder:
                _write_store(release, target, refs, folder)
                files = chain(
                    ((f"{FOLDER}/{name}/{target}/{file}", data) for file, data in _files(folder)),
                    ((f"{stem}.dist-info/{file}", text.encode()) for file, text in metadata.items()),
                )
                _write_archive(path := Path(to, f"{stem}-{_TAG}.whl"), files, f"{stem}.dist-info/RECORD")
            wheels.append(Wheel(os.fspath(path), project, version, target, path.stat().st_size))
    except OSError as error:
        raise UsageError(f"cannot export to {os.fspath(to)}: {error.strerror}. Choose a writable folder.") from None
    return Wheels(release.digest, name, tuple(wheels))


def _checked(version: str) -> str:
    if not re.fullmatch(_VERSION, version):
        raise UsageError(
            f"invalid --wheel-version {version!r}: give a package version in its normal form, such as 1.4.0, 1.4.0rc1 "
            "or 1.4.0+rocm7."
        )
    return version


def _write_store(release: StoredRelease, target: str, refs: Iterable[Ref], folder: str) -> None:
    """Pack one target afresh, as a first build does. The build's messages are left out, since they may hold paths."""
    store, claim = FileRemote(Directory(folder)).create(), Claim(None)
    shards = {ref.digest: release.blob(ref.digest, target) for ref in release.root.shards if ref.target == target}
    code = dict.fromkeys(chain(*(blobs_of_shard(digest, data) for digest, data in shards.items())))
    groups: list[Iterable[bytes]] = [[data] for data in shards.values()]
    groups.append(release.blob(digest, target) for digest in code)
    packs = {target: set(PackWriter(store, claim).pack(groups, _COMPRESSING_THREADS).values())}
    write_release(store, claim, release.root_bytes, packs, {}, read_signatures(release.store, release.digest))
    for ref in refs:
        move_ref(store, ref, release.digest)


def _files(folder: str) -> Iterator[tuple[str, bytes]]:
    for name in sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()):
        yield name, Path(folder, name).read_bytes()


def _write_archive(path: Path, files: Iterable[tuple[str, bytes]], record_name: str) -> None:
    """Write the files, and then their RECORD. Packs are compressed already, so nothing is deflated."""

    def add(name: str, data: bytes) -> None:
        member = zipfile.ZipInfo(name)  # Dated 1980.
        member.external_attr = 0o100644 << 16
        archive.writestr(member, data)

    record = []
    with open_atomically(path, durable=True) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in files:
            add(name, data)
            checksum = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            record.append(f"{name},sha256={checksum},{len(data)}\n")
        add(record_name, "".join([*record, f"{record_name},,\n"]).encode())
