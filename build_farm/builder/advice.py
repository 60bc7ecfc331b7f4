"""Adds to each failure the targets on which its kernel does build, and the command that rebuilds it."""

import os
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from build_farm.model.results import PlannedVariant, VariantResult
from build_farm.model.values import value_key


def with_advice(results: Sequence[VariantResult], flags: Sequence[str]) -> tuple[VariantResult, ...]:
    """Add the advice. `flags` are those that a rebuild of one variant must repeat."""
    if not any(result.failure for result in results):
        return tuple(results)

    def keys(variant: PlannedVariant) -> tuple[str, str]:
        kernel = value_key((variant.release, variant.name, str(variant.kernel)))
        return kernel, kernel + value_key(variant.config)

    succeeded: dict[str, dict[str, bool]] = {}
    for result in results:
        for key in keys(result.variant):
            targets, name = succeeded.setdefault(key, {}), result.variant.target.name
            targets[name] = targets.get(name, True) and not result.failure

    def advised(result: VariantResult) -> VariantResult:
        variant, failure = result.variant, result.failure
        assert failure is not None
        manifest = os.path.join(".", variant.manifest) if variant.manifest.startswith("-") else variant.manifest
        command = ["build-farm", "build", manifest, "--only", variant.id, *flags]
        same_kernel, same_config = (succeeded[key] for key in keys(variant))
        # Host code tunes each target in its own way, so the kernel may build elsewhere in other configs only.
        builds = same_kernel | same_config if failure.lacks else same_config
        builds_on = tuple(name for name in builds if builds[name])
        if failure.ir and failure.kind in ("compile", "crash"):
            failure = replace(failure, remedy=f"{failure.remedy}\nfor a bug report, the IR is in {failure.ir[-1]}")
        return replace(result, failure=failure, builds_on=builds_on, rebuild=shlex.join(command))

    return tuple(advised(result) if result.failure else result for result in results)
