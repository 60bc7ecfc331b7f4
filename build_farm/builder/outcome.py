"""What a build's stages return to the pipeline."""

from msgspec import Struct

from build_farm.model.errors import Problem
from build_farm.model.manifest import Manifest
from build_farm.model.results import VariantResult


class Outcome(Struct):
    """The results of the entries that were not reused."""

    manifests: list[Manifest]
    # When planning and compiling ended, by the monotonic clock.
    planned_at: float
    compiled_at: float
    compiled: int = 0
    warnings: list[Problem] = []
    # By the names of the manifest and the entry.
    results: dict[tuple[str, str], list[VariantResult]] = {}
    # Nothing failed, so each manifest has a release. Those that changed are in `releases`.
    is_release: bool = True
    releases: dict[str, str] = {}
