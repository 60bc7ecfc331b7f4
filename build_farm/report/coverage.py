"""Says what a kernel's variants serve, and what can still miss. `plan`, `show`, `diff` and the page all use it."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from build_farm.model.errors import listing
from build_farm.model.results import Coverage

ByKernel = Mapping[tuple[str, str, str], Coverage]


def coverage_fields(coverage: Coverage) -> dict[str, str]:
    dynamic = [f"{name} from {low:,} to {high:,}" for name, (low, high) in coverage.dynamic.items()]
    configs = f"{coverage.general:,} of {coverage.configs:,} configs for any shape and alignment"
    misses = [f"another alignment, size or value of {listing(coverage.assumed, 6)}"] if coverage.assumed else []
    misses += [f"other values of {listing(coverage.constexprs, 6)}"] if coverage.constexprs else []
    misses.append("other options, settings or types (an integer of 2^31 or more is an i64)")
    return {"covers": "; ".join([configs, *dynamic]), "misses": "; ".join(misses)}


def coverage_lines(by_kernel: ByKernel) -> Iterator[str]:
    for (entry, target, kernel), coverage in by_kernel.items():
        yield f"{entry} on {target}, {kernel}"
        yield from (f"  {label:<8}{text}" for label, text in coverage_fields(coverage).items())


def coverage_documents(by_kernel: ByKernel) -> list[dict[str, Any]]:
    return [
        {"name": entry, "target": target, "kernel": kernel} | msgspec.to_builtins(coverage)
        for (entry, target, kernel), coverage in by_kernel.items()
    ]
