"""What the tasks have in common whose model gives a row of numbers for a text, an image or a row of a table."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from onnxfit.reading.columns import LABEL_NAMES, ColumnChooser, Columns
from onnxfit.reading.errors import UserError
from onnxfit.reading.examples import Examples
from onnxfit.reading.features import NumberEncoder
from onnxfit.reading.job import Job
from onnxfit.reading.labels import Census, as_list, class_name
from onnxfit.reading.media import MediaEncoder, map_rows
from onnxfit.reading.numerals import is_number
from onnxfit.reading.sound import SoundEncoder
from onnxfit.reading.table import Rows, Table, plain
from onnxfit.reading.text import TextEncoder

from ._defaults import Recipe
from ._pooling import declared_pooling
from ._runner import Runner
from ._standardizing import with_best_scaling
from ._task import Encoder, Task, describe_head, media_encoder

TRUTHS = {"0", "1", "true", "false"}
ANSWER_NAMES = ("completion", "response", "output")
TRANSCRIPT_NAMES = (("text", "transcription", "transcript", "sentence"),)


def holds_truths(cells: list[Any]) -> bool:
    return bool(cells) and {class_name(str(item)) for cell in cells for item in as_list(cell) or [cell]} <= TRUTHS


def kinds_of_labels(table: Table, job: Job) -> set[str]:
    """What a table's labels could be: "classes", "sets" or "amounts". Nothing if it is for another kind of task."""
    chooser, model = job.chooser(table), job.model
    if not table.names or model.has_encoder or model.finds_spans:
        return set()
    if job.medium_of(table) and not chooser.labels:
        has_texts = job.options.text or (chooser.usual(TRANSCRIPT_NAMES) and not chooser.usual(LABEL_NAMES))
        if has_texts or len(chooser.with_files()) > 1:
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
    cells = [cell for column in columns.labels for cell in chooser.table.sample(column)]
    are_answers = plain(columns.labels[0]) in ANSWER_NAMES or len(set(map(str, cells))) > len(cells) / 2
    if job.writes and not job.options.labels and are_answers:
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
    recipe = Recipe(
        lr=2e-4,
        epochs=3,
        batch_size=32,
        least_steps=250,
        dropout=0.1,
        monitor="accuracy",
        augmentations=("crop", "colour"),
    )
    problem_type: ClassVar[str]

    @classmethod
    def is_usual_for(cls, job: Job) -> bool:
        return False

    @classmethod
    def choose(cls, chooser: ColumnChooser, job: Job) -> Columns:
        table = chooser.table
        if table.path.is_dir() and len(table.names) == 1:
            raise UserError(f"{table.path}: the files have no labels. Put each class's in a folder of its name.")
        if job.takes_text:
            texts = chooser.texts()
            rest = [name for name in chooser.free if not chooser.is_prose(name)]
            if not chooser.labels and not chooser.free:
                raise UserError(f'{table.path}: there is no column of labels beside "{texts[0]}". Add one.')
            if (
                not chooser.labels
                and len(rest) > 1
                and not chooser.named([("label",), ("labels",), ("target",)])
                and all(holds_truths(chooser.table.sample(name)) for name in rest)
            ):
                return Columns(texts, chooser.take(*rest))
            return chooser.finish(texts, rest)
        if table.path.is_dir() or job.medium_of(table):
            return chooser.finish(chooser.files(), chooser.free)
        names = [port.name for port in job.model.inputs]
        earlier = job.tuned_notes.get("numbers", {})
        if earlier and (table.has(*earlier["columns"]) or "encoding" in earlier):
            return chooser.for_numbers(earlier["columns"], job.model.output_width)
        return chooser.for_numbers(names if len(names) > 1 else [], job.model.output_width)

    @classmethod
    def encoder_for(cls, columns: list[str], table: Table | None, job: Job) -> Encoder:
        if job.takes_text:
            return super().encoder_for(columns, table, job)
        if job.medium_of(table) or (table and table.path.is_dir()):
            return media_encoder(columns, table, job)
        if table is None and job.model.inputs[1:]:
            return NumberEncoder([port.name for port in job.model.inputs])
        if table is None:
            raise UserError(f"{job.model.path} does not say which columns it takes. Use `onnxfit run` on arrays.")
        return NumberEncoder(columns)

    def calibrate(self, table: Table, *, may_standardize: bool = False) -> None:
        job, options = self.job, self.job.options
        if isinstance(self.inputs, NumberEncoder):
            earlier, columns = job.tuned_notes.get("numbers"), self.inputs.columns
            # A tuned model needs its numbers as it has had them, or has the nodes for that.
            if (
                earlier
                and len(earlier["columns"]) == len(columns)
                and (
                    "encoding" in earlier
                    or (not options.standardize and (not self.head or earlier["columns"] == columns))
                )
            ):
                self.inputs = NumberEncoder(**earlier | {"columns": columns})
                original = job.tuned_notes.get("original_columns", earlier["columns"])
                self.original_columns = None if original == columns else original
            elif may_standardize and options.standardize is not False:
                self.inputs = with_best_scaling(self, table)
            else:
                self.inputs = NumberEncoder.fit(table, columns, job.model, job.numbers_of(table), options)
        elif (
            isinstance(self.inputs, TextEncoder)
            and self.inputs.is_padded_fully
            and not (options.max_length or self.text_model.fixed_length)
        ):
            texts = (self.inputs.texts_in(rows) for rows in table.parts())
            longest = max(len(each) for part in texts for each in self.text.tokenize(part, self.text_model))
            self.inputs.max_length, self.inputs.cut = min(longest + 1, self.inputs.max_length), 0

    def check(self, table: Table) -> None:
        if isinstance(sound := self.inputs, SoundEncoder):
            survey = sound.survey(table, sound.columns)
            if cut := sum(sound.is_cut(survey.at(rows.places)).sum() for rows in table.parts()):
                self.job.options.notice(f"{table.path}: {cut} recordings are longer than the model takes, and are cut.")

    @property
    def pads_by_repeating(self) -> bool:
        """Zeros would thin a recording's features out in a model that cannot be told of them."""
        return all(port.role != "mask" for port in self.job.model.inputs)

    def encode_inputs(self, rows: Rows) -> Examples:
        if isinstance(self.inputs, TextEncoder):
            return self.inputs.encode(rows, self.text_model)
        assert isinstance(self.inputs, NumberEncoder)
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
        if self.job.follows_teacher_alone(table):
            return True
        return bool(options.like and not options.labels and not any(map(table.has, self.label_columns(table))))

    def targets(self, rows: Rows) -> Examples:
        if self.lacks_labels(rows.table):
            return {}
        labels = self.encode_labels(rows)
        is_flat = len(self.job.model.output.shape) == 1 and labels.shape[1:] == (1,)
        return {"labels": labels.ravel() if is_flat else labels}

    def encode(self, rows: Rows) -> Examples:
        return self.encode_inputs(rows) | self.targets(rows)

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
        kind = "Sequence" if self.job.takes_text or isinstance(self.inputs, SoundEncoder) else "Image"
        describe_head(config, f"{kind}Classification", self.output_names)
        config["problem_type"] = self.problem_type

    def outputs(self, rows: Rows, runner: Runner) -> NDArray[Any]:
        if isinstance(self.inputs, MediaEncoder):
            return np.stack([output.ravel() for output in runner.each(map_rows(self.decode, rows))])
        return np.stack([outputs[0].ravel() for outputs in runner.outputs(self.encode_inputs(rows))])

    def results(self, table: Table, runner: Runner) -> Iterator[tuple[Rows, NDArray[Any], NDArray[Any]]]:
        """With their labels and their outputs."""
        for rows in table.parts():
            yield rows, self.encode_labels(rows), self.outputs(rows, runner)

    def shown(self, rows: Rows, row: int) -> str:
        if isinstance(self.inputs, MediaEncoder):
            return self.shown_file(rows, row)
        return " | ".join(str(rows.rows[row][rows.table.index(column)]) for column in self.inputs.columns)
