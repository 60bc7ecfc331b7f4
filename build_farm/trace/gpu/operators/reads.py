"""What host code gets when it reads a GPU tensor: a value that the manifest lists, the known one, or a guess."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from build_farm.trace.branches import BRANCHES, user_frame
from build_farm.trace.gpu.operators import known_values
from build_farm.trace.gpu.operators.known_values import Certainty, certainty_of, is_virtual, mapped, on_host, tensors_in

NOT_LISTED = object()
# The `data` of the entry that is being traced: the values to try, by place.
DATA: dict[str, Callable[[], Sequence[Any]]] = {}


def listed() -> Any:
    """The value that the entry's `data` gives the line that is running."""
    if not DATA:
        return NOT_LISTED
    frame = user_frame()
    file, line = frame.f_code.co_filename, frame.f_lineno
    for place in sorted(DATA, key=lambda place: (":" not in place, place == "*")):
        if place in ("*", frame.f_code.co_name) or any(n.endswith(f"/{place}") for n in (f"{file}:{line}", file)):
            return BRANCHES.choose((file, line, frame.f_lasti), DATA[place]())
    return NOT_LISTED


def _permit(tensors: Sequence[Any], shape_of: Any = None) -> bool:
    """Let host code learn these values, or refuse. Return whether they are a guess."""
    certainties = {certainty_of(tensor) for tensor in tensors if is_virtual(tensor)}
    if Certainty.UNKNOWN in certainties and not BRANCHES.is_program:
        if shape_of:
            remedy = "name a function that passes tensors of that shape on, or use a recording"
            BRANCHES.refuse(f"calls {shape_of}, whose shape depends on data that a trace lacks", remedy)
        frame = user_frame()
        place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        remedy = f'list the values to try, as in `data: {{"{place}": [0, 1]}}`'
        BRANCHES.refuse("depends on a tensor's data, which a trace lacks", remedy)
    if is_guess := bool(certainties - {Certainty.KNOWN}):
        BRANCHES.guess()
    return is_guess


def scalar(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Answer an operator such as `item` or `equal`."""
    if (value := listed()) is NOT_LISTED:
        _permit(tensors_in(args))
        return operator(*mapped(on_host, args), **kwargs)
    if len(args) > 1 or args[0].dtype == torch.bool:
        return bool(value)
    return float(value) if args[0].is_floating_point() else int(value)


def values_of(tensor: Any, dtype: Any) -> Any:
    """Answer a copy to the host. The result may share memory, so copy from it."""
    if (value := listed()) is not NOT_LISTED:
        return torch.tensor(value, dtype=dtype, device="cpu").expand(tensor.shape)
    _permit([tensor])
    return on_host(tensor)


def with_indexes(operator: Any, indexes: Sequence[Any]) -> list[Any]:
    """Replace each mask among `indexes` with the positions that it selects."""
    replaced: list[Any] = []
    for index in indexes:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if is_mask and is_virtual(index):
            positions = shaped_by_data(torch.ops.aten.nonzero.default, [index], {}, named=operator)
        elif is_mask:
            positions = index.nonzero()
        replaced += positions.unbind(1) if is_mask else [index]
    return replaced


def shaped_by_data(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], named: Any = None) -> Any:
    """Answer an operator such as `nonzero` or `unique`, by running it on the host."""
    is_guess = _permit(tensors_in([*args, *kwargs.values()]), named or operator)
    result = operator(*mapped(on_host, args), **mapped(on_host, kwargs))

    def on_gpu(values: Any) -> Any:
        tensor = torch.empty_like(values, device="meta")
        known_values.keep(tensor, values, guessed=is_guess)
        return tensor

    return tuple(map(on_gpu, result)) if isinstance(result, tuple) else on_gpu(result)
