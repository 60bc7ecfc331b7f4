"""Parses CSV text into cells under a header, and cells into values, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

from build_farm.manifest.fields import MAX_DIGITS, Fields, Scalar, check_limit, fatal
from build_farm.model.errors import Position
from build_farm.model.values import Value

_WORDS = {"true": True, "false": False, "null": None, "none": None}
# How spreadsheets keep a number from being reformatted.
_AS_TEXT = re.compile(r'^="(.*)"$|^\'(?=[-+]?\d)')
_NUMBER = re.compile(r"[-+]?(\d{1,18}([.,]\d*)?|[.,]\d+)(e[-+]?\d{1,2})?", re.IGNORECASE)
_SPACED = re.compile(r"[-+]?\d{1,3}([\s'\u2019]\d{3})+([.,]\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*([.,]\d+)?")
_PADDING = " \t\n\xa0\u200b\u202f\ufeff"
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 50
MAX_LINES, MAX_COLUMNS, MAX_CELLS = 250_000, 1_000, 2_000_000


class Line(NamedTuple):
    at: Position
    cells: list[str]


class Sheet(NamedTuple):
    header: Line
    # Each as wide as the header.
    rows: list[Line]
    delimiter: str


def read_sheet(text: str, path: str, fields: Fields) -> Sheet:
    """Find the delimiter and the header, and split the rows. Raises ManifestError."""
    # A spreadsheet may save a million empty rows below the table.
    text, delimiters = text.rstrip(_DELIMITERS + " \n") + "\n", _DELIMITERS
    if declared := re.match(r'"?sep=(.)"?[,;\t ]*(?=\n)', text, re.IGNORECASE):
        text, delimiters = text[declared.end() :], declared[1]
    whole = Position(path, 0)
    check_limit(text.count("\n"), MAX_LINES, "lines", whole)
    check_limit(max(map(text.count, delimiters)), MAX_CELLS, "cells", whole)
    start = "\n".join(text.lstrip().split("\n", _MAX_TITLE_ROWS)[:_MAX_TITLE_ROWS])
    widths = (line.rstrip(_DELIMITERS + " ").count(one) + 1 for line in start.split("\n") for one in delimiters)
    check_limit(max(widths), MAX_COLUMNS, "columns", whole)
    delimiter = max(
        delimiters, key=lambda one: max(map(_header_score, _lines(start, path, one, strict=False)), default=0)
    )
    lines = _lines(text, path, delimiter, strict=True)
    header = max(lines[:_MAX_TITLE_ROWS], key=_header_score, default=None)
    if header is None or not _header_score(header):
        cause = "has no header row" if lines else "is empty"
        raise fatal("syntax", Position(path, 1), cause, "start with a row that names the columns")
    for line in lines[: lines.index(header)]:
        if len(line.cells) >= len(header.cells) and any(map(_NUMBER.fullmatch, line.cells[1:] or line.cells)):
            cause = f"this looks like a row, but the header seems to be on line {header.at.line}"
            raise fatal("ambiguous", line.at, cause, "put the header above every row", header=header.at)

    names, rows = header.cells, []
    check_limit(len(names), MAX_COLUMNS, "columns", whole)
    check_limit(len(names) * len(lines), MAX_CELLS, "cells", whole)
    for name in {name for name in names if name and names.count(name) > 1}:
        fields.error("duplicate", header.at, f"two columns are named `{name}`", "keep one of the two", name=name)
    for at, cells in lines[lines.index(header) + 1 :]:
        # A first column with no name is a data frame's index.
        if len(cells) > len(names) or any(cell and not name for name, cell in zip(names[1:], cells[1:], strict=False)):
            remedy = f"name the column, or quote the cell that holds a {delimiter!r}"
            fields.error("syntax", at, f"this row has a cell with no column name on line {header.at.line}", remedy)
        elif cells != names:  # Tables that were joined repeat their header.
            rows.append(Line(at, cells + [""] * (len(names) - len(cells))))
    if not rows:
        fields.error("empty", header.at, "has a header but no rows", "add rows, or leave the file out of `tables`")
    return Sheet(header, rows, delimiter)


def _lines(text: str, path: str, delimiter: str, *, strict: bool) -> list[Line]:
    """The lines that are not blank or comments, without trailing empty cells."""
    reader, lines, number = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), [], 1
    try:
        for raw in reader:
            cells = [cell if cell.isdigit() else _AS_TEXT.sub(r"\1", cell.strip(_PADDING)) for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if strict and any(cell.count(delimiter) >= max(len(raw) - 1, 1) and "\n" in cell for cell in raw):
                raise csv.Error("a quote is not closed")
            if cells and not re.match(r"#(?![A-Z/]+[!?0]*$)", cells[0]):  # A comment, but not #REF! or #N/A.
                lines.append(Line(Position(path, number), cells))
            number = reader.line_num + 1
    except csv.Error as error:
        if strict:
            at = Position(path, number)
            raise fatal("syntax", at, f"is not valid CSV: {error}", "check the quotes in this row") from None
    return lines


def _header_score(line: Line) -> int:
    """How much the line looks like a header."""
    if any(map(_NUMBER.fullmatch, line.cells)):
        return 0
    return sum(cell.isidentifier() and cell.lower() not in _WORDS for cell in line.cells)


def read_column(name: str, cells: Sequence[Scalar], delimiter: str, fields: Fields) -> dict[int, Value]:
    """The value on each line. Spreadsheets add and drop `.0` at will, so the whole column decides int or float."""
    values: dict[int, Value] = {}
    for cell in cells:
        try:
            values[cell.at.line] = fields.value(Scalar(cell.text, _value(cell.text, delimiter), cell.at))
        except ValueError as error:
            fields.invalid(
                cell.at, f"`{name}` is `{cell.text[:MAX_DIGITS]}`, {error.args[0]}", error.args[1], name=name
            )
    numbers = {line: value for line, value in values.items() if type(value) in (int, float)}
    for cell in cells if numbers else ():
        if isinstance(values.get(cell.at.line), str):
            cause = f"`{name}` is `{cell.text}`, where other rows have numbers"
            fields.invalid(cell.at, cause, "write a plain number, leave the cell empty, or delete the row", name=name)
    kind = int if all(value == int(value) for value in numbers.values()) else float
    return values | {line: kind(value) for line, value in numbers.items()}


def _value(text: str, delimiter: str) -> Value:
    if len(text) > MAX_DIGITS and text.lstrip("+-").isdigit():
        raise ValueError(f"which has more than the limit of {MAX_DIGITS} digits", "check the value")
    if text.isascii() and text.isdigit():  # The common case.
        return int(text)
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    text = re.sub(r"^\u2212(?=\d)", "-", text)
    if _SPACED.fullmatch(text):
        text = re.sub(r"[\s'\u2019]", "", text)
    if re.fullmatch(r"#[A-Z/0]+[!?]?|=.+", text):
        raise ValueError("a spreadsheet's formula or error", "write the value")
    if _GROUPED.fullmatch(text) and (delimiter == ";" or not re.fullmatch(r"[-+]?\d+\.\d+", text)):
        raise ValueError("where a separator may mark thousands or decimals", "save numbers with no thousands separator")
    if (short := re.fullmatch(r"\d[.,](\d+)E\+(\d{1,3})", text)) and int(short[2]) > len(short[1]):
        raise ValueError("which a spreadsheet may have rounded", "format the column as whole numbers, and save again")
    if not _NUMBER.fullmatch(text):
        if re.fullmatch(r"[-+($\u20ac\xa3]?\s?\d[\d.,/:\s-]*[%)$\u20ac\xa3]?", text):
            raise ValueError("which is formatted as a date, an amount or a percentage", "save it as a plain number")
        if re.fullmatch(r"[-+]?\d[\d.,]*\s+\S+", text):
            raise ValueError("a number with a unit", "write the number alone")
        return text
    return int(text) if text.lstrip("+-").isdigit() else float(text.replace(",", "."))
