"""Rows with named columns, whichever format they came from."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .errors import UserError, quoted


def plain(name: str) -> str:
    """A column's name without what people vary: letter case, spaces, hyphens and underscores."""
    return "".join(name.casefold().replace("_", " ").replace("-", " ").split())


def is_blank(cell: object) -> bool:
    return cell is None or cell == "" or (isinstance(cell, float) and math.isnan(cell))


@dataclass(frozen=True)
class Table:
    path: Path
    names: list[str]
    rows: list[Sequence[Any]]  # Strings, or whatever JSON and Parquet have. Each is as long as `names`.
    places: list[int]  # Where each row is in the file.
    unit: str = "line"
    delimiter: str = ""

    def find(self, name: str) -> int | None:
        found = [i for i, other in enumerate(self.names) if other == name]
        found = found or [i for i, other in enumerate(self.names) if plain(other) == plain(name)]
        if len(found) > 1:
            raise UserError(f'{self.path}: {len(found)} columns are called "{name}". Rename all but one.')
        return found[0] if found else None

    def index(self, name: str, flag: str) -> int:
        index = self.find(name)
        if index is None:
            raise UserError(
                f'{self.path}: there is no column "{name}". The columns are {quoted(self.names)}. Name one with {flag}.'
            )
        return index

    def among(self, names: Iterable[str]) -> list[str]:
        """The columns that have one of these names."""
        wanted = {plain(name) for name in names}
        return [name for name in self.names if plain(name) in wanted]

    def cells(self, column: int) -> list[Any]:
        """A column that has a value in every row."""
        cells = [row[column] for row in self.rows]
        blanks = [row for row, cell in enumerate(cells) if is_blank(cell)]
        if blanks:
            others = f", as in {len(blanks) - 1} more rows" if len(blanks) > 1 else ""
            raise self.fault(blanks[0], column, f"it is empty{others}. Fill it in, or remove the row.")
        return cells

    def strings(self, column: int) -> list[str]:
        cells = self.cells(column)
        for row, cell in enumerate(cells):
            if isinstance(cell, list | dict | bytes):
                raise self.fault(row, column, f"{quoted([cell])} is not a single value. Choose another column.")
        return [str(cell) for cell in cells]

    def fault(self, row: int, column: int, complaint: str) -> UserError:
        return UserError(f'{self.path}, {self.unit} {self.places[row]}, column "{self.names[column]}": {complaint}')

    def take(self, rows: Sequence[int]) -> Table:
        return replace(self, rows=[self.rows[row] for row in rows], places=[self.places[row] for row in rows])
