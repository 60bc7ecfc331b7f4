"""Reads manifest files, and folders of them."""

import difflib
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from build_farm.manifest.document import read_document
from build_farm.manifest.entries import KINDS
from build_farm.manifest.entries.common import Kind, common_fields
from build_farm.manifest.fields import (
    MAX_ERRORS,
    Fields,
    Mapping,
    Node,
    Scalar,
    TooManyErrorsError,
    WhyReserved,
    is_absent,
)
from build_farm.manifest.keys import Section
from build_farm.manifest.schema import KERNEL_KINDS, TOP_LEVEL, VERSION
from build_farm.model.errors import ManifestError, Position, Problem
from build_farm.model.manifest import MAX_VARIANTS, Entry, KernelEntry, Manifest, OpSpec, RecordedEntry


def read_manifests(
    paths: Iterable[str | os.PathLike[str]], why_reserved: WhyReserved = lambda *_: None
) -> tuple[list[Manifest], list[Problem]]:
    """Return the manifests, as far as they could be read, and all their problems.

    Problems are not raised, so that those which need the kernels can join them in one report. Only too many variants
    raise ManifestError, since they must not be expanded.
    """
    problems: list[Problem] = []
    manifests = [manifest for path in _files(paths, problems) if (manifest := _read(path, problems, why_reserved))]
    _check_unique([(manifest.name, manifest.at) for manifest in manifests], "manifest", problems)
    check_variant_count(manifests, problems)
    return manifests, problems


def check_variant_count(manifests: Sequence[Manifest], problems: list[Problem]) -> None:
    """Raise ManifestError, with `problems` too, if the entries list more than MAX_VARIANTS."""
    entries = [entry for manifest in manifests for entry in manifest.entries]
    if (total := sum(map(_variant_count, entries))) > MAX_VARIANTS:
        count, at = f"{total:,}" if total < 10**18 else "over 10^18", max(entries, key=_variant_count).at
        cause = f"the build lists {count} variants, most of them here; the limit is {MAX_VARIANTS:,}"
        problem = Problem.of("over-limit", at, cause, "shrink `matrix`, or build in parts", limit=MAX_VARIANTS)
        raise ManifestError([*problems, problem])


def _variant_count(entry: Entry) -> int:
    """How many variants the entry lists, before `exclude`."""
    if not isinstance(entry, KernelEntry):
        return max(len(entry.targets), 1)
    rows = sum(row.serves(target) for row in entry.configs for target in entry.targets) or len(entry.configs)
    return rows * math.prod(map(len, (entry.signatures, *entry.matrix.values())))


def _files(paths: Iterable[str | os.PathLike[str]], problems: list[Problem]) -> list[Path]:
    unique: dict[str, Path] = {}
    for path in map(Path, paths):
        files = [path]
        if os.path.isdir(path):
            files = sorted(f for f in path.glob("[!.]*") if f.suffix.lower() in (".yaml", ".yml") and f.is_file())
        if not files:
            at, remedy = Position(str(path), 0), "name the manifests' folder"
            problems.append(Problem.of("not-found", at, "has no .yaml or .yml file", remedy, path=path))
        for file in files:
            unique.setdefault(os.path.realpath(file), file)
    return list(unique.values())


def _read(path: Path, problems: list[Problem], why_reserved: WhyReserved) -> Manifest | None:
    try:
        return _manifest(path, Fields(problems, path.parent, why_reserved))
    except TooManyErrorsError:
        cause, at = f"has more than {MAX_ERRORS} errors, and the rest was not read", Position(str(path), 0)
        problems.append(Problem.of("over-limit", at, cause, "fix these first", limit=MAX_ERRORS))
        return None


def _manifest(path: Path, fields: Fields) -> Manifest | None:
    root = read_document(path, fields)
    if root is None or not _check_version(root, fields):
        return None
    top = Section(TOP_LEVEL, fields, root, "the manifest")
    listed = [(_kind_of(node), node) for node in top["kernels"]] + [(KINDS["op"], node) for node in top["ops"]]
    if not listed and isinstance(root, Mapping):
        cause = "the manifest has no `kernels` and no `ops`, so it yields nothing"
        fields.error("empty", top.position("kernels"), cause, "add an entry under `kernels`", name="kernels")
    names, items = [], list[Entry | OpSpec]()
    for kind, node in listed:
        keys = Section(kind.keys, fields, node, "an op" if kind.under == "ops" else f"a `{kind.key}` entry")
        names.append((keys["name"], node.at))
        items += kind.read(keys, common_fields(kind, keys, top, fields), fields)
    _check_unique(names, "entry", fields.problems)
    if recorded := next((item for item in items if isinstance(item, RecordedEntry)), None):
        for target in set(filter(None, top["targets"])).difference(*(item.targets for item in items)):
            cause = f"nothing is built for {target.name}: a recording describes only the target that it was made on"
            remedy = f"record on {target.name} too, or list it in this entry's `targets`"
            fields.warn("not-covered", recorded.at, cause, remedy, target=target.name)
    return Manifest(
        name=top["name"],
        at=top.position("name"),
        folder=os.path.abspath(path.parent),
        python_path=tuple(filter(None, top["python_path"])),
        entries=tuple(item for item in items if not isinstance(item, OpSpec)),
        warnings=tuple(sorted(set(fields.warnings))),
        ops=tuple(item for item in items if isinstance(item, OpSpec)),
    )


def _kind_of(node: Node) -> Kind:
    """The kind whose key the entry has, else the kind whose key it misspells."""
    written = node.items if isinstance(node, Mapping) else {}
    keys = [key for key in KERNEL_KINDS if key in written]
    keys += [near for key in written for near in difflib.get_close_matches(key, KERNEL_KINDS, n=1, cutoff=0.75)]
    return KERNEL_KINDS[keys[0] if keys else "kernel"]


def _check_version(root: Node, fields: Fields) -> bool:
    """Return False for a later version, whose keys cannot be checked."""
    node = root.items.get("version") if isinstance(root, Mapping) else None
    if node is None or is_absent(node) or (isinstance(node, Scalar) and node.text == str(VERSION)):
        return True
    if isinstance(node, Scalar) and type(node.value) is int and node.value > VERSION:
        cause = f"manifest version {node.value} is newer than version {VERSION}, which this build-farm reads"
        fields.error("unsupported", node.at, cause, "upgrade build-farm", version=node.value)
        return False
    fields.invalid(node.at, "unknown manifest version", f"write `version: {VERSION}`", name="version")
    return True


def _check_unique(names: Iterable[tuple[str, Position]], what: str, problems: list[Problem]) -> None:
    first: dict[str, Position] = {}
    for name, at in names:
        if name and name in first:
            cause = f"duplicate {what} name `{name}`; the first is at {first[name]}"
            problems.append(Problem.of("duplicate", at, cause, "rename one of the two", name=name))
        first.setdefault(name, at)
