"""`generalize`: for each config and set of types, the variants that serve launches which nobody listed."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from build_farm.analysis.coverage import by_config_and_types, common_to, without_assumptions
from build_farm.model.arguments import Argument, parse_type
from build_farm.model.variants import Generality, Kernel, Parameter
from build_farm.toolchains.base import Bound

# Strides and the widths of rows. A wide load under a mask needs both to be aligned.
_LAYOUT = re.compile(r"^[NK]$|(?i:stride|^ld_?[a-z]$|col|dim|hidden|width)")


def general_variants(kernel: Kernel, bounds: Sequence[Bound]) -> Iterator[Bound]:
    """Yield up to three for each config and set of types, less those that `bounds` hold already."""
    known = {bound.specialization.key for bound in bounds}
    for members in by_config_and_types(kernel, [bound.specialization for bound in bounds]):
        first = bounds[members[0]]
        columns = zip(*(bounds[at].specialization.arguments for at in members), strict=True)
        pairs = list(zip(kernel.parameters, columns, strict=True))
        common = tuple(column[0] if p.constexpr else common_to(column) for p, column in pairs)
        levels: dict[Generality, tuple[Argument, ...]] = {
            "none": without_assumptions(kernel, first.specialization).arguments,
            "layout": tuple(map(_layout_only, kernel.parameters, common)),
            "common": common,
        }
        for generality, arguments in levels.items():
            specialization = replace(first.specialization, arguments=arguments)
            if specialization.key not in known:
                known.add(specialization.key)
                # A recording's or a trace's config has constexprs only. A manifest's may also hold types.
                runtime = {p.name for p in kernel.parameters if not p.constexpr}
                config = {name: value for name, value in first.origin.config.items() if name not in runtime}
                origin = replace(first.origin, config=config, rows=(), covers=(), general=generality)
                yield Bound(specialization, origin, first.at)


def _layout_only(parameter: Parameter, argument: Argument) -> Argument:
    """Keep what wide loads need: that pointers, strides and widths are aligned, and that a stride is 1."""
    is_pointer = isinstance(argument, str) and parse_type(argument).kind == "pointer"
    if parameter.constexpr or is_pointer or _LAYOUT.search(parameter.name):
        return argument
    return common_to([argument], keep=False)
