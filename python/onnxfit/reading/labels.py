"""What a table's labels are: classes or amounts, and the classes' numbers."""

from __future__ import annotations

import ast
import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from .errors import UserError, quoted
from .model import Model
from .numerals import MISSING, is_number
from .options import Options
from .table import Rows, Table

WHOLE_NUMBER = re.compile(r"\+?(-?(?:0|[1-9]\d{0,17}))(?:[.,]0{1,2})?", re.ASCII)
# As numpy.savetxt writes them.
PADDED_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,8})\.(0{3,}|\d+[eE][-+]?0\d)", re.ASCII)
SEPARATORS = "|;,"


@functools.lru_cache(4096)
def class_name(cell: str) -> str:
    """One spelling for 1 and 1.0, for true and TRUE, and for the two ways in which Unicode writes an accent."""
    if whole := WHOLE_NUMBER.fullmatch(cell):
        return whole[1]
    return cell.lower() if cell.lower() in ("true", "false") else unicodedata.normalize("NFC", cell)


@functools.lru_cache(4096)
def unpadded(cell: str) -> str:
    return str(int(float(cell))) if PADDED_NUMBER.fullmatch(cell) and float(cell).is_integer() else cell


def class_names(rows: Rows, column: str) -> list[str]:
    rows.table.index(column, "--labels")
    # Where cells end in semicolons, a point sets the thousands off.
    has_points = rows.table.delimiter != ";"
    return [class_name(unpadded(cell) if has_points else cell) for cell in rows.strings(column)]


def as_list(cell: object) -> list[Any] | None:
    """A list, also one that pandas has written into a CSV file."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            # NumPy prints no commas, and Python would join its strings.
            cell = ast.literal_eval(re.sub(r"""((['"])(?:\\.|(?!\2).)*\2)\s*(?=['"])""", r"\1, ", cell))
    return cell if isinstance(cell, list) else None


@dataclass
class Census:
    """The different labels of one column."""

    table: Table
    column: str
    counts: Counter[str] = field(default_factory=Counter)
    places: dict[str, int] = field(default_factory=dict)  # Where each first stands.

    @staticmethod
    def of(table: Table, column: str) -> Census:
        enough_amounts = 1000
        census = Census(table, column)
        for rows in table.parts():
            census.add(zip(class_names(rows, column), rows.places, strict=True))
            if len(census.counts) > enough_amounts and sum(map(is_fraction, class_names(rows, column))) > len(rows) / 2:
                break
        return census

    def add(self, labels: Iterable[tuple[str, int]]) -> None:
        for name, place in labels:
            self.counts[name] += 1
            self.places.setdefault(name, place)

    def are_amounts(self, model: Model) -> bool:
        """Words and a few whole numbers are classes. Other numbers are amounts."""
        most_arbitrary_classes = 20
        names = [name for name in self.counts if not MISSING.fullmatch(name)]
        numbers = [name for name in names if is_number(name) and not name.isalpha() and not re.match(r"0\d", name)]
        # One stray word among amounts is a mistake to report, not a reason to make each amount a class.
        if self.table.path.is_dir() or 2 * len(numbers) <= len(names):
            return False
        if not all(map(WHOLE_NUMBER.fullmatch, numbers)):
            return True
        if model.output_width == 1:
            return len(names) != 2
        are_dense = {"0", "1"} & set(names) and max(map(int, numbers)) < 2 * len(names)
        return len(names) > most_arbitrary_classes and not are_dense

    def separator(self) -> str | None:
        """The mark in labels such as "card|pin", if its parts are labels too."""
        for mark in SEPARATORS:
            joined = [[part.strip() for part in name.split(mark)] for name in self.counts if mark in name]
            if joined and sum(any(part in self.counts for part in parts) for parts in joined) > len(joined) / 2:
                return mark
        return None

    def stands_for_none(self, name: str, width: int | None) -> bool:
        """Data sets mark an unlabelled example by -1. But -1, 0 and 1 may well be three classes."""
        if name not in ("-1", "-100"):
            return bool(MISSING.fullmatch(name))
        others = set(self.counts) - {name}
        if "0" not in others or not all(map(str.isdigit, others)):
            return False
        return others != {"0", "1"} or width == 2 or self.counts[name] < self.counts.total() / 20

    def refuse_missing(self, width: int | None, options: Options) -> None:
        for name, place in {} if options.na_is_class or self.table.path.is_dir() else self.places.items():
            if self.stands_for_none(name, width):
                raise self.table.fault(
                    place,
                    self.column,
                    f"{quoted([name])} stands for a missing label. Correct it, or remove the row. "
                    "If it is a class, add --na-is-class.",
                )

    def check_classes(self, model: Model, options: Options) -> None:
        fewest_to_tell = 50
        self.refuse_missing(model.output_width, options)
        path = self.table.path
        if len(self.counts) < 2:
            raise UserError(f"{path}: every label is {quoted(self.counts)}. A classifier needs two classes or more.")
        if len(self.counts) > max(fewest_to_tell, 0.9 * self.counts.total()) and not (
            options.task or options.loss or path.is_dir()
        ):
            raise UserError(
                f'{path}: nearly every row has its own "{self.column}". Name the labels with --labels, or give --task.'
            )
        if alike := lookalikes(list(self.counts)):
            options.notice(f"{path}: these labels look alike, but are kept as different classes: {quoted(alike)}.")


def is_fraction(name: str) -> bool:
    return is_number(name) and bool(re.search("[.,]", name))


def order_classes(names: Collection[str], model: Model, width: int | None) -> tuple[list[str], bool]:
    """The names by class number, and whether these are the numbers of the model's own last layer, of that width."""
    own = model.own_names(width)
    folded = {name.casefold() for name in names}
    if (
        own
        and folded <= {name.casefold() for name in own}
        and (2 * len(folded) >= len(own) or own == model.tuned_names)
    ):
        return own, True
    if not all(map(WHOLE_NUMBER.fullmatch, names)):
        return sorted(names), False
    numbers = sorted(map(int, names))
    if width and numbers[0] >= 0 and numbers[-1] < width <= 2 * len(numbers):
        return own or [str(number) for number in range(width)], True
    return [str(number) for number in numbers], False


def lookalikes(names: list[str]) -> list[str]:
    """The names that differ from another only in letter case, width, spaces or full stops."""
    cores = [
        name if is_number(name) else re.sub(r"[\s._]", "", unicodedata.normalize("NFKC", name).casefold())
        for name in names
    ]
    counts = Counter(cores)
    return [name for name, core in zip(names, cores, strict=True) if counts[core] > 1]


class Numbering:
    """The exact name wins over another letter case, and that over the class's number."""

    def __init__(self, names: list[str], takes_numbers: bool) -> None:
        self.names = names
        self.numbers = {str(number): number for number in range(len(names) if takes_numbers else 0)}
        self.numbers |= {name.casefold(): number for number, name in enumerate(names)}
        self.numbers |= {name: number for number, name in enumerate(names)}

    def number(self, name: str, rows: Rows, row: int, column: str) -> int:
        number = self.numbers.get(name, self.numbers.get(name.casefold()))
        if number is None:
            raise rows.fault(
                row,
                column,
                f"{quoted([name])} is not among the training data's classes, {quoted(self.names)}. "
                "Correct it, or remove the row.",
            )
        return number
