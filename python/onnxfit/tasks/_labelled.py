"""What the tasks have in common whose model gives a row of numbers for a text, an image or a row of a table."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from onnxfit.reading.columns import ColumnChooser, Columns
from onnxfit.reading.errors import UserError
from onnxfit.reading.examples import Examples
from onnxfit.reading.features import NumberEncoder
from onnxfit.reading.images import ImageEncoder
from onnxfit.reading.job import Job
from onnxfit.reading.labels import Census, as_list, class_name
from onnxfit.reading.numerals import is_number
from onnxfit.reading.sources import IMAGE_SUFFIXES
from onnxfit.reading.table import Rows, Table
from onnxfit.reading.text import TextEncoder

from ._defaults import Recipe
from ._pooling import declared_pooling
from ._runner import Runner
from ._task import Encoder, Task, describe_head

TRUTHS = {"0", "1", "true", "false"}


def holds_truths(cells: list[Any]) -> bool:
    return bool(cells) and {class_name(str(item)) for cell in cells for item in as_list(cell) or [cell]} <= TRUTHS


def kinds_of_labels(table: Table, job: Job) -> set[str]:
    """What a table's labels could be: "classes", "sets" or "amounts". Nothing if it is for another kind of task."""
    chooser, model = job.chooser(table), job.model
    if not table.names or model.has_encoder or model.finds_spans:
        return set()
    has_pair = job.takes_text and chooser.has_pair()
    try:
        columns = Labelled.choose(chooser, job)
    except UserError:
        return set()
    if job.takes_text and any(isinstance(cell, list | dict) for cell in table.start.raw(columns.inputs[0])):
        return set()
    if has_pair and (model.output_width == 1 or job.chooser(table).negatives()):
        return set()
    cells = [cell for column in columns.labels for cell in chooser.sample(column)]
    if job.writes and not job.options.labels and len(set(map(str, cells))) > len(cells) / 2:
        return set()
    lists = [items for items in map(as_list, cells) if items is not None]
    if any(isinstance(item, dict) for items in (cells, *lists) for item in items):
        return set()
    if len(columns.labels) > 1 or lists:
        are_amounts = len({len(items) for items in lists}) <= 1 and all(
            is_number(as_list(cell) or cell) for cell in cells
        )
        return {"amounts" if are_amounts and not holds_truths(cells) and job.options.loss != "bce" else "sets"}
    if table.path.is_dir():
        return {"classes"}
    census = Census.of(table, columns.labels[0])
    if (
        has_pair
        and declared_pooling(job)
        and not job.options.loss
        and all(map(is_number, census.counts))
        and (census.are_amounts(model) or set(census.counts) <= TRUTHS)
    ):
        return set()
    if job.options.loss == "bce":
        return {
            "classes"
            if len(census.counts) == 2 and not any("." in name or "," in name for name in census.counts)
            else "sets"
        }
    if job.options.loss or census.are_amounts(model):
        return {"classes" if job.options.loss == "cross-entropy" else "amounts"}
    return {"classes", "sets"} if census.separator() else {"classes"}


class Labelled(Task):
    recipe = Recipe(lr=2e-4, epochs=3, batch_size=32, least_steps=250, dropout=0.1, monitor="accuracy")
    problem_type: ClassVar[str]

    @classmethod
    def is_usual_for(cls, job: Job) -> bool:
        return False

    @classmethod
    def choose(cls, chooser: ColumnChooser, job: Job) -> Columns:
        table = chooser.table
        if table.path.is_dir() and len(table.names) == 1:
            raise UserError(f"{table.path}: the images have no labels. Put each class's in a folder of its name.")
        if job.takes_text:
            texts = chooser.texts()
            rest = [name for name in chooser.free if not chooser.is_prose(name)]
            if not chooser.labels and not chooser.free:
                raise UserError(f'{table.path}: there is no column of labels beside "{texts[0]}". Add one.')
            if (
                not chooser.labels
                and len(rest) > 1
                and not chooser.named([("label",), ("labels",), ("target",)])
                and all(holds_truths(chooser.sample(name)) for name in rest)
            ):
                return Columns(texts, chooser.take(*rest))
            return chooser.finish(texts, rest)
        if table.path.is_dir() or job.has_images(table):
            return chooser.for_images(IMAGE_SUFFIXES)
        names = [port.name for port in job.model.inputs]
        return chooser.for_numbers(names if len(names) > 1 else [])

    @classmethod
    def encoder_for(cls, columns: list[str], table: Table | None, job: Job) -> Encoder:
        if job.takes_text:
            return super().encoder_for(columns, table, job)
        if table.path.is_dir() or job.has_images(table) if table else len(job.model.inputs[0].shape) > 2:
            return ImageEncoder.fit(columns, job.model, job.options)
        if table is None:
            raise UserError(f"{job.model.path} does not say which columns it takes. Use `onnxfit run` on arrays.")
        return NumberEncoder(columns)

    def calibrate(self, table: Table) -> None:
        options = self.job.options
        if isinstance(self.inputs, NumberEncoder):
            self.inputs = NumberEncoder.fit(table, self.inputs.columns, self.job.model, options)
        elif (
            isinstance(self.inputs, TextEncoder)
            and self.inputs.is_padded_fully
            and not (options.max_length or self.text_model.fixed_length)
        ):
            texts = (self.inputs.texts_in(rows) for rows in table.parts())
            longest = max(len(each) for part in texts for each in self.text.tokenize(part, self.text_model))
            self.inputs.max_length, self.inputs.cut = min(longest + 1, self.inputs.max_length), 0

    def encode_inputs(self, rows: Rows) -> Examples:
        if isinstance(self.inputs, TextEncoder):
            return self.inputs.encode(rows, self.text_model)
        if isinstance(self.inputs, ImageEncoder):
            return self.inputs.encode(rows, self.job.model)
        return self.inputs.encode(rows, self.job.model, self.job.numbers_of(rows.table))

    @abstractmethod
    def encode_labels(self, rows: Rows) -> NDArray[Any]: ...

    def label_columns(self, table: Table) -> list[str]:
        return ["label"] if table.path.is_dir() else self.labels

    def amounts(self, rows: Rows) -> NDArray[np.float32]:
        for column in self.labels:
            rows.table.index(column, "--labels")
        return np.hstack([self.job.numbers_of(rows.table).column(rows, column) for column in self.labels]).astype(
            np.float32
        )

    def lacks_labels(self, table: Table) -> bool:
        options = self.job.options
        return bool(options.like and not options.labels and not any(map(table.has, self.label_columns(table))))

    def encode(self, rows: Rows) -> Examples:
        if self.lacks_labels(rows.table):
            return self.encode_inputs(rows)
        inputs, labels = self.encode_inputs(rows), self.encode_labels(rows)
        is_flat = len(self.job.model.output.shape) == 1 and labels.shape[1:] == (1,)
        return inputs | {"labels": labels.ravel() if is_flat else labels}

    def options(self) -> dict[str, Any]:
        pool = declared_pooling(self.job) if self.head and self.job.takes_text else None
        return super().options() | {"pool": pool}

    @property
    def classes(self) -> int:
        return len(self.names)

    @property
    def output_names(self) -> list[str]:
        return self.names

    def configure(self, config: dict[str, Any]) -> None:
        describe_head(
            config, "SequenceClassification" if self.job.takes_text else "ImageClassification", self.output_names
        )
        config["problem_type"] = self.problem_type

    def outputs(self, rows: Rows, runner: Runner) -> NDArray[Any]:
        return np.stack([outputs[0].ravel() for outputs in runner.outputs(self.encode_inputs(rows))])

    def results(self, table: Table, runner: Runner) -> Iterator[tuple[Rows, NDArray[Any], NDArray[Any]]]:
        """With their labels and their outputs."""
        for rows in table.parts():
            yield rows, self.encode_labels(rows), self.outputs(rows, runner)

    def shown(self, rows: Rows, row: int) -> str:
        columns = rows.table.names[:1] if rows.table.path.is_dir() else self.inputs.columns
        cells = [rows.rows[row][rows.table.index(column)] for column in columns]
        return " | ".join(str(cell) for cell in cells if not isinstance(cell, bytes | dict))
