"""Existing code objects behind the toolchain contract. To compile one is to read it."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from build_farm.elf import InvalidObjectError, Slot, read_object, target_in
from build_farm.elf.bundles import is_bundle, unbundle
from build_farm.elf.signatures import argument_type, demangle, fits
from build_farm.model.abi import RawLaunch
from build_farm.model.cpp_names import is_named, split_function
from build_farm.model.encoding import digest_of, fingerprint
from build_farm.model.errors import Problem, did_you_mean, listing
from build_farm.model.manifest import Entry, PrebuiltEntry, Row
from build_farm.model.targets import Target
from build_farm.model.targets.modes import contradiction, modes_needed
from build_farm.model.values import Config
from build_farm.model.variants import Failed, Kernel, Origin, Parameter, Specialization
from build_farm.toolchains.base import SOURCE_CHANGED, Binding, Bound, Compiled, Compiler, Ir, Job, KeepIr

_OPTIONS = {"file": None, "symbol": None, "block": None, "dynamic_lds_bytes": 0}
# Hand-written metadata lists the gaps between arguments as arguments.
_PADDING = re.compile(r"pad\d*|_pad\w*|_p\d+")


class PrebuiltCompiler(Compiler):
    def owns(self, entry: Entry) -> bool:
        return True

    def expand(self, entry: PrebuiltEntry) -> list[Binding]:
        bindings: list[Binding] = []
        problems: list[Problem] = []
        warnings, counts, at = [], Counter[str](), entry.kernel_at
        for file in entry.files:
            try:
                objects = [(target_in(data), data) for data in _objects_in(file)]
                counts.update({target for target, _ in objects})
                ours = [data for target, data in objects if target == self.target.name]
                # A bundle may have an object for each XNACK mode.
                for data in [it for it in ours if not contradiction(modes_needed(it), self.target.modes)] or ours:
                    bindings += _bindings(entry, file, data)
                    problems += _mode_problems(entry, file, data, self.target)
            except (OSError, InvalidObjectError) as error:
                cause = f"{file} cannot be used: {getattr(error, 'strerror', None) or error}"
                remedy = "replace the file, or leave it out of `objects`"
                problems.append(Problem.of("unreadable", at, cause, remedy, file=file))
        listed = [target.name for target in entry.targets]
        if not problems and listed and counts.keys().isdisjoint(listed):
            cause = f"the files are for {listing(sorted(counts))}, and the entry is for {listing(listed)}"
            problems.append(Problem.of("empty", at, cause, "give the entry those `targets`", entry=entry.name))
        for name in (name for name in counts if name not in listed):
            cause = f"{name} is not a target of {entry.name}, so {counts[name]:,} of its files are left out"
            warnings.append(Problem.of("unused", at, cause, f"add {name} to `targets`", target=name))
        if not bindings:
            cause = f"no file of {entry.name} is for {self.target.name}"
            warnings.append(Problem.of("empty", at, cause, "give the entry its own `targets`", target=self.target.name))
        if entry.functions and bindings:
            bindings = _selected(entry, bindings, problems)
        return [*bindings, Binding(problems=tuple(problems), warnings=tuple(warnings))]

    def front_end(self, job: Job, keep_ir: KeepIr) -> Ir | Failed:
        options = job.specialization.options
        try:
            data = next(it for it in _objects_in(job.files[job.source]) if digest_of(it) == job.source)
        except (OSError, InvalidObjectError, StopIteration):
            return SOURCE_CHANGED
        slots = read_object(data).entry_points[options["symbol"]].arguments
        launch = RawLaunch(
            symbol=options["symbol"],
            threads=math.prod(options.get("block", [0])),
            dynamic_lds_bytes=options.get("dynamic_lds_bytes", 0),
            offsets=tuple(slot.offset for slot in slots),
            slots=tuple(map(_code, slots)),
            types=tuple(job.context.get("types", ())),
        )
        return Ir(fingerprint(job.source, launch), lambda: Compiled(data, launch, ran_back_end=False))


COMPILER = PrebuiltCompiler


def _objects_in(file: str) -> list[bytes]:
    data = Path(file).read_bytes()
    if not (objects := unbundle(data) if is_bundle(data) else [data]):
        raise InvalidObjectError("its offload bundle has no GPU code")
    return objects


def _selected(entry: PrebuiltEntry, bindings: Sequence[Binding], problems: list[Problem]) -> list[Binding]:
    """Keep the kernels that `function` names."""
    names = {binding.kernel.name: demangle(binding.kernel.name) for binding in bindings if binding.kernel}
    wanted: set[str] = set()
    for setting in entry.functions:
        symbols = [it for it, name in names.items() if it == setting.value or is_named(name or it, setting.value)]
        if not symbols:
            known = [split_function(name)[0] or symbol for symbol, name in names.items()]
            cause, remedy = f"the files have no kernel `{setting.value}`", did_you_mean(setting.value, known)
            problems.append(Problem.of("not-found", setting.at, cause, remedy, name=setting.value))
        wanted.update(symbols)
    return [binding for binding in bindings if binding.kernel and binding.kernel.name in wanted]


def _bindings(entry: PrebuiltEntry, file: str, data: bytes) -> Iterator[Binding]:
    entry_points = read_object(data).entry_points
    if not entry_points:
        raise InvalidObjectError("it holds no kernel")
    for symbol, entry_point in entry_points.items():
        slots = [slot for slot in entry_point.arguments if not _code(slot).endswith("x")]
        function, declared = demangle(symbol), entry.signature
        if declared:
            parameters, types = (
                tuple(map(Parameter, declared.settings)),
                [it.value for it in declared.settings.values()],
            )
        else:
            parameters, types = _parameters(slots), list(map(argument_type, split_function(function)[1] or ()))
        problems = tuple(_signature_problems(declared, f"`{function or symbol}` in {file}", slots) if declared else ())
        # The name of an assembly kernel need not describe its arguments.
        types = types if fits(types, slots) else []
        kernel = Kernel("prebuilt", file, symbol, digest_of(data), parameters, _OPTIONS)
        named: Config = {"symbol": symbol, "file": file}
        given = {"block": list(entry.block or entry_point.block), "dynamic_lds_bytes": entry.dynamic_lds_bytes}
        plain = [{"P": "pointer", "f": "fp32"}.get(_code(slot), f"bytes<{slot.size}>") for slot in slots]
        arguments = tuple(type_ or default for type_, default in zip_longest(types, plain))
        specialization = Specialization(arguments, named | {name: value for name, value in given.items() if value})
        bound = Bound(
            specialization,
            Origin(entry.name, named | ({"function": function} if function else {}), entry.kind),
            entry.at,
        )
        warnings = tuple(_metadata_warnings(entry, file, slots, entry_point.argument_bytes))
        files = {kernel.source: os.path.abspath(file)}
        context = {"types": types} if any(types) else {}
        yield Binding(
            kernel, (bound,), problems, tuple(context.get("types", ())), files, warnings=warnings, context=context
        )


def _signature_problems(signature: Row, what: str, slots: Sequence[Slot]) -> Iterator[Problem]:
    remedy = "list the arguments in order, without padding; if the kernels differ, choose them with `function`"
    if len(signature.settings) != len(slots):
        cause = f"`signature` has {len(signature.settings)} arguments, and {what} has {len(slots)}"
        yield Problem.of("type-mismatch", signature.at, cause, remedy, expected=len(slots))
        return
    for (name, setting), slot in zip(signature.settings.items(), slots, strict=True):
        is_number = not setting.value.startswith(("*", "pointer", "bytes"))
        if not fits([setting.value], [slot]) or (is_number and slot.kind == "pointer"):
            actual = "a pointer" if slot.kind == "pointer" else f"{slot.size} bytes"
            cause = f"`{name}` is declared as {setting.value}, and {what} takes {actual} there"
            yield Problem.of("type-mismatch", setting.at, cause, remedy, name=name)


def _mode_problems(entry: PrebuiltEntry, file: str, data: bytes, target: Target) -> Iterator[Problem]:
    for needed in modes_needed(data):
        if pair := contradiction([needed], target.modes):
            feature, is_on = needed[:-1], needed.endswith("+")
            cause = f"{file} needs {needed}, so it would not load on a {target.name} that runs with {pair[1]}"
            remedy = (
                f"build it for any {feature} mode, or leave it out of `objects`; if your GPUs run with {needed}, write "
                f"`define_targets: {{{target.name}: {{{feature}: {str(is_on).lower()}}}}}`"
            )
            yield Problem.of("unsupported", entry.kernel_at, cause, remedy, file=file, feature=feature)


def _parameters(slots: list[Slot]) -> tuple[Parameter, ...]:
    uses = Counter(slot.name for slot in slots)
    return tuple(
        Parameter(s.name if s.name and uses[s.name] == 1 else f"{s.name or 'arg'}{at}") for at, s in enumerate(slots)
    )


def _code(slot: Slot) -> str:
    if slot.kind == "pointer":
        return "P"
    if _PADDING.fullmatch(slot.name):
        return f"{slot.size}x"
    return "f" if slot.kind in ("f32", "fp32") and slot.size == 4 else f"{slot.size}s"


def _metadata_warnings(entry: PrebuiltEntry, file: str, slots: list[Slot], declared: int) -> Iterator[Problem]:
    end = max((slot.offset + slot.size for slot in slots), default=0)
    if 0 < declared < end:
        cause = f"{file} lists arguments up to byte {end:,}, and declares only {declared:,} bytes of them"
        yield Problem.of(
            "over-limit", entry.kernel_at, cause, "fix its metadata; the driver may drop the rest", file=file
        )
