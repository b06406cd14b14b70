"""Numbers as they are written in different countries."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import quoted
from .options import DECIMAL_MARKS
from .table import Rows, Table, is_blank

TRUTHS = {"true": 1.0, "false": 0.0}
# What pandas, R, SQL and spreadsheets write where there is no value.
MISSING = re.compile(r"(?i:#?n/?a|<na>|-?nan|null|\\n|\?|-|#(?:value|ref|num|div/0|name|null)[!?])|None")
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


def is_missing(cell: object) -> bool:
    return is_blank(cell) or (isinstance(cell, str) and MISSING.fullmatch(cell.strip()) is not None)


def holds_words(cells: list[Any]) -> bool:
    """A few words among numbers are mistakes, and numbers with their units are no categories."""
    present = [cell for cell in cells if not is_missing(cell)]
    words = [cell for cell in present if isinstance(cell, str) and not is_number(cell)]
    are_amounts = len(set(words)) > len(words) / 2 and all(any(map(str.isdigit, word)) for word in words)
    return 2 * len(words) > len(present) and not are_amounts


def mark_shown_by(cells: Iterable[object]) -> str | None:
    """The decimal mark of the first cell that can be read in only one way."""
    for cell in cells:
        if isinstance(cell, str) and ("." in cell or "," in cell):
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
        if column not in self.marks and column is not None and (mark := mark_shown_by(self.table.start.raw(column))):
            self.marks[column] = mark
        if column not in self.marks:
            # One pass serves all columns.
            found: list[str | None] = [None] * len(self.table.names)
            for _, cells in self.table.read():
                found = [mark or mark_shown_by([cell]) for mark, cell in zip(found, cells, strict=True)]
            self.marks |= dict(zip(self.table.names, found, strict=True)) | {None: next(filter(None, found), None)}
            self.marks.setdefault(column, found[self.table.index(column)] if column is not None else None)
        return self.given_mark or self.marks[column]

    def column(self, rows: Rows, column: str, *, may_be_missing: bool = False) -> NDArray[np.float64]:
        """A row for each of those. It is wider than one if the cells are lists. What is missing is NaN."""
        cells = (
            [x.strip() if isinstance(x, str) else x for x in rows.raw(column)] if may_be_missing else rows.cells(column)
        )
        width = self.widths.setdefault(column, next((len(cell) for cell in cells if isinstance(cell, list)), 1))
        if width == 1 and (at_once := self.read_at_once(cells, column)) is not None:
            return at_once[:, None]
        numbers = np.empty((len(cells), width))
        for row, cell in enumerate(cells):
            items = cell if isinstance(cell, list) else [cell] * (width if is_missing(cell) else 1)
            if len(items) != width:
                raise rows.fault(row, column, f"it has {len(items)} numbers, but the first row has {width}")
            numbers[row] = [
                np.nan if may_be_missing and is_missing(item) else self.number(item, rows.places[row], column)
                for item in items
            ]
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
