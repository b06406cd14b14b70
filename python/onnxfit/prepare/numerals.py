"""Numbers as they are written in different countries."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import quoted
from .options import DECIMAL_MARKS
from .table import Table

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
        return any(parse(cell, mark) is not None for mark in NUMERALS)
    return hasattr(cell, "__float__") or (isinstance(cell, list) and all(map(is_number, cell)))


def mark_shown_by(cells: Iterable[object]) -> str | None:
    """The decimal mark of the first cell that can be read in only one way."""
    for cell in cells:
        if isinstance(cell, str):
            marks = [mark for mark, pattern in NUMERALS.items() if pattern.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
    return None


class NumberReader:
    """1,234 is read as the rest of its column shows, or else the rest of the table."""

    def __init__(self, table: Table, decimal: str | None) -> None:
        self.table = table
        self.given_mark = DECIMAL_MARKS[decimal] if decimal else None

    @cached_property
    def mark_of_table(self) -> str | None:
        return mark_shown_by(cell for row in self.table.rows for cell in row)

    def column(self, column: int) -> NDArray[np.float64]:
        """A row for each of the table's. It is wider than one if the cells are lists."""
        cells = self.table.cells(column)
        if (at_once := self.read_at_once(cells)) is not None:
            return at_once[:, None]
        mark = self.given_mark or mark_shown_by(cells)
        width = len(cells[0]) if isinstance(cells[0], list) else 1
        numbers = np.empty((len(cells), width))
        for row, cell in enumerate(cells):
            items = cell if isinstance(cell, list) else [cell]
            if len(items) != width:
                raise self.table.fault(row, column, f"it has {len(items)} numbers, but the first row has {width}")
            numbers[row] = [self.number(item, mark, row, column) for item in items]
        return numbers

    def read_at_once(self, cells: list[Any]) -> NDArray[np.float64] | None:
        """The usual column, of nothing but plain numbers, is read many times faster than cell by cell."""
        try:
            text = " ".join(cells)
            if re.search(r"[^-+0-9.eE ]", text) or ("." in text and (self.given_mark or mark_shown_by(cells)) != "."):
                return None
            numbers = np.array(cells, np.float64)
        except (TypeError, ValueError):
            return None
        return numbers if np.all(np.abs(numbers) <= LARGEST) else None

    def number(self, cell: Any, mark: str | None, row: int, column: int) -> float:  # noqa: ANN401
        if not isinstance(cell, str):
            value = float(cell) if hasattr(cell, "__float__") else None
        elif mark or not ("." in cell or "," in cell) or not is_number(cell):
            value = parse(cell, mark or ".")
        else:
            value = parse(cell, self.mark_of_table or self.assume_mark(cell, row, column))
        if value is not None and abs(value) <= LARGEST:
            return value
        if value is None and isinstance(cell, str) and mark and is_number(cell):
            complaint = f"does not have the decimal {MARK_NAMES[mark]} of the others. Write all numbers alike."
        else:
            complaint = "is not a plain, finite number. Correct it, or leave the column out with --ignore."
        raise self.table.fault(row, column, f"{quoted([cell])} {complaint}")

    def assume_mark(self, cell: str, row: int, column: int) -> str:
        # Semicolons are what spreadsheets write where the comma is the decimal mark.
        if "," not in cell and self.table.delimiter != ";":
            return "."
        complaint = f'"{cell}" may be {parse(cell, "."):g} or {parse(cell, ","):g}.'
        raise self.table.fault(row, column, f"{complaint} Say which with --decimal point or --decimal comma.")
