"""Manifest files, and folders of them."""

import os
from collections.abc import Iterable
from pathlib import Path

from build_farm.manifest.document import Mapping, Node, Scalar, read_document
from build_farm.manifest.entries.kernel import DEFAULT_KEYS, combinations, read_defaults, read_entry
from build_farm.manifest.entries.op import read_op
from build_farm.manifest.fields import Fields, is_absent
from build_farm.model.errors import ManifestError, Position, Problem, did_you_mean
from build_farm.model.manifest import MAX_VARIANTS, Entry, Manifest, RecordedEntry

VERSION = 1
_KEYS = ("version", "name", "python_path", "kernels", "ops", *DEFAULT_KEYS)


def read_manifests(paths: Iterable[str | os.PathLike[str]]) -> tuple[list[Manifest], list[Problem]]:
    """What could be read, and all that is wrong with it.

    The manifests come back despite problems, so that those which need the kernels can join them in one
    report. Only a variant count past the limit raises, since it must not be expanded.
    """
    fields = Fields([])
    manifests = [manifest for path in _files(paths, fields) if (manifest := _read(path, fields))]
    _check_unique(manifests, "manifest", fields)
    entries = [entry for manifest in manifests for entry in manifest.entries]
    if (total := sum(map(combinations, entries))) > MAX_VARIANTS:
        count = f"{total:,}" if total < 10**18 else "over 10^18"
        cause = f"the build lists {count} variants, most of them here; the limit is {MAX_VARIANTS:,}"
        fields.note(max(entries, key=combinations).at, cause, "shrink `matrix`, or build in parts")
        raise ManifestError(fields.problems)
    return manifests, fields.problems


def _files(paths: Iterable[str | os.PathLike[str]], fields: Fields) -> list[Path]:
    files: dict[str, Path] = {}
    for path in map(Path, paths):
        found = [path]
        if os.path.isdir(path):
            found = sorted(
                file for file in path.glob("[!.]*") if file.suffix.lower() in (".yaml", ".yml") and file.is_file()
            )
            if not found:
                fields.note(Position(str(path), 0), "has no .yaml or .yml file", "name the manifests' folder")
        for file in found:
            files.setdefault(os.path.realpath(file), file)
    return list(files.values())


def _read(path: Path, fields: Fields) -> Manifest | None:
    root = read_document(path, fields.problems)
    if root is None or not _is_our_version(root, fields):
        return None
    has_ops = isinstance(root, Mapping) and bool(fields.several(root.items.get("ops")))
    keys = fields.record(root, "the manifest", _KEYS, required=("version", "name", *["kernels"] * (not has_ops)))
    defaults = read_defaults(keys, path.parent, fields)
    nodes = fields.several(keys.get("kernels"))
    if not nodes and not has_ops and not is_absent(keys.get("kernels")):
        fields.note(keys["kernels"].at, "`kernels` is empty, so the manifest yields nothing", "add an entry")
    fields.warnings = []
    read = [read_entry(node, defaults, fields) for node in nodes]
    read += [read_op(node, defaults, fields) for node in fields.several(keys.get("ops"))]
    _check_unique((written for written, _ in read), "entry", fields)
    entries = [entry for _, own in read for entry in own]
    if recorded := next((entry for entry in entries if isinstance(entry, RecordedEntry)), None):
        for target in set(defaults.targets or ()).difference(*(entry.targets for entry in entries)):
            cause = f"nothing is built for {target.name}: a recording describes only the target that it was made on"
            fields.warn(recorded.at, cause, f"record on {target.name} too, or list it in this entry's `targets`")
    folder = Path(os.path.abspath(path)).parent
    return Manifest(
        name=fields.name(keys.get("name")) or "",
        at=keys.get("name", root).at,
        folder=str(folder),
        python_path=_python_path(keys.get("python_path"), folder, fields),
        entries=tuple(entries),
        warnings=tuple(sorted(set(fields.warnings))),
    )


def _is_our_version(root: Node, fields: Fields) -> bool:
    """A later version's keys are not ours to judge."""
    node = root.items.get("version") if isinstance(root, Mapping) else None
    if node is None or is_absent(node) or (isinstance(node, Scalar) and node.text == str(VERSION)):
        return True
    if isinstance(node, Scalar) and type(node.value) is int and node.value > VERSION:
        cause = f"manifest version {node.value} is newer than version {VERSION}, which this build-farm reads"
        fields.note(node.at, cause, "upgrade build-farm")
        return False
    fields.note(node.at, "unknown manifest version", f"write `version: {VERSION}`")
    return True


def _python_path(node: Node | None, folder: Path, fields: Fields) -> tuple[str, ...]:
    found = []
    for item in fields.several(node):
        text = fields.text(item, "a folder") or "."
        if os.path.isdir(folder / text):
            found.append(os.path.normpath(folder / text))
        else:
            nearby = [path.name for path in folder.glob("*/")]
            remedy = did_you_mean(text, nearby, "give a folder relative to the manifest")
            fields.note(item.at, f"`python_path` names `{text}`, which is no folder", remedy)
    return tuple(found)


def _check_unique(named: Iterable[Manifest | Entry], what: str, fields: Fields) -> None:
    first: dict[str, Manifest | Entry] = {}
    for item in named:
        if item.name and first.setdefault(item.name, item) is not item:
            cause = f"duplicate {what} name `{item.name}`; the first is at {first[item.name].at}"
            fields.note(item.at, cause, "rename one of the two")
