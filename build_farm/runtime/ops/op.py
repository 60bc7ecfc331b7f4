"""The callable that `release.op(name)` returns."""

from functools import cached_property
from operator import attrgetter
from types import MethodType
from typing import TYPE_CHECKING, Any

from build_farm.model import ops
from build_farm.model.errors import ArgumentError, NoVariantError, UnsupportedTargetError, did_you_mean, listing
from build_farm.model.release import Shard
from build_farm.model.targets import target_name
from build_farm.runtime.catalog import Catalog
from build_farm.runtime.ops.prepared import OpOnDevice, Prepared
from build_farm.runtime.plans import Plans, is_due

# The cache of prepared calls is cleared when it reaches this size.
_MAX_PREPARED = 16_384


class Op:
    """`op(x, w)` allocates the result and returns it. `op(x, w, out=buffer)` writes it there, and returns None."""

    def __init__(self, catalog: Catalog, name: str) -> None:
        self.name = name
        self._catalog = catalog
        self._refs = [ref for ref in catalog.root.shards if name in ref.entries]
        self.targets = tuple(dict.fromkeys(ref.target for ref in self._refs))
        self._prepared: dict[object, Prepared] = {}
        self._devices: dict[int, OpOnDevice] = {}
        self._plans = Plans(self._call)
        self._execute = MethodType(self._plans.executor, ())
        self.__wrapped__ = MethodType(self._call, ())  # For `inspect.signature`, to which `__call__` is opaque.
        held = next((ref for ref in catalog.held() if name in ref.entries), None)
        self._contract = self._parts(held.target)[0][1].contract if held else None

    def __repr__(self) -> str:
        return f"<Op {self.name} for {listing(self.targets)}>"

    @property
    def contract(self) -> ops.Contract:
        """The op's contract. If the store holds none of its targets, raises why this GPU cannot run it."""
        return self._contract or self._on(self._catalog.context.device()).contract

    @property
    def target(self) -> str:
        """The current device's target. Raises UnsupportedTargetError if the op does not list it."""
        return self._on(self._catalog.context.device()).target

    @cached_property
    def _signature(self) -> tuple[list[str], int, list[int]]:
        """The arguments' names, how many may be positional, and which are tensors."""
        contract = self.contract
        names = [*contract.inputs, *contract.outputs]
        return names, len(contract.inputs), [at for at, name in enumerate(names) if name in contract.tensors]

    if TYPE_CHECKING:

        def __call__(self, /, *arguments: Any, dtype: Any = None, **named: Any) -> Any: ...

    else:  # A method would add a frame, which costs as much as the executor does.
        __call__ = property(attrgetter("_execute"))

    def _call(self, grid: object, /, *arguments: Any, **keywords: Any) -> Any:
        """Call by the general path. An op has its own grid."""
        names, positional, tensors = self._signature
        values, named = list(arguments), dict(keywords)
        dtype = named.pop("dtype", None)
        for name in names[len(arguments) :]:
            values.append(named.pop(name, None))
        device = self._catalog.context.device()
        try:
            if named or len(arguments) > positional:
                raise self._binding_error(len(arguments), named)
            try:
                described = [
                    None if (it := values[at]) is None else (it.shape, it.stride(), it.dtype, it.device)
                    for at in tensors
                ]
                prepared = self._prepared.get(key := (device, dtype, *described))
            except (AttributeError, RuntimeError, TypeError) as error:
                raise ArgumentError(f"it takes dense torch tensors, and a torch dtype as `dtype` ({error})") from None
            prepared = prepared or self._prepare(key, device, values, dtype)
            result = prepared.call(values)
        except ArgumentError as error:
            raise ArgumentError(f"{self.name}: {error}") from None
        if is_due(prepared.launches):
            self._plans.add(prepared.plan(arguments, keywords, values))
        return result

    def _binding_error(self, count: int, named: dict[str, Any]) -> ArgumentError:
        contract = self.contract
        usage = f"it takes ({', '.join([*contract.inputs, '*', *contract.outputs, 'dtype'])})"
        if count > len(contract.inputs):
            return ArgumentError(f"{count} arguments were given by position; {usage}")
        name = next(iter(named))
        why = "it was given twice" if name in contract.arguments else did_you_mean(name, contract.arguments, usage)
        return ArgumentError(f"`{name}` cannot be passed; {why}")

    def _prepare(self, key: object, device: int, values: list[Any], dtype: Any) -> Prepared:
        on_device = self._on(device)
        contract = on_device.contract
        given = {name: value for name, value in zip(self._signature[0], values, strict=True) if value is not None}
        required = [name for name in contract.inputs if not getattr(contract.tensors.get(name), "optional", False)]
        required += contract.outputs if given.keys() & contract.outputs else []
        if missing := [f"`{name}`" for name in required if name not in given]:
            raise ArgumentError(f"{listing(missing)} must be given")
        tensors = {name: value for name, value in given.items() if name in contract.tensors}
        if len(self._prepared) >= _MAX_PREPARED:
            self._prepared = {}
        return self._prepared.setdefault(key, Prepared(on_device, tensors, dtype))

    def _on(self, device: int) -> OpOnDevice:
        if device not in self._devices:
            catalog = self._catalog
            target = target_name(catalog.context.driver.architecture(device))
            if target not in self.targets:
                raise UnsupportedTargetError(
                    f"GPU {device} is a {target}, and {catalog} has the op `{self.name}` only for "
                    f"{listing(self.targets)}."
                )
            catalog.shards_for(device)  # It raises if this store lacks the target.
            self._devices[device] = OpOnDevice(catalog, device, self._parts(target))
        return self._devices[device]

    def _parts(self, target: str) -> list[tuple[Shard, ops.Op]]:
        shards = (self._catalog.shard(ref) for ref in self._refs if ref.target == target)
        parts = [(shard, op) for shard in shards for op in shard.ops.values() if op.name == self.name]
        if not parts or len(parts) != parts[0][1].parts:
            raise NoVariantError(
                f"`{self.name}` is not an op of {self._catalog}: it is an entry of `kernels`, or the build was "
                "narrowed to some of its variants. Launch it with release.kernel()."
            )
        return parts
