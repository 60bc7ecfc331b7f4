"""What a failure gains from the rest of its build: where the kernel does build, and how to build it again."""

import os
import shlex
from collections.abc import Sequence

import msgspec

from build_farm.model.results import PlannedVariant, VariantResult
from build_farm.model.values import value_key


def with_advice(results: Sequence[VariantResult], flags: Sequence[str]) -> tuple[VariantResult, ...]:
    """`flags` are those that a rebuild of one variant must repeat."""
    if not any(result.failure for result in results):
        return tuple(results)

    def keys(variant: PlannedVariant) -> tuple[str, str]:
        kernel = value_key((variant.release, variant.name, str(variant.kernel)))
        return kernel, kernel + value_key(variant.config)

    fine: dict[str, dict[str, bool]] = {}
    for result in results:
        for key in keys(result.variant):
            targets, name = fine.setdefault(key, {}), result.variant.target.name
            targets[name] = targets.get(name, True) and not result.failure

    def advised(result: VariantResult) -> VariantResult:
        variant, failure = result.variant, result.failure
        assert failure is not None
        manifest = os.path.join(".", variant.manifest) if variant.manifest.startswith("-") else variant.manifest
        command = ["build-farm", "build", manifest, "--only", variant.id, *flags]
        same_kernel, same_config = (fine[key] for key in keys(variant))
        # Host code tunes each target in its own way, so the kernel may build elsewhere in other configs only.
        builds_on = tuple(
            name for name, ok in (same_kernel | same_config if failure.lacks else same_config).items() if ok
        )
        if failure.ir and failure.kind in ("compile", "crash"):
            failure = msgspec.structs.replace(
                failure, remedy=f"{failure.remedy}\nfor a bug report, the IR is in {failure.ir[-1]}"
            )
        return msgspec.structs.replace(result, failure=failure, builds_on=builds_on, rebuild=shlex.join(command))

    return tuple(advised(result) if result.failure else result for result in results)
