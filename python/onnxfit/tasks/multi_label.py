"""Any number of labels for each example: a list of names, or a column of 0 and 1 for each label."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxfit.reading.errors import UserError, quoted
from onnxfit.reading.job import Job
from onnxfit.reading.labels import SEPARATORS, Census, Numbering, as_list, class_name, order_classes
from onnxfit.reading.numerals import is_number
from onnxfit.reading.table import Rows, Table, is_blank

from ._defaults import Recipe
from ._labelled import Labelled, holds_truths, kinds_of_labels
from ._runner import Runner
from ._scores import Scores, f1, macro_f1, sigmoid
from ._task import Answer


class MultiLabel(Labelled):
    name = "multi-label"
    losses = ("bce",)
    problem_type = "multi_label_classification"
    # Most labels of an example are 0, so the head learns the others slowly.
    recipe = Recipe(lr=2e-4, epochs=4, batch_size=32, least_steps=400, head_lr=1e-2, dropout=0.1)

    @classmethod
    def fits(cls, table: Table, job: Job) -> bool:
        return "sets" in kinds_of_labels(table, job)

    @classmethod
    def is_served_by(cls, job: Job) -> bool:
        return bool(job.model.output_width)

    @classmethod
    def is_usual_for(cls, job: Job) -> bool:
        return (
            cls.is_served_by(job) and job.model.folder.settings("config.json").get("problem_type") == cls.problem_type
        )

    def start(self) -> None:
        width = self.job.model.output_width or 0
        self.names = self.job.model.own_names(width) or [str(number) for number in range(width)]

    def names_in(self, rows: Rows, row: int, cell: object) -> list[str]:
        items = as_list(cell)
        if items is None and cell is None:
            raise rows.fault(
                row, self.labels[0], "it is missing. Write [] for an example without labels, or remove the row."
            )
        if items is None:
            items = [] if is_blank(cell) else str(cell).split(self.settings["separator"])
        return [class_name(str(item).strip()) for item in items if item != ""]

    def learn(self, table: Table) -> None:
        model, cells = self.job.model, [cell for cell in table.start.raw(self.labels[0]) if not is_blank(cell)]
        lists = [items for items in map(as_list, cells) if items is not None]
        is_vector = len({len(items) for items in lists}) == 1 and len(lists[0]) > 1 and all(map(is_number, lists))
        has_shares = not lists and all(map(is_number, cells)) and (self.job.options.loss or holds_truths(cells))
        if len(self.labels) > 1 or has_shares or (is_vector and np.max(np.array(lists, float)) <= 1):
            width = self.amounts(table.start).shape[1]
            self.fits_model = model.output_width == width
            self.names = (
                self.labels if len(self.labels) == width > 1 else model.own_names(width) if self.fits_model else []
            )
            return
        marks = {
            mark
            for rows in table.parts()
            for cell in rows.raw(self.labels[0])
            for mark in SEPARATORS
            if mark in str(cell)
        }
        self.settings["separator"] = min(marks or SEPARATORS, key=SEPARATORS.index)
        census = Census(table, self.labels[0])
        for rows in table.parts():
            for row, cell in enumerate(rows.raw(self.labels[0])):
                census.add((name, rows.places[row]) for name in self.names_in(rows, row, cell))
        census.refuse_missing(None, self.job.options)
        if not census.counts:
            raise UserError(f'{table.path}: no row has a label in "{self.labels[0]}"')
        self.names, self.fits_model = order_classes(census.counts, model, model.output_width)

    def encode_labels(self, rows: Rows) -> NDArray[Any]:
        if "separator" not in self.settings:
            shares = self.amounts(rows)
            for row, place in np.argwhere((shares < 0) | (shares > 1))[:1].tolist():
                column = self.labels[min(place, len(self.labels) - 1)]
                raise rows.fault(
                    row, column, f"{shares[row, place]:g} is neither 0 nor 1. Correct it, or remove the row."
                )
            return shares
        labels, numbering = np.zeros((len(rows), len(self.names)), np.float32), Numbering(self.names, self.fits_model)
        for row, cell in enumerate(rows.raw(self.labels[0])):
            labels[
                row, [numbering.number(name, rows, row, self.labels[0]) for name in self.names_in(rows, row, cell)]
            ] = 1
        return labels

    def calibrate(self, table: Table, *, may_standardize: bool = False) -> None:
        self.settings["width"] = self.encode_labels(table.start).shape[1]
        super().calibrate(table, may_standardize=may_standardize)

    def describe(self) -> list[str]:
        return [
            *super().describe(),
            f"Labels: {quoted(self.labels)}, as {len(self.output_names)} that each hold or not.",
        ]

    @property
    def head(self) -> str | None:
        return None if self.fits_model else f"classifier:{len(self.output_names)}"

    @property
    def output_names(self) -> list[str]:
        return self.names or [
            str(number) for number in range(self.settings.get("width", self.job.model.output_width or 1))
        ]

    def listed(self, holds: NDArray[np.bool_]) -> list[str]:
        return [self.output_names[number] for number in np.flatnonzero(holds)]

    def score(self, table: Table, runner: Runner) -> Scores:
        scores, tallies, exact = Scores(), np.zeros((3, 1)), 0
        for rows, labels, outputs in self.results(table, runner):
            shares = sigmoid(runner.as_logits(outputs, are_exclusive=False))
            expected, found = labels > 0.5, shares > 0.5
            tallies = tallies + np.stack([expected & found, expected, found]).sum(1)
            exact += int((expected == found).all(1).sum())
            for row in np.flatnonzero((expected != found).any(1)).tolist():
                missed, extra = self.listed(expected[row] & ~found[row]), self.listed(found[row] & ~expected[row])
                scores.confusions.update(
                    (label, other) for label in missed or ["(none)"] for other in extra or ["(none)"]
                )
                answers = (", ".join(self.listed(each[row])) for each in (expected, found))
                scores.note(np.abs(shares[row] - labels[row]).sum(), rows.places[row], self.shown(rows, row), *answers)
        scores.metrics = {
            "micro_f1": float(f1(*tallies.sum(1))),
            "macro_f1": macro_f1(*tallies),
            "exact_match": exact / table.size,
        }
        return scores

    def answer(self, rows: Rows, runner: Runner) -> list[Answer]:
        shares = sigmoid(runner.as_logits(self.outputs(rows, runner), are_exclusive=False))
        return [
            {"labels": self.listed(row > 0.5), "scores": dict(zip(self.output_names, row.tolist(), strict=True))}
            for row in shares
        ]

    @staticmethod
    def show(answer: Answer) -> str:
        return ", ".join(answer["labels"])
