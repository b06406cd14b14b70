"""Rows with named columns, whichever format they came from. They are read a part at a time, as often as needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import UserError, quoted

Row = tuple[int, Sequence[Any]]  # Where it is in the file, and its cells: strings, or whatever JSON and Parquet have.


def plain(name: str) -> str:
    """A column's name without what people vary: letter case, spaces, hyphens and underscores."""
    return "".join(name.casefold().replace("_", " ").replace("-", " ").split())


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


@dataclass(frozen=True)
class Table:
    path: Path
    names: list[str]
    read: Callable[[], Iterable[Row]]  # Each row is as long as `names`.
    unit: str = "line"
    delimiter: str = ""
    part_size: int = 1024
    whole: Table | None = None  # If this is some of its rows.
    findings: dict[object, Any] = field(default_factory=dict, compare=False)  # Of passes that need not be made again.

    def parts(self) -> Iterator[Rows]:
        rows = iter(self.read())
        while part := list(islice(rows, self.part_size)):
            yield Rows(self, [place for place, _ in part], [cells for _, cells in part])

    @cached_property
    def start(self) -> Rows:
        """The first rows, by which the columns are recognised."""
        return next(self.parts(), Rows(self, [], []))

    @cached_property
    def samples(self) -> list[list[Any]]:
        """For each column, the filled cells of the first part that has any."""
        samples: list[list[Any]] = [[] for _ in self.names]
        for rows in chain([self.start], islice(self.parts(), 1, None)):
            samples = [
                found or [row[i] for row in rows.rows if not is_blank(row[i])] for i, found in enumerate(samples)
            ]
            if all(samples):
                break
        return samples

    def sample(self, column: str) -> list[Any]:
        return self.samples[self.index(column)]

    @cached_property
    def size(self) -> int:
        return sum(1 for _ in self.read())

    def where(self, kept: NDArray[np.bool_]) -> Table:
        return replace(self, read=lambda: compress(self.read(), kept), whole=self.whole or self)

    def thinned_to(self, most: int) -> Table:
        """Rows at even distances."""
        return self.where(np.arange(self.size) % -(-self.size // most) == 0)

    @cached_property
    def places_of_names(self) -> dict[tuple[str, bool], list[int]]:
        """By each name, and whether that is its plain form."""
        places: dict[tuple[str, bool], list[int]] = {}
        for place, name in enumerate(self.names):
            for key in ((name, False), (plain(name), True)):
                places.setdefault(key, []).append(place)
        return places

    def find(self, name: str) -> int | None:
        found = self.places_of_names.get((name, False)) or self.places_of_names.get((plain(name), True), [])
        if len(found) > 1:
            raise UserError(f'{self.path}: {len(found)} columns are called "{name}". Rename all but one.')
        return found[0] if found else None

    def index(self, name: str, flag: str = "--text or --labels") -> int:
        index = self.find(name)
        if index is None:
            raise UserError(
                f'{self.path}: there is no column "{name}". The columns are {quoted(self.names)}. Name one with {flag}.'
            )
        return index

    def has(self, *names: str) -> bool:
        return all((plain(name), True) in self.places_of_names for name in names)

    def fault(self, place: int, column: str, complaint: str) -> UserError:
        return UserError(f'{self.path}, {self.unit} {place}, column "{self.names[self.index(column)]}": {complaint}')


@dataclass(frozen=True)
class Rows:
    """A part of a table."""

    table: Table
    places: list[int]
    rows: list[Sequence[Any]]

    def __len__(self) -> int:
        return len(self.rows)

    def one(self, row: int) -> Rows:
        return Rows(self.table, [self.places[row]], [self.rows[row]])

    def raw(self, column: str) -> list[Any]:
        index = self.table.index(column)
        return [row[index] for row in self.rows]

    def cells(self, column: str, *, strip: bool = True) -> list[Any]:
        """A column that has a value in every row."""
        cells = self.raw(column)
        for row, cell in enumerate(cells):
            if is_blank(cell):
                raise self.fault(row, column, "it is empty. Fill it in, or remove the row.")
        return [cell.strip() if isinstance(cell, str) else cell for cell in cells] if strip else cells

    def strings(self, column: str, *, strip: bool = True) -> list[str]:
        cells = self.cells(column, strip=strip)
        for row, cell in enumerate(cells):
            if isinstance(cell, list | dict | bytes):
                raise self.fault(row, column, f"{quoted([cell])} is not a single value. Choose another column.")
        return [as_text(cell) for cell in cells]

    def fault(self, row: int, column: str, complaint: str) -> UserError:
        return self.table.fault(self.places[row], column, complaint)


def as_text(cell: object) -> str:
    # JSON can hold half of a surrogate pair, which is not text to a tokenizer.
    text = str(cell)
    return text if text.isascii() else text.encode(errors="replace").decode()
