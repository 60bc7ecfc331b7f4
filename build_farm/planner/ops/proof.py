"""Proves that each case of an op's dispatch leads to one variant, and that the variant honours the contract.

Expansion has shown that every accepted call has a case. This part needs the kernel.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from build_farm.model.arguments import Constant, show_argument
from build_farm.model.errors import Code, Problem
from build_farm.model.manifest import OpEntry
from build_farm.model.matching import Mismatch, match
from build_farm.model.ops import Op, choice_words, show_choices
from build_farm.model.shapes import Values
from build_farm.model.variants import Kernel
from build_farm.toolchains.base import Binding, Bound


class Proof(Struct, frozen=True):
    op: Op
    # For each case of each bucket, the key of its specialization.
    keys: list[list[str]]

    def labelled(self, bounds: Sequence[Bound]) -> list[Bound]:
        """Add to each variant's shapes the dtypes and optional tensors that select it, which its config omits."""
        pairs = (zip(keys, bucket.cases, strict=True) for keys, bucket in zip(self.keys, self.op.buckets, strict=True))
        choices = {key: choice_words(case.choices) for key, case in itertools.chain(*pairs)}

        def label(bound: Bound) -> Bound:
            shown = {name: Values(others=(word,)) for name, word in choices.get(bound.specialization.key, {}).items()}
            shapes = tuple(filter(None, (shape | shown for shape in bound.origin.covers or [{}])))
            config = ({"kernel": self.op.label} if self.op.label else {}) | bound.origin.config
            return replace(bound, origin=replace(bound.origin, covers=shapes, config=config))

        return list(map(label, bounds))

    def stored(self, places: Mapping[str, int]) -> Op | None:
        """The op for a shard with these variants. A narrowed build that lacks one of them gets no op."""
        if not all(key in places for keys in self.keys for key in keys):
            return None
        return self.op.with_variants([[places[key] for key in keys] for keys in self.keys])


def prove(parts: Sequence[tuple[OpEntry, Binding]], problems: list[Problem]) -> Proof | None:
    """Prove one op on one target, from its entries in order. On failure, add to `problems` and return None."""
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

    errors: dict[object, Problem] = {}
    for case in (case for bucket in op.buckets for case in bucket.cases):
        entry, bounds = parts[case.variant][0], reached.get((case.variant, case.row), [])
        under = f" under the row ({case.row})" if case.row else ""
        call = f"`{op.name}`{f' with {show_choices(case.choices)}' if case.choices else ''}{under}"
        violations = [(bound.at, *item) for bound in bounds for item in _violations(entry, kernel, bound)]
        for at, code, name, why, remedy in violations:
            errors.setdefault((at, name), Problem.of(code, at, f"{call}: {why}", remedy, name=name))
        if not violations and (len(bounds) != 1 or bounds[0].origin.pre_hook):
            cause = f"{call} is left to @autotune, which is host code that an op cannot run"
            remedy = "set every tuned parameter, or name the kernel without its decorator"
            errors.setdefault(entry.kernel_at, Problem.of("unsupported", entry.kernel_at, cause, remedy, name=op.name))
    problems += errors.values()
    if errors:
        return None
    return Proof(op, [[reached[c.variant, c.row][0].specialization.key for c in bucket.cases] for bucket in op.buckets])


def _constexprs_passed(entry: OpEntry, kernel: Kernel) -> Iterator[Problem]:
    for parameter in kernel.parameters:
        if parameter.constexpr and (setting := entry.signatures[0].settings.get(parameter.name)):
            cause = f"`{parameter.name}` is a constexpr of {kernel.name}, so it cannot be passed at run time"
            remedy = "move it from `pass` to `constants`"
            yield Problem.of("type-mismatch", setting.at, cause, remedy, name=parameter.name)


def _violations(entry: OpEntry, kernel: Kernel, bound: Bound) -> Iterator[tuple[Code, str, str, str]]:
    """Each parameter of the variant that cannot take what a call would pass it: code, name, cause and remedy."""
    op, passed = entry.op, {name: setting.value for name, setting in entry.signatures[0].settings.items()}
    for parameter, built in zip(kernel.parameters, bound.specialization.arguments, strict=True):
        name = parameter.name
        if name not in passed:
            if not isinstance(built, Constant):
                cause = f"{kernel.name} takes `{name}` at run time, and nothing gives it"
                yield "missing-argument", name, cause, "add it to `pass`"
        elif isinstance(match([built], [passed[name] or Constant(None)]), Mismatch):
            cause = f"`{name}` is built as {show_argument(built)}, and a call passes {passed[name]}"
            yield "type-mismatch", name, cause, "remove the key from the row, or accept less"
        elif op.passed[name] in op.contract.outputs and show_argument(built).startswith("*k"):
            cause = f"`{op.passed[name]}` is written, but `{name}` points to const"
            yield "type-mismatch", name, cause, "correct `writes` or `pass`"


def with_op_remedies(entry: OpEntry, binding: Binding) -> Iterator[Problem]:
    """The binding's problems, with remedies that name the keys of an op and not those of a `kernel:` entry."""
    options = {*binding.kernel.options, *binding.kernel.foreign_options} if binding.kernel else set()
    for problem in binding.problems:
        details, remedy = dict(problem.fields), problem.remedy
        name = details.get("name")
        if problem.code == "missing-argument":
            remedy = "add it to `pass`"
        elif problem.code == "missing-constexpr":
            remedy = f"give `{name}` a value in `constants`, or in each row of `tables`"
        elif problem.code == "type-mismatch" and details.get("expected") == "i64":
            remedy = "end its expression in `pass` with `:i64`"
        elif problem.code == "unknown-key" and name in options and name in entry.op.passed:
            remedy = "move it to `constants`"
        yield replace(problem, remedy=remedy)
