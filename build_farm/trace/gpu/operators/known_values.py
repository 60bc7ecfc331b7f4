"""The values of GPU tensors, where they can be known: a small tensor's storage carries a copy on the host.

torch's operators run on those copies too. No kernel runs, so what a kernel writes is never known.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from build_farm._patch import private
from build_farm.trace.branches import BRANCHES

# Indexes and lengths steer host code. Floating-point data seldom does, and costs more to compute.
_MOST_BYTES, _MOST_FLOAT_BYTES = 4 * 2**20, 64 * 2**10
_OVERWRITE = frozenset({"copy_", "fill_", "zero_", "random_", "uniform_", "normal_", "exponential_"})
_SHAPED_LIKE = ("_like", "new_zeros", "new_ones", "new_full")
_BASE = private(torch, "_C.TensorBase")
is_virtual: Callable[[Any], bool] = _BASE.is_meta.__get__
_empty, _zeros, _full = torch.empty, torch.zeros, torch.full
_CPU = torch.device("cpu")
_MASKS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}

# Says whether a kernel that was passed a tensor writes to it. That takes its IR, so it is asked only at a read.
Doubt = Callable[[], bool]


class Certainty(enum.Enum):
    KNOWN = enum.auto()
    # Computed from known values and unknown ones, with zeros for the latter.
    GUESSED = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(slots=True)
class _Copy:
    data: Any
    # A storage of the same size, whose bytes are not zero where `data` is a guess. None if it is nowhere.
    guessed: Any = None
    doubts: frozenset[Doubt] = frozenset()


class _State:
    has_copies = False
    # While a graph is captured: what each of its replays does to the values.
    effects: list[Callable[[], None]] | None = None
    # The source of random values for a whole program. A `call` entry draws none.
    generator: Any = None


STATE = _State()


def tensors_in(values: Iterable[Any]) -> list[Any]:
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += tensors_in(value)
    return tensors


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each GPU tensor among an operator's arguments, and replace the device with the host."""
    if isinstance(value, torch.Tensor):
        return function(value) if is_virtual(value) else value
    if isinstance(value, list | tuple):
        return [mapped(function, item) for item in value]
    if isinstance(value, dict):
        return {name: mapped(function, item) for name, item in value.items()}
    return _CPU if isinstance(value, torch.device) else value


def _copy_of(tensor: Any) -> _Copy | None:
    if not STATE.has_copies or tensor.layout is not torch.strided:
        return None
    storage = tensor.untyped_storage()
    copy: _Copy | None = vars(storage).get("host_copy")
    return copy if copy and copy.data.nbytes() == storage.nbytes() else None


def _new_copy(tensor: Any, *, guessed: bool) -> _Copy:
    storage = tensor.untyped_storage()
    STATE.has_copies = True
    storage.host_copy = copy = _Copy(_filled(storage.nbytes(), 0), _filled(storage.nbytes(), 1) if guessed else None)
    return copy


def _filled(size: int, byte: int) -> Any:
    return _full((size,), byte, dtype=torch.uint8, device=_CPU).untyped_storage()


def _view(storage: Any, tensor: Any, dtype: Any) -> Any:
    return _empty(0, dtype=dtype, device=_CPU).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_small(tensor: Any) -> bool:
    limit = _MOST_FLOAT_BYTES if tensor.is_floating_point() else _MOST_BYTES
    return tensor.layout is torch.strided and max(tensor.untyped_storage().nbytes(), tensor.nbytes) <= limit


def _has_guess(tensor: Any, copy: _Copy | None) -> bool:
    if copy is None:
        return bool(tensor.numel())
    return copy.guessed is not None and bool(_view(copy.guessed, tensor, _MASKS[tensor.itemsize]).any())


def _uniform(tensor: Any, shape: Sequence[int]) -> Any:
    guess = vars(tensor.untyped_storage()).get("guess", 0)
    return _full([1] * tensor.dim(), guess, dtype=tensor.dtype, device=_CPU).expand(shape)


def on_host(tensor: Any) -> Any:
    """The tensor's values, or the guess at them. A tensor that has no copy takes no memory here either."""
    copy = _copy_of(tensor)
    return _view(copy.data, tensor, tensor.dtype) if copy else _uniform(tensor, tensor.shape)


def certainty_of(tensor: Any) -> Certainty:
    if not tensor.numel():
        return Certainty.KNOWN
    if (copy := _copy_of(tensor)) is None or any(doubt() for doubt in copy.doubts):
        return Certainty.UNKNOWN
    return Certainty.GUESSED if _has_guess(tensor, copy) else Certainty.KNOWN


def adopt(storage: Any, data: Any) -> None:
    """Give a GPU storage the values of a host storage of the same size."""
    if data.nbytes() <= _MOST_BYTES:
        STATE.has_copies, storage.host_copy = True, _Copy(data.clone())


def keep(tensor: Any, values: Any, *, guessed: bool, doubts: frozenset[Doubt] = frozenset()) -> None:
    """Give a new GPU tensor these values."""
    if _is_small(tensor):
        copy = _new_copy(tensor, guessed=guessed)
        _view(copy.data, tensor, tensor.dtype).copy_(values)
        copy.doubts = doubts


def doubt(value: Any, writes: Doubt) -> None:
    """Note that a kernel was passed `value`, a tensor or a descriptor of one."""
    if STATE.effects is not None:
        STATE.effects.append(functools.partial(doubt, value, writes))
    elif STATE.has_copies:
        tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)
        if isinstance(tensor, torch.Tensor) and (copy := _copy_of(tensor)):
            copy.doubts |= {writes}


def surely() -> bool:
    return True


def overwrite(arguments: Iterable[Any]) -> None:
    """Note that code that we cannot see into was passed these."""
    for tensor in tensors_in(arguments):
        doubt(tensor, surely)


class _Effects(NamedTuple):
    # The position and name of each argument that it writes.
    written: tuple[tuple[int, str], ...]
    # It does not read the values of what it writes; or those of its first argument.
    overwrites: bool
    takes_shape: bool
    is_random: bool


@functools.cache
def _effects(operator: Any) -> _Effects:
    arguments, name = private(operator, "_schema").arguments, operator.overloadpacket.__name__
    written = [(at, item) for at, item in enumerate(arguments) if item.alias_info and item.alias_info.is_write]
    return _Effects(
        tuple((at, item.name) for at, item in written),
        name in _OVERWRITE or any(item.is_out for _, item in written),
        name.endswith(_SHAPED_LIKE),
        torch.Tag.nondeterministic_seeded in operator.tags,
    )


def follow(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Any], result: Any) -> None:
    """Bring the values up to date after an operator has run on GPU tensors. `inputs` are its tensors."""
    effects = _effects(operator)
    written = tensors_in(args[at] if at < len(args) else kwargs.get(name) for at, name in effects.written)
    if STATE.effects is not None:  # Nothing runs while a graph is captured.
        STATE.effects.append(functools.partial(overwrite, [written, result]))
        return
    outputs = written or tensors_in([result])
    sources = inputs[effects.takes_shape :]
    for tensor in written if effects.overwrites else ():
        sources = [*sources[: (at := list(map(id, sources)).index(id(tensor)))], *sources[at + 1 :]]
    copies = [(tensor, _copy_of(tensor)) for tensor in sources if is_virtual(tensor)]
    if _is_worth_computing(operator, effects, sources, copies, outputs):
        # The host lacks some operators, and a guessed index may be out of range.
        with contextlib.suppress(RuntimeError, IndexError, TypeError):
            return _compute(operator, args, kwargs, copies, outputs, in_place=bool(written))
    for tensor in written:
        _forget(tensor)
    if not written and BRANCHES.is_program and len(outputs) == 1 and outputs[0].dtype is torch.bool:
        _guess_test(operator, args, kwargs, outputs[0])


def _is_worth_computing(
    operator: Any, effects: _Effects, sources: list[Any], copies: list[tuple[Any, _Copy | None]], outputs: list[Any]
) -> bool:
    unknown = [tensor for tensor, copy in copies if copy is None and tensor.numel()]
    if unknown and (len(unknown) == len(sources) or any(tensor.is_floating_point() for tensor in outputs)):
        return False
    if operator.namespace not in ("aten", "prims") or (effects.is_random and STATE.generator is None):
        return False
    return bool(outputs) and all(is_virtual(tensor) and _is_small(tensor) for tensor in (*outputs, *unknown))


def _compute(
    operator: Any,
    args: Any,
    kwargs: Any,
    sources: list[tuple[Any, _Copy | None]],
    outputs: list[Any],
    *,
    in_place: bool,
) -> None:
    is_random = _effects(operator).is_random
    guessed = is_random or any(_has_guess(tensor, copy) for tensor, copy in sources)
    doubts = frozenset[Doubt]().union(*(copy.doubts for _, copy in sources if copy))
    copies = [_copy_of(tensor) or _new_copy(tensor, guessed=True) for tensor in outputs] if in_place else []
    with _drawing() if is_random else contextlib.nullcontext():
        result = operator(*mapped(on_host, args), **mapped(on_host, kwargs))
    if not in_place:
        for tensor, values in zip(outputs, tensors_in([result]), strict=False):
            if _copy_of(tensor) is None:  # Else it is a view, such as `_unsafe_view` gives.
                keep(tensor, values, guessed=guessed, doubts=doubts)
    for tensor, copy in zip(outputs, copies, strict=False):
        copy.doubts = doubts if _is_whole(tensor) else copy.doubts | doubts
        _mark(tensor, copy, guessed=guessed)


def _is_whole(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes())


def _mark(tensor: Any, copy: _Copy, *, guessed: bool) -> None:
    if guessed and copy.guessed is None:
        copy.guessed = _filled(copy.data.nbytes(), 0)
    if copy.guessed is not None:
        _view(copy.guessed, tensor, _MASKS[tensor.itemsize]).fill_(-int(guessed))


def _forget(tensor: Any) -> None:
    if copy := _copy_of(tensor):
        if _is_whole(tensor):
            del tensor.untyped_storage().host_copy
        else:
            _mark(tensor, copy, guessed=True)


def _guess_test(operator: Any, args: Any, kwargs: Any, output: Any) -> None:
    """Guess a comparison from one element, so that a check such as `isfinite(x).all()` lets the program go on."""

    def one(tensor: Any) -> Any:
        return _uniform(tensor, [1] * tensor.dim())

    with contextlib.suppress(RuntimeError, IndexError, TypeError):
        output.untyped_storage().guess = bool(operator(*mapped(one, args), **mapped(one, kwargs)).all())


@contextlib.contextmanager
def _drawing() -> Iterator[None]:
    """Draw from the GPU's generator, and leave the host's as it is."""
    host, gpu = torch.default_generator, STATE.generator
    before = host.get_state()
    host.set_state(gpu.get_state())
    try:
        yield
    finally:
        gpu.set_state(host.get_state())
        host.set_state(before)
