"""Existing code objects behind the toolchain contract. To compile one is to read it."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from build_farm.elf import InvalidObjectError, Slot, read_object, target_in
from build_farm.model.abi import RawLaunch
from build_farm.model.encoding import digest_of, fingerprint
from build_farm.model.errors import Problem, listing
from build_farm.model.manifest import Entry, PrebuiltEntry
from build_farm.model.modes import contradiction, modes_needed
from build_farm.model.targets import Target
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
                data = Path(file).read_bytes()
                counts[target := target_in(data)] += 1
                if target == self.target.name:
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
        return [*bindings, Binding(problems=tuple(problems), warnings=tuple(warnings))]

    def front_end(self, job: Job, keep_ir: KeepIr) -> Ir | Failed:
        options = job.specialization.options
        try:
            data = Path(job.files[job.source]).read_bytes()
        except OSError:
            return SOURCE_CHANGED
        if digest_of(data) != job.source:
            return SOURCE_CHANGED
        slots = read_object(data).entry_points[options["symbol"]].arguments
        launch = RawLaunch(
            symbol=options["symbol"],
            threads=math.prod(options.get("block", [0])),
            dynamic_lds_bytes=options.get("dynamic_lds_bytes", 0),
            offsets=tuple(slot.offset for slot in slots),
            slots=tuple(map(_code, slots)),
        )
        return Ir(fingerprint(job.source, launch), lambda: Compiled(data, launch, ran_back_end=False))


COMPILER = PrebuiltCompiler


def _bindings(entry: PrebuiltEntry, file: str, data: bytes) -> Iterator[Binding]:
    entry_points = read_object(data).entry_points
    if not entry_points:
        raise InvalidObjectError("it holds no kernel")
    for symbol, entry_point in entry_points.items():
        slots = [slot for slot in entry_point.arguments if not _code(slot).endswith("x")]
        kernel = Kernel("prebuilt", file, symbol, digest_of(data), _parameters(slots), _OPTIONS)
        named: Config = {"symbol": symbol, "file": file}
        given = {"block": list(entry.block or entry_point.block), "dynamic_lds_bytes": entry.dynamic_lds_bytes}
        types = tuple({"P": "pointer", "f": "fp32"}.get(_code(slot), f"bytes<{slot.size}>") for slot in slots)
        specialization = Specialization(types, named | {name: value for name, value in given.items() if value})
        bound = Bound(specialization, Origin(entry.name, named, entry.kind), entry.at)
        warnings = tuple(_metadata_warnings(entry, file, slots, entry_point.argument_bytes))
        yield Binding(kernel, (bound,), files={kernel.source: os.path.abspath(file)}, warnings=warnings)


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
