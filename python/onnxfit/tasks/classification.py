"""One class for each text, pair of texts, image or row of numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxfit.reading.errors import UserError, quoted
from onnxfit.reading.job import Job
from onnxfit.reading.labels import WHOLE_NUMBER, Census, Numbering, class_names, order_classes
from onnxfit.reading.table import Rows, Table

from ._labelled import Labelled, kinds_of_labels
from ._runner import Runner
from ._scores import Scores, macro_f1, softmax
from ._task import Answer


class Classification(Labelled):
    name = "classification"
    losses = ("cross-entropy", "bce")
    problem_type = "single_label_classification"

    @classmethod
    def fits(cls, table: Table, job: Job) -> bool:
        return "classes" in kinds_of_labels(table, job)

    @classmethod
    def is_served_by(cls, job: Job) -> bool:
        return bool(job.model.output_width) and (
            job.model.output.role != "features" or bool(job.model.own_names(job.model.output_width))
        )

    @classmethod
    def is_usual_for(cls, job: Job) -> bool:
        if cls.is_served_by(job):
            problem = job.model.folder.settings("config.json").get("problem_type")
            return job.model.output_width != 1 and problem in (None, cls.problem_type)
        return not job.writes and not job.model.has_encoder and not job.model.finds_spans

    def start(self) -> None:
        width = self.job.model.output_width or 0
        self.names = self.job.model.own_names(width) or [str(number) for number in range(width)]
        if width == 1 and not self.job.options.loss:
            self.loss, self.names = "bce", self.names if len(self.names) == 2 else ["0", "1"]

    def learn(self, table: Table) -> None:
        model, options = self.job.model, self.job.options
        if len(self.labels) > 1 or isinstance(table.start.raw(self.labels[0])[0], list):
            raise UserError("classification takes one class for each example. For several, use --task multi-label.")
        census = Census.of(table, self.labels[0])
        census.check_classes(model, options)
        self.loss = options.loss or ("bce" if len(census.counts) == 2 and model.output_width == 1 else "cross-entropy")
        if self.loss == "cross-entropy":
            self.names, self.fits_model = order_classes(census.counts, model, model.output_width)
            return
        if len(census.counts) != 2:
            raise UserError(f"{table.path}: --loss bce takes two classes, but there are {quoted(census.counts)}")
        self.names = sorted(census.counts, key=lambda name: (int(name) if WHOLE_NUMBER.fullmatch(name) else 0, name))
        self.fits_model = model.output_width == 1

    def class_numbers(self, rows: Rows) -> NDArray[np.int64]:
        column = self.label_columns(rows.table)[0]
        numbering = Numbering(self.names, self.fits_model and self.loss != "bce")
        return np.array(
            [numbering.number(name, rows, row, column) for row, name in enumerate(class_names(rows, column))]
        )

    def held_out(self, table: Table, count: int) -> NDArray[np.bool_]:
        """Each class gives its share, and keeps a row for as long as any can."""
        classes = np.concatenate([self.class_numbers(rows) for rows in table.parts()])
        random = np.random.default_rng(self.job.options.seed)
        order = random.permutation(len(classes))
        grouped = order[np.argsort(classes[order], kind="stable")]
        members = {classes[rows[0]]: rows for rows in np.split(grouped, np.flatnonzero(np.diff(classes[grouped])) + 1)}
        turns = np.empty(len(classes))
        for number in dict.fromkeys(classes[order]):
            rows = members[number]
            turns[rows] = (np.arange(len(rows)) + random.random()) / len(rows)
            turns[rows[-1]] += 1
        return np.isin(np.arange(len(classes)), np.argsort(turns)[:count])

    def encode_labels(self, rows: Rows) -> NDArray[Any]:
        numbers = self.class_numbers(rows)
        return numbers.astype(np.float32)[:, None] if self.loss == "bce" else numbers

    def describe(self) -> list[str]:
        hint = " To take them as amounts, add --loss mse." if all(map(WHOLE_NUMBER.fullmatch, self.names)) else ""
        classes = f"{len(self.names)} classes ({quoted(self.names, 3)})"
        return [*super().describe(), f"Labels: {quoted(self.labels)}, as {classes}.{hint}"]

    @property
    def head(self) -> str | None:
        return None if self.fits_model else f"classifier:{len(self.output_names)}"

    @property
    def output_names(self) -> list[str]:
        return self.names[1:] if self.loss == "bce" else self.names

    def probabilities(self, outputs: NDArray[Any], runner: Runner) -> NDArray[np.float64]:
        logits = runner.as_logits(outputs, are_exclusive=outputs.shape[1] > 1)
        return softmax(logits if outputs.shape[1] > 1 else np.hstack([np.zeros_like(logits), logits]))

    def score(self, table: Table, runner: Runner) -> Scores:
        scores, tallies = Scores(), np.zeros((3, len(self.names)))
        for rows, labels, outputs in self.results(table, runner):
            expected, shares = labels.ravel().astype(int), self.probabilities(outputs, runner)
            found = shares.argmax(1)
            tallies += [
                np.bincount(each, minlength=len(self.names)) for each in (found[found == expected], expected, found)
            ]
            for row in np.flatnonzero(found != expected).tolist():
                pair = self.names[expected[row]], self.names[found[row]]
                scores.confusions[pair] += 1
                scores.note(-shares[row, expected[row]], rows.places[row], self.shown(rows, row), *pair)
        scores.metrics = {"accuracy": tallies[0].sum() / tallies[1].sum(), "macro_f1": macro_f1(*tallies)}
        return scores

    def answer(self, rows: Rows, runner: Runner) -> list[Answer]:
        shares = self.probabilities(self.outputs(rows, runner), runner)
        return [{"label": self.names[row.argmax()], "score": float(row.max())} for row in shares]
