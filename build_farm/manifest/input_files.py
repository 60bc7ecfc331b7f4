"""Finds the files that a manifest names, and reads manifests, tables and recordings as text."""

import codecs
import glob
import io
import os
import re
from pathlib import Path

from build_farm.manifest import lookups
from build_farm.manifest.fields import Fields, fatal
from build_farm.model.errors import Position, did_you_mean

# The characters that YAML forbids.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")


def read_text(path: Path, limit: int) -> str:
    """Read UTF-8, or UTF-16 that starts with a byte order mark. Line ends become `\\n`. Raises ManifestError."""
    at = Position(str(path), 0)
    try:
        with lookups.open_file(path) as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise fatal("unreadable", at, f"cannot be read: {error.strerror}", "check the path", path=path) from None
    if len(data) > limit:
        raise fatal("over-limit", at, f"is larger than the limit of {limit:,} bytes", "split it", limit=limit)
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = io.StringIO(data.decode(encoding), newline=None).read()
    except UnicodeDecodeError as error:
        at = Position(str(path), error.object.count(b"\n", 0, error.start) + 1)
        raise fatal("unreadable", at, "is not UTF-8 text", "save the file as UTF-8", path=path) from None
    if control := _CONTROL.search(text):
        at = Position(str(path), text.count("\n", 0, control.start()) + 1)
        cause = f"has the control character {control[0]!r}"
        raise fatal("unreadable", at, cause, "remove it, and save the file as UTF-8", path=path)
    return text


def find_files(pattern: str, at: Position, suffixes: tuple[str, ...], fields: Fields, *, descend: bool) -> list[str]:
    """The files that a path, folder or glob names. `descend` also searches the folders that a glob matches."""
    folder = fields.folder
    # Each `**` multiplies the search, and each part deepens its recursion.
    for count, limit, unit in ((pattern.count("/"), 100, "folders"), (pattern.count("**"), 4, "`**`")):
        if not fields.is_within(count, limit, "this path", unit, at):
            return []
    if lookups.is_file(folder / pattern):
        return [pattern]
    is_folder = lookups.is_folder(folder / pattern)
    globs = [glob.escape(pattern) if is_folder else pattern]
    if is_folder or descend:
        globs.append(os.path.join(globs[0], "**", "*"))
    matches = (name for one in globs for name in lookups.matches(one, folder))
    names = [name for name in matches if name.lower().endswith(suffixes) and lookups.is_file(folder / name)]
    if not names:
        nearby = set(glob.glob(os.path.join(glob.escape(os.path.dirname(pattern)), "*"), root_dir=folder))
        remedy = did_you_mean(pattern, nearby - {pattern}, "give a file, a folder or a glob, relative to the manifest")
        cause = f"`{pattern}` matches no {', '.join(suffixes[:-1])} or {suffixes[-1]} file"
        fields.error("not-found", at, cause, remedy, path=pattern)
    return names


def portable_path(name: str, folder: Path) -> str:
    """Spell a path as a release does. An absolute one outside the manifest's folder stays."""
    path, home = Path(os.path.normpath(name)), os.path.abspath(folder)
    return (path.relative_to(home) if path.is_relative_to(home) else path).as_posix()
