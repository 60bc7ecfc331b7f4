"""GitHub's Markdown. Users' text goes only into code, where markup, links and @mentions have no effect."""

import re
from collections.abc import Iterator, Sequence

from build_farm.report.text import as_text

_MAX_SPAN = 300
_MAX_BLOCK = 3_000


def code(text: str) -> str:
    text = _cut(as_text(text).replace("\n", " ").strip(), _MAX_SPAN)
    ticks, pad = _ticks(text, 1), " " if "`" in text else ""
    return f"{ticks}{pad}{text}{pad}{ticks}" if text else ""


def block(text: str) -> str:
    text = _cut(as_text(text), _MAX_BLOCK)
    return f"{_ticks(text, 3)}text\n{text}\n{_ticks(text, 3)}"


def table(title: str, heading: Sequence[str], rows: Sequence[Sequence[str]], room: int) -> Iterator[str]:
    """Render as many rows as fit in `room` characters. The cells are Markdown."""
    if rows:
        yield from ("", f"#### {title}", "") if title else ("",)
        yield from (_row(heading), _row(["---"] * len(heading)))
        yield from within(list(map(_row, rows)), room)


def within(parts: Sequence[str], room: int) -> Iterator[str]:
    for shown, part in enumerate(parts):
        room -= len(part) + 1
        if room < 0:
            yield from ("", f"… and {len(parts) - shown:,} more.")
            return
        yield part


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]} …"
