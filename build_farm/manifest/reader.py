"""Reads manifest files, and folders of them."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from build_farm.manifest.outlines import LastBuild, check_unique, check_variant_count
from build_farm.model.errors import Position, Problem
from build_farm.model.manifest import Manifest

_NO_BUILD = LastBuild()


def read_manifests(
    paths: Iterable[str | os.PathLike[str]],
    why_reserved: Callable[[str, str], str | None] = lambda *_: None,
    last: LastBuild = _NO_BUILD,
) -> tuple[list[Manifest], list[Problem]]:
    """Return the manifests, as far as they could be read, and all their problems.

    Problems are not raised, so that those which need the kernels can join them in one report. Only too many variants
    raise ManifestError, since they must not be expanded.
    """
    problems: list[Problem] = []
    manifests = []
    for path in _files(paths, problems):
        if not (manifest := last.unchanged_manifest(path)):
            from build_farm.manifest.top_level import read_manifest  # YAML and the tables are slow to import.

            manifest = read_manifest(path, problems, why_reserved, last)
        if manifest:
            manifests.append(manifest)
    check_unique([(manifest.name, manifest.at) for manifest in manifests], "manifest", problems)
    check_variant_count(manifests, problems)
    return manifests, problems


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
