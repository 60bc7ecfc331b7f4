"""A `recording:` entry, as one entry for each kernel and target that the recording holds."""

from pathlib import Path

import msgspec

from build_farm.manifest.document import read_text
from build_farm.manifest.fields import Fields
from build_farm.manifest.target_table import TargetTable
from build_farm.model.errors import ManifestError, Position, listing
from build_farm.model.manifest import Entry, Pin, RecordedEntry, Row, Setting
from build_farm.model.recording import RECORDING_FORMAT, Line
from build_farm.model.targets import Target
from build_farm.model.values import Config

MAX_BYTES = 256 * 2**20


def read_recording(path: Path, entry: Entry, table: TargetTable, fields: Fields, *, chosen: bool) -> list[Entry]:
    """`chosen` says that the entry lists its own targets, and does not just take the manifest's."""
    before = len(fields.problems)
    by_target: dict[str, list[tuple[Line, Position]]] = {}
    for line, at in _lines(path, entry, fields):
        if line.unservable:
            module = line.kernel.partition(":")[0]
            fields.warn(at, f"{line.kernel} is not built: {line.unservable}", f"run with `--allow {module}`")
        elif fields.is_place(line.kernel, at):
            by_target.setdefault(line.target, []).append((line, at))
    if not by_target:
        if len(fields.problems) == before:
            cause = f"{path} holds no variant, so the entry yields nothing"
            fields.note(entry.kernel_at, cause, "record a run that launches kernels")
        return []

    sources: dict[Target, list[str]] = {t: [t.name] for t in entry.targets if t.name in by_target}
    if not entry.targets:
        found = (table.named(name, lines[0][1]) for name, lines in by_target.items())
        sources = {target: [target.name] for target in found if target and target.name in by_target}
    elif chosen or not sources:
        for target in (target for target in entry.targets if target.name not in by_target):
            sources[target] = list(by_target)
            cause = (
                f"{path} was recorded on {listing(by_target)} and is used for {target.name}, where the program "
                "may choose other configs and dtypes, and miss"
            )
            fields.warn(entry.kernel_at, cause, f"record on {target.name}")
    return [
        built
        for target, names in sources.items()
        for built in _entries(entry, target, [pair for name in names for pair in by_target[name]])
    ]


def _lines(path: Path, entry: Entry, fields: Fields) -> list[tuple[Line, Position]]:
    try:
        text = read_text(path, MAX_BYTES)
    except ManifestError as error:
        for problem in error.problems:
            fields.note(entry.kernel_at, f"the recording {problem.at} {problem.cause}", problem.remedy)
        return []
    lines = []
    for number, raw in enumerate(text.split("\n"), 1):
        at, raw = Position(str(path), number), raw.strip("\ufeff \t")
        if not raw or raw.startswith("#"):
            continue
        try:
            document = msgspec.json.decode(raw, type=dict)
            if isinstance(version := document.get("format"), int) and version > RECORDING_FORMAT:
                fields.note(at, f"recording format {version} is newer than {RECORDING_FORMAT}", "upgrade build-farm")
                break
            lines.append((msgspec.convert(document, Line), at))
        except (msgspec.DecodeError, RecursionError) as error:
            conflict = raw.startswith(("<<<<<<<", "=======", ">>>>>>>"))
            remedy = "keep both sides of the merge, and delete its markers" if conflict else "delete the line"
            fields.note(at, f"this is no line of a recording: {error}", remedy)
    return lines


def _entries(entry: Entry, target: Target, lines: list[tuple[Line, Position]]) -> list[Entry]:
    def row(config: Config | None, at: Position) -> Row:
        return Row({name: Setting(value, at) for name, value in (config or {}).items()}, at)

    configs: dict[str, list[Row]] = {}
    pins: dict[str, list[Pin]] = {}
    for line, at in lines:
        if line.winner is None:
            configs.setdefault(line.kernel, []).append(row((line.signature or {}) | (line.config or {}), at))
        elif line.target == target.name:  # What won on one GPU says nothing about another.
            pins.setdefault(line.kernel, []).append(Pin(row(line.when, at), row(line.winner, at)))
    return [
        RecordedEntry(
            name=entry.name,
            at=entry.at,
            limits=entry.limits,
            env=entry.env,
            setup=entry.setup,
            known_failures=entry.known_failures,
            kernel=kernel,
            kernel_at=rows[0].at,
            signatures=(Row({}, rows[0].at),),
            configs=tuple(rows),
            targets=(target,),
            winners=tuple(pins.get(kernel, ())),
        )
        for kernel, rows in configs.items()
    ]
