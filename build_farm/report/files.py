"""Writing a build's outcome to files, for CI and for people."""

import os
from pathlib import Path

from build_farm.model.errors import BuildFarmError, UsageError
from build_farm.model.results import BuildResult, Contents, Plan
from build_farm.report.github import summary_lines
from build_farm.report.html import page_html
from build_farm.report.junit import junit_xml

File = str | os.PathLike[str] | None

# A log's start has our account of the failure, and its end the compiler's last words.
_LOG_START, _LOG_END = 4_000, 12_000
_ALL_LOGS = 4_000_000


def report(
    outcome: BuildResult | Contents | Plan | BuildFarmError,
    *,
    html: File = None,
    junit: File = None,
    summary: File = None,
) -> None:
    """Write what `build` returned or raised. `html` also takes what `show` returns, and `summary` a plan.

    The summary is Markdown, and is added to the end of its file.
    """
    logs = _logs(outcome) if isinstance(outcome, BuildResult) and (html or junit) else {}
    if html and not isinstance(outcome, Plan):
        _write(html, "w", page_html(outcome, logs))
    if junit and isinstance(outcome, BuildResult | BuildFarmError):
        _write(junit, "w", junit_xml(outcome, logs))
    if summary and not isinstance(outcome, Contents):
        _write(summary, "a", "".join(f"{line}\n" for line in summary_lines(outcome)))


def _logs(result: BuildResult) -> dict[str, str]:
    logs, room = {}, _ALL_LOGS
    for own in sorted(result.variants, key=lambda own: own.status != "failed"):
        if own.failure and own.failure.log and room > 0:
            try:
                text = Path(own.failure.log).read_text(errors="replace")
            except OSError:
                continue
            if (cut := len(text) - _LOG_START - _LOG_END) > 0:
                text = f"{text[:_LOG_START]}\n[{cut:,} characters left out]\n{text[-_LOG_END:]}"
            logs[own.variant.id] = text
            room -= len(text)
    return logs


def _write(file: str | os.PathLike[str], mode: str, text: str) -> None:
    try:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        with open(file, mode, encoding="utf-8", errors="backslashreplace") as opened:
            opened.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}. Name a file that can be written.") from None
