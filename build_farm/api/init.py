"""`init` and `schema`: help with writing a manifest."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from build_farm.api.build import full_install
from build_farm.model.targets import DEFAULT_TARGETS

if TYPE_CHECKING:
    from build_farm.model.results import Progress, Starter


def init(
    module: str,
    *,
    to: str | os.PathLike[str] | None = None,
    targets: Sequence[str] = DEFAULT_TARGETS,
    python_path: Sequence[str] = (),
    progress: Progress | None = None,
) -> Starter:
    """Write a manifest for the kernels of a module, package or file, and the schema beside it.

    One variant of each is compiled. A kernel that builds on no target is left as a comment, with the reason.
    """
    with full_install():
        from build_farm.scaffold.starter import write_starter

    return write_starter(module, to, targets, python_path, progress)


def schema() -> dict[str, Any]:
    """The JSON Schema of manifests."""
    from build_farm.manifest.schema import manifest_schema

    return manifest_schema()
