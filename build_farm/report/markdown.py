"""GitHub's Markdown. Users' words go only into code, where no markup, link or @mention comes alive."""

import re
from collections.abc import Iterator, Sequence

from build_farm.report.text import as_text

_LONGEST_SPAN = 300
_LONGEST_BLOCK = 3_000


def code(text: str) -> str:
    text = _cut(as_text(text).replace("\n", " ").strip(), _LONGEST_SPAN)
    ticks, pad = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{pad}{text}{pad}{ticks}" if text else ""


def block(text: str) -> str:
    text = _cut(as_text(text), _LONGEST_BLOCK)
    return f"{_ticks(text, 3)}text\n{text}\n{_ticks(text, 3)}"


def table(title: str, heading: Sequence[str], rows: Sequence[Sequence[str]], room: int) -> Iterator[str]:
    """As many rows as fit in `room` characters. Cells are Markdown."""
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
