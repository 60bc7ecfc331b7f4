"""One process of a program on the virtual GPU. It reports to the command that started it, through a file."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from build_farm.model.encoding import fingerprint, hex_of
from build_farm.model.recording import NEWEST_RECORDING_FORMAT, Line
from build_farm.model.results import Limit, Missed
from build_farm.model.targets import Target
from build_farm.runtime.drivers.libraries import use_only
from build_farm.serving.misses import Miss
from build_farm.serving.policy import VIRTUAL_GPU
from build_farm.trace.branches import BRANCHES, call_site
from build_farm.trace.gpu import emulation
from build_farm.trace.gpu.virtual_runtime import VirtualRuntime
from build_farm.trace.tracer import Launched, Tracer


class Machine(Struct, frozen=True):
    """What the variable `VIRTUAL_GPU` holds."""

    target: Target
    native_ops: Sequence[str]
    # It holds the vendor's tools and the events, and is removed when the command ends.
    folder: str
    # Whether launches are compared with the releases that the environment names.
    checks: bool

    @property
    def events(self) -> Path:
        return Path(self.folder, "events.jsonl")


def machine_in(env: Mapping[str, str]) -> Machine:
    return msgspec.json.decode(env[VIRTUAL_GPU], type=Machine)


class Event(Struct, frozen=True, omit_defaults=True):
    """One of these is set."""

    line: Line | None = None
    # A file that lines name, by its path from the recording's folder, and its text.
    source: tuple[str, str] | None = None
    limit: Limit | None = None
    missed: Missed | None = None


# A variant's line in a recording, and its miss if no release serves it.
Verdict: TypeAlias = tuple[Line, Miss | None]


class ProgramTracer(Tracer):
    def __init__(self, machine: Machine, import_object: Callable[[str], Any]) -> None:
        super().__init__(machine.target, import_object, machine.native_ops)
        self.machine = machine
        # A toolchain adds each variant before it notes a launch of it.
        self.verdicts: dict[Launched, Verdict] = {}
        self._groups: set[tuple[Launched, ...]] = set()
        self._reported: set[object] = set()
        BRANCHES.is_program, BRANCHES.report = True, lambda limit: self.report(Event(limit=limit))
        emulation.emulate_machine(self.gpu, Path(machine.folder), machine.native_ops)
        use_only(VirtualRuntime(self.gpu))

    def add_group(self, group: tuple[Launched, ...]) -> None:
        verdicts = [self.verdicts[launched] for launched in group]
        if group not in self._groups:
            self._groups.add(group)
            lines = [line for line, _ in verdicts]
            tuning = hex_of(fingerprint(sorted(map(str, lines))))[:12] if len(lines) > 1 else ""
            for line in lines:
                is_tuned = tuning and not line.unservable
                self.report(Event(replace(line, format=NEWEST_RECORDING_FORMAT, tuning=tuning) if is_tuned else line))
        if all(miss for _, miss in verdicts):
            self.add_miss(*verdicts[0])

    def add_compile(self, line: Line, miss: Miss | None) -> None:
        self.report(Event(line))
        self.add_miss(line, miss)

    def add_miss(self, line: Line, miss: Miss | None) -> None:
        if (
            miss
            and miss.refused
            and (key := (str(miss.known_failure or "") or miss, site := call_site())) not in self._reported
        ):
            self._reported.add(key)
            error = miss.known_failure or miss.explain()
            self.report(Event(missed=Missed(self.target.name, line.kernel, site, type(error).__name__, str(error))))

    def report(self, event: Event) -> None:
        # One write in append mode, so that the lines of several processes never mix.
        with self.machine.events.open("ab") as file:
            file.write(msgspec.json.encode(event) + b"\n")
