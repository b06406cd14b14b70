"""From a table's columns of numbers and categories to a model's inputs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from onnxfit._data import codes_of

from .encoding import VERSION, Json, add_moments, encode_input, misfit, row_shape, study
from .errors import UserError, quoted
from .examples import Examples
from .labels import lookalikes
from .model import Model, Port
from .numerals import NumberReader
from .options import Options
from .table import Rows, Table, as_text


def places_by_input(model: Model, columns: list[str]) -> list[tuple[Port, list[int]]]:
    """One input takes all the columns, and several take one each."""
    if len(model.inputs) == 1:
        return [(model.inputs[0], list(range(len(columns))))]
    if len(model.inputs) != len(columns):
        raise UserError(
            f"{model.path} has {len(model.inputs)} inputs, so --features must name a column for each, in their order: "
            f"{quoted(port.name for port in model.inputs)}"
        )
    return [(port, [place]) for place, port in enumerate(model.inputs)]


@dataclass
class NumberEncoder:
    kind: ClassVar[str] = "numbers"

    columns: list[str]
    # What release 0.1.0 scaled is fed as (x - mean) / std.
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    encoding: Json | None = None  # The nodes that the engine gives the model, so that it takes the table's own values.
    ports: list[Json] | None = None  # With those nodes: the inputs that have none.

    @staticmethod
    def fit(table: Table, names: list[str], model: Model, reader: NumberReader, options: Options) -> NumberEncoder:
        if not names:
            raise UserError(f"{table.path}: no column is left as the model's input. Name some with --features.")
        for name in names:
            table.index(name, "--features")
        inputs = [(port, places) for port, places in places_by_input(model, names) if port.dtype != "string"]
        places = [place for _, own in inputs for place in own]
        columns = dict(zip(places, study(table, [names[place] for place in places], reader), strict=True))
        encoded = []
        for port, own in inputs:
            standardizes = bool(options.standardize) and port.is_float and not port.is_scaled
            has_gaps = port.is_float and not port.facts["fills_missing"] and any(columns[at].missing for at in own)
            if standardizes or has_gaps or any(columns[place].counts for place in own):
                encoded.append((port, {place: columns[place] for place in own}, standardizes))
        add_moments(table, [column for _, own, _ in encoded for column in own.values()], reader)
        if gaps := [column for column in columns.values() if column.missing]:
            count, first = sum(each.missing for each in gaps), min(each.first_missing for each in gaps)
            options.notice(
                f"{table.path}: values are missing ({count}), the first on {table.unit} {first}, in "
                f"{quoted(each.name for each in gaps)}. The model fills them in."
            )
        if alike := [name for column in columns.values() for name in lookalikes(column.categories)]:
            options.notice(f"{table.path}: these categories look alike, but are kept apart: {quoted(alike)}.")
        specs = [encode_input(model, port, own, reader, standardizes=scales) for port, own, scales in encoded]
        encoder = NumberEncoder(names)
        if specs:
            encoder.encoding = {"version": VERSION, "inputs": specs}
            kept = [(port, own) for port, own in places_by_input(model, names) if port not in [x[0] for x in encoded]]
            encoder.ports = [{"name": port.name, "columns": own} for port, own in kept]
        return encoder

    def with_output(self, scaling: Json, model: Model) -> NumberEncoder:
        ports = [{"name": port.name, "columns": own} for port, own in places_by_input(model, self.columns)]
        encoding = (self.encoding or {"version": VERSION, "inputs": []}) | {"output": scaling}
        return replace(self, encoding=encoding, ports=self.ports if self.encoding else ports)

    @property
    def parts(self) -> list[Json]:
        return [part for spec in (self.encoding or {}).get("inputs", []) for part in spec["parts"]]

    def encode(self, rows: Rows, model: Model, reader: NumberReader) -> Examples:
        for column in self.columns:
            rows.table.index(column, "--features")
        arrays: Examples = {}
        for part in self.parts:
            names = [self.columns[place] for place in part["columns"]]
            if "categories" in part:
                arrays[part["name"]] = categories_in(rows, names)
                continue
            numbers = np.hstack([reader.column(rows, name, may_be_missing=True) for name in names])
            if numbers.shape[1] != math.prod(part["shape"]):
                raise rows.fault(0, names[0], "it has another number of values than the training data has")
            arrays[part["name"]] = numbers.astype(np.float32).reshape(-1, *part["shape"])
        by_name = {port.name: port for port in model.inputs}
        kept = [(by_name[each["name"]], each["columns"]) for each in self.ports or []]
        first = 0
        for port, places in kept if self.encoding else places_by_input(model, self.columns):
            names = [self.columns[place] for place in places]
            if port.dtype == "string":
                values = categories_in(rows, names)
            else:
                blocks = [reader.column(rows, name, may_be_missing=port.facts["fills_missing"]) for name in names]
                numbers = np.hstack(blocks)
                own = slice(first, first := first + numbers.shape[1])
                numbers = (numbers - self.mean[own]) / self.std[own] if self.mean else numbers
                values = convert(numbers, port, rows, np.repeat(names, [block.shape[1] for block in blocks]))
            if (shape := row_shape(port, values.shape[1])) is None:
                raise misfit(model, port, [values.shape[1]], names)
            arrays[port.name] = values.reshape(-1, *shape)
        return arrays

    def describe(self) -> str:
        is_scaled = self.mean or any("std" in part for part in self.parts)
        text = f"Inputs: {quoted(self.columns)}, {'standardized' if is_scaled else 'as they are'}."
        text += " The model scales its amounts too." * ("output" in (self.encoding or {}))
        if words := [part["name"] for part in self.parts if "categories" in part]:
            text += (
                f" {quoted(words)} {'have' if words[1:] else 'has'} categories, so the tuned model takes each column"
            )
            text += " as an input of its name."
        return text


def categories_in(rows: Rows, names: list[str]) -> NDArray[Any]:
    texts = [["" if cell is None else as_text(cell).strip() for cell in rows.raw(name)] for name in names]
    return np.stack([codes_of(column) for column in texts], 1)


def convert(numbers: NDArray[np.float64], port: Port, rows: Rows, owners: NDArray[np.str_]) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        converted = numbers.astype(port.stored_dtype)
    if not port.is_float and len(changed := np.argwhere(converted != numbers)):
        row, place = changed[0]
        complaint = f"{numbers[row, place]:g} does not fit the model's input {port}. Correct it."
        raise rows.fault(row, str(owners[place]), complaint)
    return converted
