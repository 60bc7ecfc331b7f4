"""Selecting the variant for an op's validated call."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from build_farm.model.errors import DamagedStoreError
from build_farm.model.ops import Case, Choices, Op, show_choices, variables_of
from build_farm.model.shapes.expressions import parse_formula
from build_farm.model.values import value_key


def dispatch(
    parts: Sequence[Op], target: str, sizes: Mapping[str, int], choices: Choices, large: bool
) -> tuple[int, Case, dict[str, Any]]:
    """Return the index of the part and the case that serve a call, and the variables for that part's expressions."""
    for number, (at, op) in product(range(len(parts[0].buckets)), enumerate(parts)):
        bucket = op.buckets[number]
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
                return at, case, variables
    raise DamagedStoreError(
        f"the op `{parts[0].name}` accepts {dict(sizes)} {show_choices(choices)}, and has no variant for that on "
        f"{target}. Build the release again."
    )
