"""Selecting the variant for an op's validated call."""

from collections.abc import Mapping
from typing import Any

from build_farm.model.errors import DamagedStoreError
from build_farm.model.expressions import parse_formula
from build_farm.model.ops import Case, Choices, Op, show_choices, variables_of
from build_farm.model.values import value_key


def dispatch(
    op: Op, target: str, sizes: Mapping[str, int], choices: Choices, large: bool
) -> tuple[Case, dict[str, Any]]:
    """Return the case that serves a call, and the variables for the op's expressions."""
    for bucket in op.buckets:
        if not all(
            first <= sizes[n] and (last is None or sizes[n] <= last) for n, (first, last) in bucket.bounds.items()
        ):
            continue
        cases = [case for case in bucket.cases if case.choices == choices]
        if not cases:
            continue
        variables = cases[0].config | variables_of(op.contract, choices, target) | dict(sizes)
        for name, text in op.constants:
            variables[name] = parse_formula(text)[0](variables)
        constants = {name: variables[name] for name, _ in op.constants}
        for case in cases:
            if (
                case.large == large
                and case.constants == constants
                and value_key(case.constants) == value_key(constants)
            ):
                return case, variables
    raise DamagedStoreError(
        f"the op `{op.name}` accepts {dict(sizes)} {show_choices(choices)}, and has no variant for that on {target}. "
        "Build the release again."
    )
