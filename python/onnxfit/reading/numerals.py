"""Numbers as they are written in different countries."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import quoted
from .options import DECIMAL_MARKS
from .table import Rows, Table

TRUTHS = {"true": 1.0, "false": 0.0}
LARGEST = float(np.finfo(np.float32).max)
MARK_NAMES = {mark: name for name, mark in DECIMAL_MARKS.items()}


def numeral(mark: str, separator: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{separator} '\u2019\u00a0\u202f]\d{{3}})+"
    return re.compile(rf"[-+\u2212]?(?:(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?", re.ASCII)


NUMERALS = {".": numeral(".", ","), ",": numeral(",", ".")}


def parse(text: str, mark: str) -> float | None:
    """The number that this is if `mark` is the decimal mark."""
    if not NUMERALS[mark].fullmatch(text):
        return TRUTHS.get(text.casefold())
    return float(re.sub(rf"[^-+\deE{mark}]", "", text.replace("\u2212", "-")).replace(",", "."))


def is_number(cell: object) -> bool:
    if isinstance(cell, str):
        return any(parse(cell.strip(), mark) is not None for mark in NUMERALS)
    return hasattr(cell, "__float__") or (isinstance(cell, list) and all(map(is_number, cell)))


def mark_shown_by(cells: Iterable[object]) -> str | None:
    """The decimal mark of the first cell that can be read in only one way."""
    for cell in cells:
        if isinstance(cell, str):
            marks = [mark for mark, pattern in NUMERALS.items() if pattern.fullmatch(cell.strip())]
            if len(marks) == 1:
                return marks[0]
    return None


class NumberReader:
    """1,234 is read as the rest of its column shows, or else the rest of the table."""

    def __init__(self, table: Table, decimal: str | None) -> None:
        self.table = table.whole or table
        self.given_mark = DECIMAL_MARKS[decimal] if decimal else None
        self.marks: dict[str | None, str | None] = {}
        self.widths: dict[str, int] = {}

    def mark_of(self, column: str | None) -> str | None:
        """That of the whole table, for None. It is only looked for once a number has a point or a comma."""
        if column not in self.marks:
            some = slice(None) if column is None else slice(index := self.table.index(column), index + 1)
            self.marks[column] = mark_shown_by(cell for _, cells in self.table.read() for cell in cells[some])
        return self.given_mark or self.marks[column]

    def column(self, rows: Rows, column: str) -> NDArray[np.float64]:
        """A row for each of those. It is wider than one if the cells are lists."""
        cells = rows.cells(column)
        width = self.widths.setdefault(column, len(cells[0]) if isinstance(cells[0], list) else 1)
        if width == 1 and (at_once := self.read_at_once(cells, column)) is not None:
            return at_once[:, None]
        numbers = np.empty((len(cells), width))
        for row, cell in enumerate(cells):
            items = cell if isinstance(cell, list) else [cell]
            if len(items) != width:
                raise rows.fault(row, column, f"it has {len(items)} numbers, but the first row has {width}")
            numbers[row] = [self.number(item, rows.places[row], column) for item in items]
        return numbers

    def read_at_once(self, cells: list[Any], column: str) -> NDArray[np.float64] | None:
        """The usual column, of nothing but plain numbers, is read many times faster than cell by cell."""
        try:
            text = " ".join(cells)
            if re.search(r"[^-+0-9.eE ]", text) or ("." in text and self.mark_of(column) != "."):
                return None
            numbers = np.array(cells, np.float64)
        except (TypeError, ValueError):
            return None
        return numbers if np.all(np.abs(numbers) <= LARGEST) else None

    def number(self, cell: Any, place: int, column: str) -> float:  # noqa: ANN401
        mark = None
        if not isinstance(cell, str):
            value = float(cell) if hasattr(cell, "__float__") else None
        elif not ("." in cell or "," in cell) or not is_number(cell):
            value = parse(cell, ".")
        else:
            mark = self.mark_of(column)
            value = parse(cell, mark or self.mark_of(None) or self.assume_mark(cell, place, column))
        if value is not None and abs(value) <= LARGEST:
            return value
        if value is None and mark:
            complaint = f"does not have the decimal {MARK_NAMES[mark]} of the others. Write all numbers alike."
        else:
            complaint = "is not a plain, finite number. Correct it, or leave the column out with --ignore."
        raise self.table.fault(place, column, f"{quoted([cell])} {complaint}")

    def assume_mark(self, cell: str, place: int, column: str) -> str:
        # Semicolons are what spreadsheets write where the comma is the decimal mark.
        if "," not in cell and self.table.delimiter != ";":
            return "."
        complaint = f'"{cell}" may be {parse(cell, "."):g} or {parse(cell, ","):g}.'
        raise self.table.fault(place, column, f"{complaint} Say which with --decimal point or --decimal comma.")
