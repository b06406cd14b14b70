"""From columns of numbers to a model's inputs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from .errors import UserError, quoted
from .examples import Examples
from .model import Model, Port
from .numerals import NumberReader
from .options import Options
from .table import Rows, Table


def row_shapes(model: Model, widths: list[int], columns: list[str]) -> list[tuple[int, ...]]:
    """The shape of an example in each input. One input takes all the columns, and several take one each."""
    if len(model.inputs) not in (1, len(columns)):
        raise UserError(
            f"{model.path} has {len(model.inputs)} inputs, so --features must name a column for each, in their order: "
            f"{quoted(port.name for port in model.inputs)}"
        )
    shapes = []
    for port, width in zip(model.inputs, [sum(widths)] if len(model.inputs) == 1 else widths, strict=True):
        axes = port.shape[1:] if port.shape else (None,)
        fixed = math.prod(size or 1 for size in axes)
        shape = tuple(size or width // fixed for size in axes)
        if math.prod(shape) != width:
            raise UserError(
                f"{model.path}: input {port} takes {fixed} numbers, but the columns have {width}: {quoted(columns)}. "
                "Choose them with --features or --ignore."
            )
        shapes.append(shape)
    return shapes


@dataclass
class NumberEncoder:
    kind: ClassVar[str] = "numbers"

    columns: list[str]
    mean: list[float] = field(default_factory=list)  # The model sees (x - mean) / std. Empty if it sees x.
    std: list[float] = field(default_factory=list)

    @staticmethod
    def fit(table: Table, columns: list[str], model: Model, options: Options) -> NumberEncoder:
        if not columns:
            raise UserError(f"{table.path}: no column is left as the model's input. Name some with --features.")
        if not options.standardize:
            return NumberEncoder(columns)
        reader = NumberReader(table, options.decimal)
        firsts = [reader.column(table.start, column)[0] for column in columns]
        # Sums around the first row lose no digits to a large mean.
        origin, count, sums = np.hstack(firsts), 0, np.zeros((2, 1))
        for rows in table.parts():
            offsets = np.hstack([reader.column(rows, column) for column in columns]) - origin
            count, sums = count + len(rows), sums + np.stack([offsets.sum(0), (offsets**2).sum(0)])
        mean, variance = sums[0] / count, sums[1] / count - (sums[0] / count) ** 2
        # Whole-number inputs are ids, not amounts.
        ports = model.inputs if len(model.inputs) == len(columns) else model.inputs[:1] * len(columns)
        is_amount = np.repeat([port.is_float for port in ports], list(map(len, firsts)))
        std = np.sqrt(np.where(is_amount & (variance > 0), variance, 1))
        return NumberEncoder(columns, np.where(is_amount, origin + mean, 0).tolist(), std.tolist())

    def encode(self, rows: Rows, model: Model, reader: NumberReader) -> Examples:
        for column in self.columns:
            rows.table.index(column, "--features")
        blocks = [reader.column(rows, column) for column in self.columns]
        widths = [block.shape[1] for block in blocks]
        shapes = row_shapes(model, widths, self.columns)
        numbers = np.hstack(blocks)
        if self.mean:
            numbers = (numbers - self.mean) / self.std
        owners = np.repeat(self.columns, widths)
        arrays: Examples = {}
        first = 0
        for port, shape in zip(model.inputs, shapes, strict=True):
            own = slice(first, first := first + math.prod(shape))
            arrays[port.name] = convert(numbers[:, own], port, rows, owners[own]).reshape(-1, *shape)
        return arrays

    def describe(self) -> str:
        return f"Inputs: {quoted(self.columns)}, {'standardized' if self.mean else 'not scaled'}."


def convert(numbers: NDArray[np.float64], port: Port, rows: Rows, owners: NDArray[np.str_]) -> NDArray[np.generic]:
    with np.errstate(invalid="ignore"):
        converted = numbers.astype(port.stored_dtype)
    if not port.is_float and len(changed := np.argwhere(converted != numbers)):
        row, place = changed[0]
        complaint = f"{numbers[row, place]:g} does not fit the model's input {port}. Correct it."
        raise rows.fault(row, str(owners[place]), complaint)
    return converted
