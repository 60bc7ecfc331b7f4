"""An entry's variants for one device, and the cache that maps each class of calls to a variant."""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from build_farm.model.abi import TypedLaunch
from build_farm.model.arguments import ALIGNMENT, SMALL_BYTES, Constant, leaves, parse_type
from build_farm.model.errors import AmbiguousVariantError, LaunchError, NoVariantError, WrongDeviceError, listing
from build_farm.model.matching import integer_range
from build_farm.runtime.catalog import Catalog
from build_farm.runtime.facts import observe
from build_farm.runtime.selection import Candidate, by_arguments, by_config, candidates_in, launch_kind

if TYPE_CHECKING:
    from build_farm.runtime.plans.plan import Guard


class CallClassifier:
    """Groups calls that select the same variant. Configs with the same signatures share one classifier."""

    def __init__(self, candidates: Sequence[Candidate], target: str) -> None:
        self._candidates = candidates
        self._chosen: dict[object, int] = {}
        self.names = list(candidates[0].runtime_arguments)
        # For each of the kernel's parameters, its index among a call's arguments.
        parameters = candidates[0].kernel.parameters
        self.positions = [self.names.index(p.name) if p.name in self.names else -1 for p in parameters]
        built = [leaf for c in candidates for _, leaf in leaves(list(c.runtime_arguments.values()))]
        self.literals = {
            leaf.value for leaf in built if isinstance(leaf, Constant) and type(leaf.value) in (int, float)
        }
        types = [parse_type(leaf) for leaf in built if isinstance(leaf, str)]
        # A dynamic constexpr's values start low, and end at a power of two, as a class of integers does.
        self.literals.update(*(range(type_.values.start) for type_ in types if type_.values))
        ranges = [integer_range("u64"), *(t.values or integer_range(t.element) for t in types if t.kind == "integer")]
        self.integer_limit = min(item.stop for item in ranges)
        self.has_sizes = target.startswith("gfx")

    def guard(self, position: int, value: Any) -> "Guard | None":
        """Return a guard that passes only values for which the matcher says the same as for this one."""
        from build_farm.runtime.plans import plan

        built = (candidate.runtime_arguments[self.names[position]] for candidate in self._candidates)
        by_alignment = any(isinstance(argument, str) and parse_type(argument).aligned for argument in built)
        if value is None or type(value) is bool:
            return plan.same(value)
        if type(value) is float:
            return plan.real(value, self.literals)
        if type(value) is not int:
            return plan.tensor(value, by_alignment=by_alignment, by_size=self.has_sizes)
        if value < 0:
            return plan.same(value)
        top = 1 << value.bit_length()
        within = range(self.integer_limit) if value < self.integer_limit else range(top // 2, top)
        return plan.integer(value, within, self.literals, by_alignment=by_alignment)

    def choose(self, key: object, arguments: Sequence[Any], what: str) -> int:
        """Return the index of the candidate for these arguments, whose class is `key`."""
        if key not in self._chosen:
            self._chosen[key] = by_arguments(self._candidates, list(map(observe, arguments)), what)
        return self._chosen[key]

    def classify(self, arguments: Sequence[Any]) -> tuple[object, ...]:
        """Return a cheap key that is equal only for calls that select the same variant."""
        tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        key: list[object] = []
        for value in arguments:
            kind = type(value)
            if kind is tensor:
                small = self.has_sizes and value.untyped_storage().nbytes() <= SMALL_BYTES
                key.append((value.dtype, not value.data_ptr() % ALIGNMENT, small))
            elif kind is int and 0 <= value < self.integer_limit and value not in self.literals:
                key.append(not value % ALIGNMENT)
            elif kind is float and value not in self.literals and value - value == 0:
                key.append(float)
            else:
                key.append(self._classify_other(value))
        return tuple(key)

    def _classify_other(self, value: Any) -> object:
        if isinstance(value, tuple):
            return "tuple", self.classify(value)
        observed = observe(value)
        if observed.kind == "integer" and observed.value not in self.literals:
            return "integer", observed.aligned, observed.value < 0, max(observed.value, ~observed.value).bit_length()
        if observed.kind == "float":
            return repr(observed.value) if observed.value in self.literals or observed.value - observed.value else float
        return observed


class EntryOnDevice:
    def __init__(self, catalog: Catalog, device: int, name: str) -> None:
        """`name` is `ENTRY` or `ENTRY:FUNCTION`."""
        refs = catalog.shards_for(device)
        self.target = refs[0].target
        self.what = f"`{name}` on {self.target}"
        name, _, function = name.partition(":")
        shards = (catalog.shard(ref) for ref in refs if name in ref.entries)
        everything = [c for shard in shards if launch_kind(shard) is TypedLaunch for c in candidates_in(shard, name)]
        if not everything:
            elsewhere = listing(ref.target for ref in catalog.root.shards if name in ref.entries)
            raise WrongDeviceError(
                f"GPU {device} is a {self.target}, and {catalog} holds `{name}` only for {elsewhere}."
            )
        self._candidates = [candidate for candidate in everything if function in ("", candidate.kernel.name)]
        if len({candidate.kernel.source for candidate in self._candidates}) != 1:
            functions = listing(sorted(f"{name}:{candidate.kernel.name}" for candidate in everything))
            if not self._candidates:
                raise NoVariantError(f"{self.what} was not found. The release holds {functions}.")
            raise AmbiguousVariantError(f"{self.what} has several kernels. Name one of {functions}.")
        self._classifiers: dict[str, CallClassifier] = {}
        self._constexprs = {p.name: at for at, p in enumerate(self._candidates[0].kernel.parameters) if p.constexpr}

    def with_config(self, config: Mapping[str, Any]) -> list[Candidate]:
        """Select as `by_config` does. That is slow, so first filter by the integer constexprs."""
        near, named = self._candidates, 0
        for name, given in config.items():
            if type(given) is int and (at := self._constexprs.get(name)) is not None:
                values = (getattr(candidate.asked.arguments[at], "value", None) for candidate in near)
                near = [it for it, value in zip(near, values, strict=True) if value == given and type(value) is int]
                named += 1
        if len(near) == 1 and named == len(config) and not (near[0].origin.heuristics or near[0].origin.pre_hook):
            return near
        try:
            return by_config(near or self._candidates, config, self.what)
        except LaunchError:
            # Retry unfiltered, so that the error lists all that the release holds.
            near = self._candidates
        return by_config(near, config, self.what)

    def classifier(self, candidates: Sequence[Candidate]) -> CallClassifier:
        key = repr([(item.runtime_arguments, item.dropped, item.asked.knobs) for item in candidates])
        return self._classifiers.get(key) or self._classifiers.setdefault(key, CallClassifier(candidates, self.target))
