"""Adds to each failure the targets on which its kernel does build, and the command that rebuilds it."""

import os
import shlex
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from build_farm.model.abi import HostFiles
from build_farm.model.errors import Problem, listing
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


def capture_warnings(results: Sequence[VariantResult]) -> Iterator[Problem]:
    for result in results:
        launch, variant = result.built and result.built.launch, result.variant
        if not (isinstance(launch, HostFiles) and launch.capture):
            continue
        subject = f"{variant.name} on {variant.target.name}"
        for what in launch.capture.interruptions:
            cause = f"{subject}: the call {what}, after using native code that a capture does not run"
            remedy = "if it would compile another module after that, capture that module in a separate entry"
            yield Problem.of("not-covered", variant.at, cause, remedy, name=variant.name)
        if launch.capture.left_out:
            cause = f"{subject} also compiles {listing(launch.capture.left_out, 4)}, outside the captured folders"
            remedy = "add the variable for that folder to `capture`"
            yield Problem.of("not-covered", variant.at, cause, remedy, name=variant.name)
        if launch.capture.gaps:
            why = listing(launch.capture.gaps, 3, "; ")
            cause = f"{subject} is captured in every build, since not all of its inputs are known: {why}"
            remedy = "to have it cached, let the library run only compilers, ninja, make and Python"
            yield Problem.of("incomplete-identity", variant.at, cause, remedy, name=variant.name)
