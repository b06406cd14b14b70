"""From a table's labels to the array `labels`."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from .archive import LazyArray
from .errors import UserError, quoted
from .model import Model
from .numerals import NumberReader, is_number
from .options import Options
from .table import Table

WHOLE_NUMBER = re.compile(r"\+?(-?(?:0|[1-9]\d{0,17}))(?:[.,]0{1,2})?", re.ASCII)


def class_name(cell: str) -> str:
    """One spelling for 1 and 1.0, for true and TRUE, and for the two ways in which Unicode writes an accent."""
    if whole := WHOLE_NUMBER.fullmatch(cell):
        return whole[1]
    return cell.lower() if cell.lower() in ("true", "false") else unicodedata.normalize("NFC", cell)


def class_names(table: Table, column: str) -> list[str]:
    return [class_name(cell) for cell in table.strings(table.index(column, "--labels"))]


def guess_loss(table: Table, columns: list[str], model: Model) -> str:
    """Words and a few whole numbers are classes. Other numbers are amounts."""
    most_arbitrary_classes = 20
    indices = [table.index(column, "--labels") for column in columns]
    if len(columns) > 1 or isinstance(table.rows[0][indices[0]], list):
        cells = (row[index] for row in table.rows for index in indices)
        items = {class_name(str(item)) for cell in cells for item in (cell if isinstance(cell, list) else [cell])}
        return "bce" if items <= {"0", "1", "true", "false"} else "mse"
    names = set(class_names(table, columns[0]))
    is_binary = len(names) == 2 and model.output_width == 1
    numbers = [name for name in names if is_number(name) and not name.isalpha() and not re.match(r"0\d", name)]
    # One stray word among amounts is a mistake to report, not a reason to make each amount a class.
    if table.path.is_dir() or 2 * len(numbers) <= len(names):
        return "bce" if is_binary else "cross-entropy"
    if not all(map(WHOLE_NUMBER.fullmatch, numbers)):
        return "mse"
    if model.output_width == 1:
        return "bce" if is_binary else "mse"
    are_dense = {"0", "1"} & names and max(map(int, numbers)) < 2 * len(names)
    return "cross-entropy" if len(names) <= most_arbitrary_classes or are_dense else "mse"


def names_in_config(model: Model) -> list[str]:
    """The classes of a model that is a classifier already, from its graph or its config.json."""
    if model.classes:
        return [str(number) for number in model.classes]
    names = model.settings("config.json").get("id2label")
    if not isinstance(names, dict) or set(names) != {str(i) for i in range(model.output_width or 0)}:
        return []
    return [str(names[str(i)]) for i in range(len(names))]


def order_classes(names: set[str], model: Model) -> tuple[list[str], bool]:
    """The names by class number, and whether these are the numbers of the model's own last layer."""
    own = names_in_config(model)
    folded = {name.casefold() for name in names}
    if own and folded <= {name.casefold() for name in own} and 2 * len(folded) >= len(own):
        return own, True
    if not all(map(WHOLE_NUMBER.fullmatch, names)):
        return sorted(names), False
    numbers = sorted(map(int, names))
    width = model.output_width or 0
    if numbers[0] >= 0 and numbers[-1] < width <= 2 * len(numbers):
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


@dataclass
class LabelEncoder:
    columns: list[str]
    loss: str
    names: list[str] = field(default_factory=list)  # By class number. Empty if the labels are amounts.
    fits_model: bool = False

    @staticmethod
    def fit(table: Table, columns: list[str], model: Model, options: Options) -> LabelEncoder:
        encoder = LabelEncoder(columns, options.loss or guess_loss(table, columns, model))
        is_single = len(columns) == 1 and not isinstance(table.rows[0][table.index(columns[0], "--labels")], list)
        if encoder.loss == "cross-entropy" and not is_single:
            raise UserError("cross-entropy takes one class for each example. For several, use --loss bce.")
        if encoder.loss not in ("cross-entropy", "bce") or not is_single:
            return encoder
        names = set(class_names(table, columns[0]))
        has_fractions = any(is_number(name) and re.search("[.,]", name) for name in names)
        if encoder.loss == "bce" and (len(names) != 2 or has_fractions):
            return encoder
        if len(names) < 2:
            raise UserError(f"{table.path}: every label is {quoted(names)}. A classifier needs two classes or more.")
        if encoder.loss == "bce":
            encoder.names = sorted(names, key=lambda name: (int(name) if WHOLE_NUMBER.fullmatch(name) else 0, name))
        else:
            encoder.names, encoder.fits_model = order_classes(names, model)
        if alike := lookalikes(encoder.names):
            options.notice(
                f"{table.path}: these labels look alike, but are kept as different classes: {quoted(alike)}."
            )
        return encoder

    def class_numbers(self, table: Table) -> list[int]:
        # The exact name wins over another letter case, and that over the class's number.
        numbers = {str(number): number for number in range(len(self.names) if self.fits_model else 0)}
        numbers |= {name.casefold(): number for number, name in enumerate(self.names)}
        numbers |= {name: number for number, name in enumerate(self.names)}
        found = [numbers.get(name, numbers.get(name.casefold(), -1)) for name in class_names(table, self.columns[0])]
        if -1 in found:
            row, column = found.index(-1), table.index(self.columns[0], "--labels")
            raise table.fault(
                row,
                column,
                f"{quoted([table.rows[row][column]])} is not among the training data's classes, {quoted(self.names)}. "
                "Correct it, or remove the row.",
            )
        return found

    def encode(self, table: Table, options: Options) -> LazyArray:
        if self.loss == "cross-entropy":
            return LazyArray.of(np.array(self.class_numbers(table), np.int64))
        if self.names:
            return LazyArray.of(np.array(self.class_numbers(table), np.float32)[:, None])
        reader = NumberReader(table, options.decimal)
        amounts = [reader.column(table.index(column, "--labels")) for column in self.columns]
        return LazyArray.of(np.hstack(amounts).astype(np.float32))

    def head(self, labels: LazyArray, model: Model) -> str | None:
        """The --head that the model needs for these labels, if any."""
        if self.loss == "cross-entropy":
            return None if self.fits_model else f"classifier:{len(self.names)}"
        kind = "classifier" if self.loss == "bce" else "regressor"
        width = (*labels.shape, 1)[1]
        return None if model.output_width == width else f"{kind}:{width}"

    def describe(self) -> str:
        if not self.names:
            return f"Labels: {quoted(self.columns)}, as amounts for --loss {self.loss}."
        hint = " To take them as amounts, add --loss mse." if all(map(WHOLE_NUMBER.fullmatch, self.names)) else ""
        return f"Labels: {quoted(self.columns)}, as {len(self.names)} classes ({quoted(self.names, 3)}).{hint}"
