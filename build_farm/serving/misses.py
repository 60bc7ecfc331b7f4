"""Which built variant may serve a launch that a JIT has specialized, and if none, why not."""

import json
from collections.abc import Iterator, Sequence

from build_farm.model.arguments import Argument, Constant, Group, parse_type, show_argument
from build_farm.model.encoding import fingerprint, hex_of
from build_farm.model.recording import Line
from build_farm.model.release import Dropped, Shard, Variant
from build_farm.model.values import show_config, show_value, value_key
from build_farm.model.variants import Kernel, Specialization


class Index:
    """A shard's variants, by config."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self._constexprs = [at for at, parameter in enumerate(shard.kernel.parameters) if parameter.constexpr]
        self._by_config: dict[str, list[Variant]] = {}
        for variant in shard.variants:
            self._by_config.setdefault(self._config_key(variant.specialization), []).append(variant)

    def _config_key(self, specialization: Specialization) -> str:
        return value_key(([specialization.arguments[at] for at in self._constexprs], specialization.options))

    def serving(self, wanted: Specialization) -> Iterator[tuple[int, Variant]]:
        """Each variant that may serve, with how much less it assumes than it could: 0 is exact."""
        for variant in self._by_config.get(self._config_key(wanted), ()):
            if (slack := _slack_of_all(variant.specialization.arguments, wanted.arguments)) is not None:
                yield slack, variant


def dropped_for(shard: Shard, wanted: Specialization) -> Dropped | None:
    """The failed variant that would have served."""
    for item in shard.dropped:
        built = item.specialization
        if _slack_of_all(built.arguments, wanted.arguments) is not None and value_key(built.options) == value_key(
            wanted.options
        ):
            return item
    return None


def _slack_of_all(built: Sequence[Argument], wanted: Sequence[Argument]) -> int | None:
    slacks = list(map(_slack, built, wanted))
    return None if len(built) != len(wanted) or None in slacks else sum(filter(None, slacks))


def _slack(built: Argument, wanted: Argument) -> int | None:
    if isinstance(built, Group):
        alike = isinstance(wanted, Group) and built.fields == wanted.fields
        return _slack_of_all(built.items, wanted.items) if alike and isinstance(wanted, Group) else None
    if isinstance(built, Constant):
        return 0 if value_key(built) == value_key(wanted) else None
    if not isinstance(wanted, str):
        # The JIT compiles in an integer that equals 1; any i32 variant can be passed it.
        return 1 if built == "i32" and value_key(wanted) == value_key(Constant(1)) else None
    ours, theirs = parse_type(built), parse_type(wanted)
    hints = [(ours.aligned, theirs.aligned), (ours.size == "small", theirs.size == "small")]
    if ours.base != theirs.base or any(assumed and not true for assumed, true in hints):
        return None
    return sum(true and not assumed for assumed, true in hints)


def nearest(shards: Sequence[Shard], wanted: Specialization, *, exact: bool) -> str:
    """Lines that name the built variant that differs least, and how it differs."""

    def differences(kernel: Kernel, built: Specialization) -> list[str]:
        triples = zip(kernel.parameters, built.arguments, wanted.arguments, strict=True)
        found = [
            f"`{parameter.name}` is {show_argument(theirs)}, and was built as {show_argument(ours)}"
            for parameter, ours, theirs in triples
            if ours is not theirs and _differs(parameter.constexpr, ours, theirs, exact)
        ]
        ours_set, theirs_set = kernel.options | built.options, kernel.options | wanted.options
        return found + [
            f"`{name}` is {show_value(theirs_set.get(name))}, and was built as {show_value(ours_set.get(name))}"
            for name in sorted(built.options.keys() | wanted.options.keys())
            if value_key(ours_set.get(name)) != value_key(theirs_set.get(name))
        ]

    scored = [(differences(s.kernel, v.specialization), v) for s in shards for v in s.variants]
    if not scored:
        return ""
    found, variant = min(scored, key=lambda pair: len(pair[0]))
    origin = variant.origins[0]
    lines = [f"  nearest  {origin.entry}  {show_config(origin.config)}".rstrip()]
    return "\n".join(lines + [f"  differs  {difference}" for difference in found]) + "\n"


def _differs(constexpr: bool, built: Argument, wanted: Argument, exact: bool) -> bool:
    if built == wanted and (isinstance(built, str) or repr(built) == repr(wanted)):
        return False
    slack = _slack(built, wanted)
    return slack is None or (slack > 0 and (exact or constexpr))


def covering_entry(line: Line) -> str:
    """The manifest lines that would build this variant."""

    def flow(settings: dict[str, object] | None) -> str:
        return "{" + ", ".join(f"{name}: {json.dumps(value)}" for name, value in (settings or {}).items()) + "}"

    return (
        f"  - name: {line.kernel.rpartition(':')[2].strip('_')}-{hex_of(fingerprint(line))[:6]}\n"
        f"    kernel: {line.kernel}\n"
        f"    targets: [{line.target}]\n"
        f"    signature: {flow(line.signature)}\n"
        f"    configs: [{flow(line.config)}]"
    )
