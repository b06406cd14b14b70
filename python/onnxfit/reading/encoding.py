"""Chooses the nodes that turn a table's own values into a model's inputs. docs/tables.md describes their JSON."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import UserError, quoted
from .model import Model, Port
from .numerals import NumberReader, holds_words, is_missing
from .table import Rows, Table, as_text

VERSION = 1
MOST_CATEGORIES = 1000
# The numbers that so many categories take: one each; one for a pair; none for the first; or one in all.
FORMS: tuple[Callable[[int], int], ...] = (lambda n: n, lambda n: n - (n == 2), lambda n: max(n - 1, 1), lambda n: 1)

Json = dict[str, Any]


@dataclass
class Column:
    """What the rows show of one."""

    name: str
    counts: Counter[str] | None  # Of its categories, if it has words.
    missing: int = 0
    first_missing: int = 0
    # The number of values, and their sums and those of their squares, around a first value that saves their digits.
    origin: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))
    sums: NDArray[np.float64] = field(default_factory=lambda: np.zeros((3, 1)))

    @property
    def categories(self) -> list[str]:
        return sorted(self.counts or ())

    def moments(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The mean and the deviation of its numbers, or of its categories' places."""
        if self.counts is not None:
            places, weights = np.arange(len(self.counts))[:, None], [self.counts[name] for name in self.categories]
            mean = np.average(places, 0, weights)
            variance = np.average((places - mean) ** 2, 0, weights)
        else:
            shift, squares = self.sums[1:] / np.maximum(self.sums[0], 1)
            mean, variance = self.origin + shift, squares - shift**2
        return mean, np.sqrt(np.where(variance > 0, variance, 1))


def refuse_remarks(rows: Rows) -> None:
    """A line such as "Total" under a table would otherwise be an example whose values are all missing."""
    for row, cells in enumerate(rows.rows if len(rows.table.names) > 2 else ()):
        if all(cell == "" for cell in islice(cells, 1, None)):
            raise rows.fault(
                row, rows.table.names[1], "the row has nothing but its first cell. Fill it in, or remove it."
            )


def study(table: Table, names: list[str], reader: NumberReader) -> list[Column]:
    """Means come from the table's own rows. Categories and missing values are looked for in all of its file's."""
    whole = table.whole or table
    columns = [Column(name, Counter() if holds_words(whole.sample(name)) else None) for name in names]
    for rows in whole.parts():
        refuse_remarks(rows)
        for column in columns:
            if column.counts is None:
                gaps = np.flatnonzero(np.isnan(reader.column(rows, column.name, may_be_missing=True)).any(1)).tolist()
            else:
                cells = rows.raw(column.name)
                gaps = [row for row, cell in enumerate(cells) if is_missing(cell)]
                column.counts.update(as_text(cell).strip() for cell in cells if not is_missing(cell))
                if len(column.counts) > MOST_CATEGORIES:
                    complaint = f"it has over {MOST_CATEGORIES} different words. Leave it out with --ignore."
                    raise rows.fault(0, column.name, complaint)
            column.first_missing = column.first_missing or (rows.places[gaps[0]] if gaps else 0)
            column.missing += len(gaps)
    return columns


def add_moments(table: Table, columns: list[Column], reader: NumberReader) -> None:
    for rows in table.parts():
        for column in (each for each in columns if each.counts is None):
            numbers = reader.column(rows, column.name, may_be_missing=True)
            if not len(column.origin):
                column.origin = np.nan_to_num(np.fmax.reduce(numbers))
            offsets = np.nan_to_num(numbers - column.origin)
            column.sums = column.sums + np.stack([(~np.isnan(numbers)).sum(0), offsets.sum(0), (offsets**2).sum(0)])


def row_shape(port: Port, width: int) -> list[int] | None:
    """None if the input does not take so many numbers."""
    axes = port.shape[1:] if port.shape else (None,)
    fixed = math.prod(size or 1 for size in axes)
    shape = [size or width // fixed for size in axes]
    return shape if math.prod(shape) == width else None


def misfit(model: Model, port: Port, widths: list[int], columns: list[str]) -> UserError:
    counted = " or ".join(map(str, dict.fromkeys(widths))) + ", as their categories are encoded" * (
        len(set(widths)) > 1
    )
    return UserError(
        f"{model.path}: input {port} takes {math.prod(size or 1 for size in port.shape[1:])} numbers, but the columns "
        f"have {counted}: {quoted(columns)}. Choose them with --features or --ignore."
    )


def scaling(columns: list[Column], port: Port, *, standardizes: bool) -> Json:
    mean, std = (np.concatenate(each).tolist() for each in zip(*(column.moments() for column in columns), strict=True))
    if port.is_float:
        return {"fill": mean} | ({"mean": mean, "std": std} if standardizes else {})
    # Whole-number inputs are ids, not amounts.
    counts = columns[0].counts
    return {"fill": [columns[0].categories.index(counts.most_common(1)[0][0])] if counts else np.round(mean).tolist()}


def encode_input(
    model: Model, port: Port, columns: dict[int, Column], reader: NumberReader, *, standardizes: bool
) -> Json:
    """`columns` are by their places among all the inputs' columns."""
    every = list(columns.values())
    forms = FORMS if port.is_float else FORMS[-1:]
    widths = [[form(len(each.counts)) if each.counts else reader.widths[each.name] for each in every] for form in forms]
    chosen = next((own for own in widths if row_shape(port, sum(own)) is not None), None)
    if chosen is None:
        raise misfit(model, port, list(map(sum, widths)), [column.name for column in every])
    shape = row_shape(port, sum(chosen))
    if not any(column.counts for column in every):
        part: Json = {"name": port.name, "shape": shape, "columns": list(columns)}
        return {"name": port.name, "shape": shape, "parts": [part | scaling(every, port, standardizes=standardizes)]}
    parts = []
    for (place, column), width in zip(columns.items(), chosen, strict=True):
        part = {"name": column.name, "shape": [1 if column.counts else width], "columns": [place]}
        if column.counts and (width > 1 or len(column.counts) == 1) and port.is_float:
            parts.append(part | {"categories": column.categories[-width:]})
        else:
            part |= {"categories": column.categories} if column.counts else {}
            parts.append(part | scaling([column], port, standardizes=standardizes))
    return {"name": port.name, "shape": shape, "parts": parts}
