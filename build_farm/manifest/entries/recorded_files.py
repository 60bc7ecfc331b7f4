"""The host code that a recording names, as entries."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from build_farm.manifest import lookups
from build_farm.manifest.entries.common import Common
from build_farm.manifest.fields import Fields
from build_farm.manifest.target_keys import find_target
from build_farm.model.errors import Position
from build_farm.model.manifest import FilesEntry
from build_farm.model.recording import HOST_FOLDER, Line

_CONTENT = re.compile(rf"{HOST_FOLDER}/[0-9a-f]{{64}}")


def host_entries(
    common: Common, folder: Path, lines: list[tuple[Line, Position]], fields: Fields
) -> Iterator[FilesEntry]:
    """Yield the host code of each toolchain and target. It is never used for another target."""
    groups: dict[tuple[str, str], list[tuple[Line, Position]]] = {}
    for line, at in lines:
        groups.setdefault((line.kernel, line.target), []).append((line, at))
    for (toolchain, name), group in groups.items():
        listed = common["targets"] or [find_target(fields, name, group[0][1])]
        target = next((item for item in listed if item and item.name == name), None)
        if target and all(_is_intact(folder, line, at, fields) for line, at in group):
            files = {line.host_file: str((folder / line.content).absolute()) for line, _ in group}
            settings = sorted({pair for line, _ in group for pair in line.settings.items()})
            requires = {key: ", ".join(value for other, value in settings if other == key) for key, _ in settings}
            shared: Common = common | {"kernel": toolchain, "kernel_at": group[0][1], "targets": (target,)}
            shared |= {"generalize": False, "dynamic": (), "setup": ()}
            yield FilesEntry(**shared, folder=toolchain, requires=requires, files=files)


def _is_intact(folder: Path, line: Line, at: Position, fields: Fields) -> bool:
    remedy = f"restore {HOST_FOLDER}/ byte for byte, or record again; `host_code: false` builds without it"
    parts, path = line.host_file.split("/"), folder / line.content
    if {"", ".", ".."} & set(parts) or "\0" in line.host_file or not _CONTENT.fullmatch(line.content):
        fields.error("syntax", at, "invalid line in a recording: it names a file outside its folder", "delete the line")
        return False
    try:
        with lookups.open_file(path) as file:
            if hashlib.file_digest(file, "sha256").hexdigest() == path.name:
                return True
        cause = f"{path} has changed since it was recorded"
    except OSError as error:
        cause = f"cannot read {path}: {error.strerror}"
    fields.error("unreadable", at, cause, remedy, file=path)
    return False
