"""From columns of numbers to a model's inputs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from .archive import Arrays, LazyArray
from .errors import UserError, quoted
from .model import Model, Port
from .numerals import NumberReader
from .options import Options
from .table import Table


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
        encoder = NumberEncoder(columns)
        if options.standardize:
            blocks = encoder.read(table, options)
            ports = model.inputs if len(model.inputs) == len(blocks) else model.inputs[:1] * len(blocks)
            for port, block in zip(ports, blocks, strict=True):
                # Whole-number inputs are ids, not amounts.
                encoder.mean += np.where(port.is_float, block.mean(0), 0).tolist()
                encoder.std += np.where(port.is_float & (np.ptp(block, 0) > 0), block.std(0), 1).tolist()
        return encoder

    def read(self, table: Table, options: Options) -> list[NDArray[np.float64]]:
        reader = NumberReader(table, options.decimal)
        return [reader.column(table.index(column, "--features")) for column in self.columns]

    def encode(self, table: Table, model: Model, options: Options) -> Arrays:
        blocks = self.read(table, options)
        widths = [block.shape[1] for block in blocks]
        shapes = row_shapes(model, widths, self.columns)
        numbers = np.hstack(blocks)
        if self.mean:
            numbers = (numbers - self.mean) / self.std
        owners = np.repeat(self.columns, widths)
        arrays, first = {}, 0
        for port, shape in zip(model.inputs, shapes, strict=True):
            own = slice(first, first := first + math.prod(shape))
            arrays[port.name] = LazyArray.of(convert(numbers[:, own], port, table, owners[own]).reshape(-1, *shape))
        return arrays

    def describe(self) -> str:
        return f"Inputs: {quoted(self.columns)}, {'standardized' if self.mean else 'not scaled'}."


def convert(numbers: NDArray[np.float64], port: Port, table: Table, owners: NDArray[np.str_]) -> NDArray[np.generic]:
    with np.errstate(invalid="ignore"):
        converted = numbers.astype(port.stored_dtype)
    if not port.is_float and len(changed := np.argwhere(converted != numbers)):
        row, place = changed[0]
        complaint = f"{numbers[row, place]:g} does not fit the model's input {port}. Correct it."
        raise table.fault(row, table.index(str(owners[place]), "--features"), complaint)
    return converted
