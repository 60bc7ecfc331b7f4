"""Writes reports and exported code objects to files."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from build_farm._atomic import write_atomically
from build_farm.model.encoding import hex_of
from build_farm.model.errors import BuildFarmError, UsageError
from build_farm.model.release import Contents
from build_farm.model.results import BuildResult, Plan
from build_farm.model.targets import backend_of
from build_farm.report.github import summary_lines
from build_farm.report.json_output import contents_document

File = str | os.PathLike[str] | None

# A long log keeps its start, which describes the failure, and its end, which has the compiler's last output.
_LOG_START, _LOG_END = 4_000, 12_000
_ALL_LOGS = 4_000_000


def report(
    outcome: BuildResult | Contents | Plan | BuildFarmError,
    *,
    html: File = None,
    junit: File = None,
    summary: File = None,
) -> None:
    """Write reports of what `build` returned or raised. `html` also accepts a release from `show`, `summary` a plan.

    The summary is Markdown, and is appended to its file.
    """
    from build_farm.report.html import page_html  # Imported on use: these two are slow to load.
    from build_farm.report.junit import junit_xml

    logs = _logs(outcome) if isinstance(outcome, BuildResult) and (html or junit) else {}
    if html and not isinstance(outcome, Plan):
        _write(html, "w", page_html(outcome, logs))
    if junit and isinstance(outcome, BuildResult | BuildFarmError):
        _write(junit, "w", junit_xml(outcome, logs))
    if summary and not isinstance(outcome, Contents):
        _write(summary, "a", "".join(f"{line}\n" for line in summary_lines(outcome)))


def export_objects(contents: Contents, read: Callable[[str, str], bytes], folder: Path) -> None:
    """Write each code object, which `read` returns for a digest and a target, and then `launch.json`."""
    document = contents_document(contents)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for variant in document["variants"]:
            digest, target = variant["digest"], variant["target"]
            suffix = "json" if "files" in variant else "hsaco" if backend_of(target) == "hip" else "cubin"
            variant["file"] = f"{hex_of(digest)}.{suffix}"
            for file in variant.get("files", ()):
                data = read(file["digest"], target)
                file["file"] = f"{hex_of(file['digest'])}.host"
                write_atomically(folder / file["file"], data)
            write_atomically(folder / variant["file"], read(digest, target))
        write_atomically(folder / "launch.json", msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    except OSError as error:
        raise UsageError(f"cannot export to {folder}: {error.strerror}. Choose a writable folder.") from None


def _logs(result: BuildResult) -> dict[str, str]:
    logs, room = {}, _ALL_LOGS
    for item in sorted(result.variants, key=lambda item: item.status != "failed"):
        if item.failure and item.failure.log and room > 0:
            try:
                text = Path(item.failure.log).read_text(errors="replace")
            except OSError:
                continue
            if (cut := len(text) - _LOG_START - _LOG_END) > 0:
                text = f"{text[:_LOG_START]}\n[{cut:,} characters left out]\n{text[-_LOG_END:]}"
            logs[item.variant.id] = text
            room -= len(text)
    return logs


def _write(file: str | os.PathLike[str], mode: str, text: str) -> None:
    try:
        with suppress(FileExistsError):  # If it is not a folder, `open` says so.
            Path(file).parent.mkdir(parents=True)
        with open(file, mode, encoding="utf-8", errors="backslashreplace") as opened:
            opened.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}. Choose a writable file.") from None
