"""That each case of an op's dispatch leads to one variant, and that the variant honours the contract.

Reading the manifest has shown that every accepted call has a case. This part needs the kernel.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from build_farm.model.arguments import Argument, Constant, parse_type, show_argument
from build_farm.model.errors import Problem
from build_farm.model.manifest import OpEntry
from build_farm.model.ops import Op, show_choices, spelled
from build_farm.model.shapes import Values
from build_farm.model.variants import Kernel
from build_farm.toolchains.base import Binding, Bound


class Proof(Struct, frozen=True):
    op: Op
    # For each case of each bucket, the key of its specialization.
    keys: list[list[str]]

    def labelled(self, bounds: Sequence[Bound]) -> list[Bound]:
        """With the dtypes and optional tensors that lead to each among its shapes, since its config tells neither."""
        pairs = (zip(keys, bucket.cases, strict=True) for keys, bucket in zip(self.keys, self.op.buckets, strict=True))
        choices = {key: spelled(case.choices) for own in pairs for key, case in own}

        def label(bound: Bound) -> Bound:
            shown = {name: Values(others=(word,)) for name, word in choices.get(bound.specialization.key, {}).items()}
            shapes = tuple(filter(None, (shape | shown for shape in bound.origin.covers or [{}])))
            return replace(bound, origin=replace(bound.origin, covers=shapes))

        return list(map(label, bounds))

    def stored(self, places: Mapping[str, int]) -> Op | None:
        """The op for a shard with these variants. A narrowed build that lacks one of them gets no op."""
        if not all(key in places for own in self.keys for key in own):
            return None
        return self.op.with_variants([[places[key] for key in own] for own in self.keys])


def prove(parts: Sequence[tuple[OpEntry, Binding]], problems: list[Problem]) -> Proof | None:
    """`parts` are the entries of one op on one target, in order. What is wrong goes to `problems`."""
    op, kernel = parts[0][0].op, parts[0][1].kernel
    if kernel is None or any(binding.problems for _, binding in parts):
        return None
    if misplaced := list(_constexprs_passed(parts[0][0], kernel)):
        problems += misplaced
        return None
    reached: dict[tuple[int, str], list[Bound]] = {}
    for number, (_, binding) in enumerate(parts):
        for bound in binding.variants:
            for row in bound.origin.rows or [""]:
                reached.setdefault((number, row), []).append(bound)

    found: dict[object, Problem] = {}
    for case in (case for bucket in op.buckets for case in bucket.cases):
        entry, bounds = parts[case.variant][0], reached.get((case.variant, case.row), [])
        under = f" under the row ({case.row})" if case.row else ""
        call = f"`{op.name}`{f' with {show_choices(case.choices)}' if case.choices else ''}{under}"
        breaches = [(bound.at, *breach) for bound in bounds for breach in _breaches(op, entry, kernel, bound)]
        for at, name, why, remedy in breaches:
            found.setdefault((at, name), Problem(at, f"{call}: {why}", remedy))
        if not breaches and (len(bounds) != 1 or bounds[0].origin.pre_hook):
            cause = f"{call} is left to @autotune, which is host code that an op cannot run"
            remedy = "set every tuned parameter, or name the kernel without its decorator"
            found.setdefault(entry.kernel_at, Problem(entry.kernel_at, cause, remedy))
    problems += found.values()
    if found:
        return None
    return Proof(op, [[reached[c.variant, c.row][0].specialization.key for c in bucket.cases] for bucket in op.buckets])


def _constexprs_passed(entry: OpEntry, kernel: Kernel) -> Iterator[Problem]:
    for parameter in kernel.parameters:
        if parameter.constexpr and (setting := entry.signatures[0].settings.get(parameter.name)):
            cause = f"`{parameter.name}` is a constexpr of {kernel.name}, so it cannot be passed at run time"
            yield Problem(setting.at, cause, "move it from `pass` to `constants`")


def _breaches(op: Op, entry: OpEntry, kernel: Kernel, bound: Bound) -> Iterator[tuple[str, str, str]]:
    """Each parameter of the variant that cannot take what a call would pass it, with the cause and a remedy."""
    promised = {name: setting.value for name, setting in entry.signatures[0].settings.items()}
    for parameter, built in zip(kernel.parameters, bound.specialization.arguments, strict=True):
        name = parameter.name
        if name not in promised:
            if not isinstance(built, Constant):
                yield name, f"{kernel.name} takes `{name}` at run time, and nothing gives it", "add it to `pass`"
        elif not _takes(built, promised[name]):
            why = f"`{name}` is built as {show_argument(built)}, and a call passes {promised[name]}"
            yield name, why, "remove the key from the row, or accept less"
        elif op.passed[name] in op.contract.outputs and show_argument(built).startswith("*k"):
            yield name, f"`{op.passed[name]}` is written, but `{name}` points to const", "correct `writes` or `pass`"


def _takes(built: Argument, promised: str | None) -> bool:
    if not isinstance(built, str) or promised is None:
        return promised is None and built == Constant(None)
    ours, theirs = parse_type(built), parse_type(promised)
    assumes_more = (ours.aligned and not theirs.aligned) or (ours.size == "small" and theirs.size != "small")
    return (ours.kind, ours.element) == (theirs.kind, theirs.element) and not assumes_more


def in_an_ops_words(problem: Problem) -> Problem:
    """A toolchain's remedies name the keys of a `kernel:` entry."""
    remedy = re.sub(r"`signature`.*", "`pass`", problem.remedy)
    remedy = re.sub(r"(`configs` or )?`matrix`", "`constants`", remedy)
    remedy = remedy.replace("did you mean `i64`?", "end its expression in `pass` with `:i64`")
    return Problem(problem.at, problem.cause.replace(": it has no type", ""), remedy)
