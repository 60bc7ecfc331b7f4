"""Reads one manifest file: its top-level keys, and each entry by its kind."""

import difflib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from build_farm.manifest import lookups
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
from build_farm.manifest.outlines import LastBuild, check_unique
from build_farm.manifest.schema import KERNEL_KINDS, TOP_LEVEL, VERSION
from build_farm.model.encoding import digest_of
from build_farm.model.errors import Position, Problem
from build_farm.model.manifest import Entry, Manifest, OpSpec, Outline, RecordedEntry


def read_manifest(path: Path, problems: list[Problem], why_reserved: WhyReserved, last: LastBuild) -> Manifest | None:
    try:
        return _manifest(path, Fields(problems, path.parent, why_reserved), last)
    except TooManyErrorsError:
        cause, at = f"has more than {MAX_ERRORS} errors, and the rest was not read", Position(str(path), 0)
        problems.append(Problem.of("over-limit", at, cause, "fix these first", limit=MAX_ERRORS))
        return None


def _manifest(path: Path, fields: Fields, last: LastBuild) -> Manifest | None:
    with _watched(last) as inputs:
        root = read_document(path, fields)
        if root is None or not _check_version(root, fields):
            return None
        top = Section(TOP_LEVEL, fields, root, "the manifest")
    listed = [(_kind_of(node), node) for node in top["kernels"]] + [(KINDS["op"], node) for node in top["ops"]]
    if not listed and isinstance(root, Mapping):
        cause = "the manifest has no `kernels` and no `ops`, so it yields nothing"
        fields.error("empty", top.position("kernels"), cause, "add an entry under `kernels`", name="kernels")
    shared = {key: node for key, node in top.nodes.items() if key not in ("kernels", "ops")}
    top_digest = _digest([(key, _content(node, node.at.line)) for key, node in shared.items()])
    digests = [_digest((top_digest, kind.key, _content(node, node.at.line))) for kind, node in listed]
    lines = [(node.at.line, *(item.at.line for item in shared.values())) for _, node in listed]
    unchanged = last.unchanged_entries(path, dict(zip(digests, lines, strict=True)))
    outlines, items = [], list[Entry | OpSpec]()
    for (kind, node), digest, its_lines in zip(listed, digests, lines, strict=True):
        if digest in unchanged:
            outlines.append(replace(unchanged[digest], lines=its_lines))
            fields.warnings += unchanged[digest].warnings
            continue
        warned = len(fields.warnings)
        with _watched(last) as its_inputs:
            keys = Section(kind.keys, fields, node, "an op" if kind.under == "ops" else f"a `{kind.key}` entry")
            items += (new := kind.read(keys, common_fields(kind, keys, top, fields), fields))
        targets = tuple(sorted({target.name for item in new for target in item.targets}))
        is_recording, warnings = any(isinstance(item, RecordedEntry) for item in new), tuple(fields.warnings[warned:])
        outlines.append(Outline(keys["name"], digest, its_lines, targets, is_recording, warnings, its_inputs))
    check_unique([(item.name, Position(str(path), item.lines[0])) for item in outlines], "entry", fields.problems)
    if recorded := next((Position(str(path), item.lines[0]) for item in outlines if item.is_recording), None):
        for name in {target.name for target in top["targets"] if target}.difference(*(it.targets for it in outlines)):
            cause = f"nothing is built for {name}: a recording describes only the target that it was made on"
            remedy = f"record on {name} too, or list it in this entry's `targets`"
            fields.warn("not-covered", recorded, cause, remedy, target=name)
    return Manifest(
        name=top["name"],
        at=top.position("name"),
        folder=os.path.abspath(path.parent),
        python_path=tuple(filter(None, top["python_path"])),
        entries=tuple(item for item in items if not isinstance(item, OpSpec)),
        warnings=tuple(sorted(set(fields.warnings))),
        ops=tuple(item for item in items if isinstance(item, OpSpec)),
        outlines=tuple(outlines),
        inputs=inputs,
    )


@contextmanager
def _watched(last: LastBuild) -> Iterator[dict[str, str]]:
    """Collect the state of each file and variable that the block accesses."""
    inputs: dict[str, str] = {}
    with lookups.observed(lambda item: inputs.setdefault(item, last.state(item))):
        yield inputs


def _content(node: Node, origin: int) -> object:
    """A node as plain data, with its lines counted from `origin`."""
    if isinstance(node, Scalar):
        return node.at.line - origin, node.text, isinstance(node.value, str)
    if isinstance(node, Mapping):
        pairs = {key: (node.keys[key].line - origin, _content(item, origin)) for key, item in node.items.items()}
        return node.at.line - origin, pairs
    return node.at.line - origin, [_content(item, origin) for item in node.items]


def _digest(content: object) -> str:
    return digest_of(json.dumps(content).encode())


def _kind_of(node: Node) -> Kind:
    """The kind whose key the entry has, else the kind whose key it misspells."""
    written = node.items if isinstance(node, Mapping) else {}
    keys = [key for key in KERNEL_KINDS if key in written]
    keys = keys or [near for key in written for near in difflib.get_close_matches(key, KERNEL_KINDS, n=1, cutoff=0.75)]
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
