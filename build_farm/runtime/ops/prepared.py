"""The part of an op's call that depends only on shapes, strides, dtypes and devices, and so can be cached."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from build_farm.model.abi import RawLaunch
from build_farm.model.arguments import ALIGNMENT, SMALL_BYTES
from build_farm.model.errors import ArgumentError
from build_farm.model.ops import Choices, Contract, Op, element_on, elements_spanned
from build_farm.model.release import Shard
from build_farm.model.targets import backend_of
from build_farm.model.values import TORCH_DTYPES, element_bytes
from build_farm.runtime.catalog import Catalog
from build_farm.runtime.facts import address_of
from build_farm.runtime.ops.dispatch import dispatch
from build_farm.runtime.ops.validation import Given, checked_choices, checked_sizes, evaluated

if TYPE_CHECKING:
    from build_farm.runtime.launcher import Launcher
    from build_farm.runtime.plans.plan import Plan
    from build_farm.runtime.raw_launcher import RawLauncher


class OpOnDevice:
    def __init__(self, catalog: Catalog, device: int, parts: Sequence[tuple[Shard, Op]]) -> None:
        """`parts` has one item for each of the op's kernels."""
        self._catalog, self.context, self.device = catalog, catalog.context, device
        self.shards, self.parts = [shard for shard, _ in parts], [op for _, op in parts]
        self.contract, self.target = self.parts[0].contract, self.shards[0].target
        self.names = [*self.contract.inputs, *self.contract.outputs]
        self.launcher = cache(self._load)

    def _load(self, part: int, at: int) -> "Launcher | RawLauncher":
        shard = self.shards[part]
        if isinstance(shard.variants[at].built.launch, RawLaunch):
            return self._catalog.raw_launcher(shard, shard.variants[at], self.device, f"`{shard.kernel.name}`")
        return self._catalog.launcher(shard.variants[at], self.target, self.device)


class Prepared:
    """A validated call, with its variant and grid. `values` are the inputs, then the outputs; None if absent."""

    def __init__(self, on_device: OpOnDevice, given: Given, dtype: object) -> None:
        contract, target = on_device.contract, on_device.target
        self._context, self._device, self._names = on_device.context, on_device.device, on_device.names
        self._is_on_host = _is_on_host(given, on_device.device)
        choices = checked_choices(contract, given, dtype, target)
        sizes = checked_sizes(contract, given)

        spans = {}
        for name, tensor in contract.tensors.items():
            if choices.get(name, True):
                count = elements_spanned(evaluated(tensor.shape, sizes), evaluated(tensor.strides, sizes))
                spans[name] = count * element_bytes(_element(contract, name, choices, target))
        # Use each tensor's span, not its storage's, so that a buffer from a pool takes the same variant.
        large = backend_of(target) == "hip" and max(spans.values()) > SMALL_BYTES
        part, case, variables = dispatch(on_device.parts, target, sizes, choices, large)
        op, kernel = on_device.parts[part], on_device.shards[part].kernel

        place = self._names.index
        self._masks = [(place(n), 0 if contract.tensors[n].unaligned else ALIGNMENT - 1, spans[n]) for n in spans]
        self._scalars = [place(name) for name in contract.inputs if name not in contract.tensors]
        self._disjoint = [
            (place(a), spans[a], place(b), spans[b])
            for a, b in itertools.combinations(
                sorted((name for name in given if spans[name]), key=place, reverse=True), 2
            )
            if contract.tensors[a].written
        ]
        self._like = place(next(iter(given)))
        self._to_allocate = [] if contract.outputs[0] in given else outputs_of(contract, sizes, choices, target)

        numbers = {name: text for name, text in op.passed.items() if text not in contract.arguments}
        self._numbers = evaluated(list(numbers.values()), variables)
        positions = {name: place(text) for name, text in op.passed.items() if name not in numbers}
        positions |= {name: len(self._names) + at for at, name in enumerate(numbers)}
        launcher = self._launcher = on_device.launcher(part, case.variant)
        self._grid = (*evaluated(op.grid, variables), 1, 1)[:3]
        self._launch = launcher.on_grid(*self._grid)
        self._positions = [positions[kernel.parameters[at].name] for at in launcher.parameters]
        # An op passes two tensors at least, so this gives a tuple.
        self._slots = itemgetter(*self._positions)
        self.launches = itertools.count(1)

    def call(self, values: list[Any]) -> Any:
        """Check what differs from call to call, and launch. Return the outputs that it allocated."""
        made = len(self._to_allocate)
        for at, (shape, dtype) in enumerate(self._to_allocate, -made):
            values[at] = values[self._like].new_empty(size=shape, dtype=dtype)
        passed = [*values, *self._numbers]
        for at, mask, span in self._masks:
            address = address_of(values[at], self._context.driver) if self._is_on_host else values[at].data_ptr()
            if span and (address & mask or not address):
                raise ArgumentError(f"`{self._names[at]}` starts at {address:#x}, and must be aligned to 16 bytes")
            passed[at] = address
        for out, out_span, other, other_span in self._disjoint:
            if -out_span < passed[out] - passed[other] < other_span:
                raise ArgumentError(f"`{self._names[out]}` overlaps `{self._names[other]}`; give it memory of its own")
        for at in self._scalars:
            if not isinstance(values[at], int | float):
                raise ArgumentError(f"`{self._names[at]}` must be a number, not {type(values[at]).__name__}")
        self._launch(self._context.stream(self._device), self._slots(passed))
        return None if not made else values[-1] if made == 1 else tuple(values[-made:])

    def plan(self, arguments: Sequence[Any], keywords: Mapping[str, Any], values: Sequence[Any]) -> "Plan | None":
        """Return the plan for a call that has just been made. `values` now has the outputs too."""
        from build_farm.runtime.plans import plan

        outputs = self._names[len(self._names) - len(self._to_allocate) :]
        given = dict(zip(self._names, arguments, strict=False)) | dict(keywords)
        if self._is_on_host or given.keys() & outputs:
            return None
        given |= {name: values[self._names.index(name)] for name in outputs}
        numbers = {self._names.index(name): at for at, name in enumerate(given) if name != "dtype"}
        guards = [plan.same(value) if name == "dtype" else plan.plain(value) for name, value in given.items()]
        for at, mask, span in self._masks:
            tensor = values[at]
            # A tensor that we allocate has the layout that we ask for.
            layout = None if self._names[at] in outputs else (tensor.shape, tensor.stride(), tensor.device)
            guard = plan.tensor(tensor, by_alignment=bool(mask and span), by_size=False)
            guards[numbers[at]] = guard and guard._replace(low=int(bool(span)), layout=layout)
        filled, to_allocate = [*values, *self._numbers], self._to_allocate

        def allocate(like: Any) -> tuple[Any, ...]:
            return tuple([like.new_empty(size=shape, dtype=dtype) for shape, dtype in to_allocate])

        return self._launcher.plan(
            arguments,
            keywords,
            guards,
            [(numbers.get(at), filled[at]) for at in self._positions],
            self._context,
            grid=self._grid,
            disjoint=tuple((numbers[a], a_span, numbers[b], b_span) for a, a_span, b, b_span in self._disjoint),
            allocate=allocate if outputs else None,
            like=numbers[self._like],
        )


def outputs_of(
    contract: Contract, sizes: dict[str, Any], choices: Choices, target: str
) -> list[tuple[Sequence[Any], Any]]:
    """Return the shape and the torch dtype of each output."""
    torch = sys.modules.get("torch")
    if torch is None:
        raise ArgumentError(f"only torch can allocate the result; pass `{contract.outputs[0]}=`")
    return [
        (
            evaluated(contract.tensors[n].shape, sizes),
            getattr(torch, TORCH_DTYPES[_element(contract, n, choices, target)]),
        )
        for n in contract.outputs
    ]


def _element(contract: Contract, name: str, choices: Choices, target: str) -> str:
    dtype = contract.tensors[name].dtype
    return element_on(str(choices.get(dtype, dtype)), target)


def _is_on_host(given: Given, device: int) -> bool:
    """Check that the tensors share a device, and return whether it is the host, whose memory may be pinned."""
    first, where = next((name, tensor.device) for name, tensor in given.items())
    for name, tensor in given.items():
        if tensor.device != where:
            raise ArgumentError(f"`{name}` is on {tensor.device}, and `{first}` on {where}; all must be on one device")
    if where.type != "cpu" and (where.type, where.index) != ("cuda", device):
        raise ArgumentError(f"`{first}` is on {where}, and the current device is cuda:{device}")
    return bool(where.type == "cpu")
