"""A `recording:` entry. It becomes one entry for each kernel and target that the recording holds."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from build_farm.manifest.entries.common import COMMON_KEYS, COVERAGE_KEYS, Common, Kind
from build_farm.manifest.entries.recorded_files import host_entries
from build_farm.manifest.fields import Fields
from build_farm.manifest.input_files import read_text
from build_farm.manifest.keys import BOOLEAN, TEXT, Key, Section
from build_farm.manifest.target_keys import find_target
from build_farm.model.errors import ManifestError, Position, listing
from build_farm.model.manifest import FilesEntry, Pin, RecordedEntry, Row, Setting
from build_farm.model.recording import NEWEST_RECORDING_FORMAT, SOURCES_FOLDER, Line
from build_farm.model.targets import Target
from build_farm.model.values import Config

MAX_BYTES = 256 * 2**20
_KEYS = (COMMON_KEYS | COVERAGE_KEYS) | {
    "recording": Key("A file that `build-farm record` wrote.", TEXT, required=True),
    "host_code": Key("Whether to include torch.compile's graph entries and C++ kernels. The default is true.", BOOLEAN),
}


def _read(keys: Section, common: Common, fields: Fields) -> list[RecordedEntry | FilesEntry]:
    if "recording" in keys.invalid:
        return []
    before, path, key_at = len(fields.problems), fields.folder / keys["recording"], keys.position("recording")
    by_target: dict[str, list[tuple[Line, Position]]] = {}
    host_lines: list[tuple[Line, Position]] = []
    for line, at in read_lines(path, key_at, fields):
        if line.compiler:
            continue
        if line.host_file:
            if keys["host_code"] is not False:
                host_lines.append((line, at))
        elif line.unservable:
            cause, module = f"{line.kernel} is not built: {line.unservable}", line.kernel.partition(":")[0]
            fields.warn("unsupported", at, cause, f"run with `--allow {module}`", name=line.kernel)
        elif fields.is_place(line.kernel, at):
            if line.format > 1 and line.kernel.startswith(f"{SOURCES_FOLDER}/"):
                beside = os.path.dirname(os.path.relpath(path, fields.folder))
                line = msgspec.structs.replace(line, kernel=os.path.join(beside, line.kernel))
            by_target.setdefault(line.target, []).append((line, at))
    host_code = list(host_entries(common, path.parent, host_lines, fields))
    if not by_target:
        if len(fields.problems) == before and not host_code:
            cause = f"{path} holds no variant, so the entry yields nothing"
            fields.error("empty", key_at, cause, "record a run that launches kernels", path=path)
        return [*host_code]

    targets = common["targets"] or [find_target(fields, name, lines[0][1]) for name, lines in by_target.items()]
    sources = {target: by_target[target.name] for target in targets if target and target.name in by_target}
    # Targets that were not recorded are built only if the entry lists them itself, or would otherwise build nothing.
    for target in common["targets"] if "targets" in keys.nodes or not sources else ():
        if target not in sources:
            sources[target] = [pair for lines in by_target.values() for pair in lines]
            cause = (
                f"{path} was recorded on {listing(by_target)} and is used for {target.name}, where the program "
                "may choose other configs and dtypes, and miss"
            )
            fields.warn("not-covered", key_at, cause, f"record on {target.name}", target=target.name)
    return [*(entry for target, lines in sources.items() for entry in _entries(common, target, lines)), *host_code]


def read_lines(path: Path, key_at: Position, fields: Fields) -> Iterator[tuple[Line, Position]]:
    try:
        text = read_text(path, MAX_BYTES)
    except ManifestError as error:
        (problem,) = error.problems
        cause = f"the recording {problem.at} {problem.cause}"
        fields.problems.append(msgspec.structs.replace(problem, at=key_at, cause=cause))
        return
    for number, raw in enumerate(text.split("\n"), 1):
        # Files that were concatenated may have a byte order mark on any line.
        at, raw = Position(str(path), number), raw.strip("\ufeff \t")
        if not raw or raw.startswith("#"):
            continue
        try:
            document = msgspec.json.decode(raw, type=dict)
            if isinstance(version := document.get("format"), int) and version > NEWEST_RECORDING_FORMAT:
                cause = f"recording format {version} is newer than {NEWEST_RECORDING_FORMAT}"
                fields.error("unsupported", at, cause, "upgrade build-farm", version=version)
                return
            yield msgspec.convert(document, Line), at
        except (msgspec.DecodeError, RecursionError) as error:
            conflict = raw.startswith(("<<<<<<<", "=======", ">>>>>>>"))
            remedy = "keep both sides of the merge, and delete its markers" if conflict else "delete the line"
            fields.error("syntax", at, f"invalid line in a recording: {error}", remedy)


def row_of(config: Config | None, at: Position) -> Row:
    return Row({name: Setting(value, at) for name, value in (config or {}).items()}, at)


def _entries(common: Common, target: Target, lines: list[tuple[Line, Position]]) -> Iterator[RecordedEntry]:
    configs: dict[tuple[str, bool, tuple[tuple[str, str], ...]], list[tuple[Row, str]]] = {}
    pins: dict[tuple[str, bool], list[Pin]] = {}
    failed = [(line, at) for line, at in lines if line.fails]
    for line, at in lines:
        if line.winner is None:
            key = line.kernel, line.direct, tuple(sorted(line.settings.items()))
            configs.setdefault(key, []).append((row_of((line.signature or {}) | (line.config or {}), at), line.tuning))
        elif line.target == target.name:  # What won on one GPU says nothing about another.
            pins.setdefault((line.kernel, line.direct), []).append(Pin(row_of(line.when, at), row_of(line.winner, at)))
    for (kernel, direct, knobs), pairs in configs.items():
        rows, tunings = zip(*pairs, strict=True)
        failing = [_rule(line, at) for line, at in failed if (line.kernel, line.settings) == (kernel, dict(knobs))]
        shared: Common = common | {"kernel": kernel, "kernel_at": rows[0].at, "targets": (target,)}
        shared["known_failures"] = (*common["known_failures"], *failing)
        if direct:  # Only the exact variant can serve such a call.
            shared |= {"generalize": False, "dynamic": ()}
        winners = tuple(pins.get((kernel, direct), ()))
        yield RecordedEntry(
            **shared,
            signatures=(Row({}, rows[0].at),),
            configs=rows,
            winners=winners,
            knobs=dict(knobs),
            tunings=tunings if any(tunings) else (),
            direct=direct,
        )


def _rule(line: Line, at: Position) -> Row:
    """The `known_failures` rule for a config that failed in the recorded run too."""
    plain = {name: value for name, value in (line.config or {}).items() if not isinstance(value, dict | list)}
    return Row({name: Setting([value], at) for name, value in plain.items()}, at)


KIND = Kind("recording", _KEYS, _read, needs_targets=False, generalizes=True)
