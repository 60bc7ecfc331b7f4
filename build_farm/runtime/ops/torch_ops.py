"""An op's two forms as torch custom ops, which torch.compile and graph capture can see."""

from typing import Any

import torch

from build_farm.model.errors import UsageError
from build_farm.model.ops import Contract
from build_farm.runtime.ops.op import Op
from build_farm.runtime.ops.prepared import outputs_of
from build_farm.runtime.ops.validation import checked_choices, infer_sizes


def define_custom_ops(op: Op, namespace: str) -> tuple[Any, Any]:
    if not (namespace.isidentifier() and namespace.isascii()):
        raise UsageError(f"invalid torch.ops namespace {namespace!r}: use letters, digits and `_`.")
    contract = op.contract
    optional = [name for name in contract.inputs if name in contract.tensors and contract.tensors[name].optional]
    required = [name for name in contract.inputs if name not in optional]
    # torch takes no tensor by keyword alone, so here the outputs come before what has a default.
    names, out_names = [*required, *optional, "dtype"], [*required, *contract.outputs, *optional]
    writes_fp8 = any("fp8" in contract.dtypes_of(contract.tensors[name]) for name in contract.outputs)

    def allocating(*values: Any, **named: Any) -> Any:
        return op(**dict(zip(names, values, strict=False)), **named)

    def in_place(*values: Any, **named: Any) -> None:
        op(**dict(zip(out_names, values, strict=False)), **named)

    def fake(*values: Any, **named: Any) -> Any:
        """Compute the result's shape. Only the real call compares sizes, so that this adds no guards."""
        named |= zip(names, values, strict=False)
        given = {name: named[name] for name in contract.tensors if named.get(name) is not None}
        choices = checked_choices(contract, given, named.get("dtype"), None)
        wanted = outputs_of(contract, infer_sizes(contract, given), choices, op.target if writes_fp8 else "")
        made = [next(iter(given.values())).new_empty(shape, dtype=dtype) for shape, dtype in wanted]
        return made[0] if len(made) == 1 else tuple(made)

    results = ", ".join(["Tensor"] * len(contract.outputs))
    define, name = torch.library.custom_op, f"{namespace}::{op.name}"
    first = define(name, allocating, mutates_args=(), schema=f"({_schema(contract, names)}) -> ({results})")
    second = define(
        f"{name}_out", in_place, mutates_args=contract.outputs, schema=f"({_schema(contract, out_names)}) -> ()"
    )
    first.register_fake(fake)
    second.register_fake(lambda *values, **named: None)
    registered = getattr(torch.ops, namespace)
    return getattr(registered, op.name).default, getattr(registered, f"{op.name}_out").default


def _schema(contract: Contract, names: list[str]) -> str:
    def parameter(name: str) -> str:
        if name not in contract.tensors:
            return "ScalarType? dtype=None" if name == "dtype" else f"float {name}"
        if name in contract.outputs:
            return f"Tensor(a{contract.outputs.index(name)}!) {name}"
        return f"Tensor? {name}=None" if contract.tensors[name].optional else f"Tensor {name}"

    return ", ".join(map(parameter, names))
