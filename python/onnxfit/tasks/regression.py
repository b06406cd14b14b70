"""One or several amounts for each example."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxfit.reading.errors import quoted
from onnxfit.reading.job import Job
from onnxfit.reading.table import Rows, Table

from ._defaults import Recipe
from ._labelled import Labelled, kinds_of_labels
from ._runner import Runner
from ._scores import Scores, pearson, spearman
from ._task import Answer


class Regression(Labelled):
    name = "regression"
    losses = ("mse", "l1", "huber")
    problem_type = "regression"
    recipe = Recipe(lr=1e-4, epochs=4, batch_size=32, least_steps=250)

    @classmethod
    def fits(cls, table: Table, job: Job) -> bool:
        return "amounts" in kinds_of_labels(table, job)

    @classmethod
    def is_served_by(cls, job: Job) -> bool:
        return bool(job.model.output_width)

    @classmethod
    def is_usual_for(cls, job: Job) -> bool:
        return (
            cls.is_served_by(job) and job.model.folder.settings("config.json").get("problem_type") == cls.problem_type
        )

    def learn(self, table: Table) -> None:
        self.settings["width"] = self.amounts(table.start).shape[1]
        self.fits_model = self.job.model.output_width == self.settings["width"]

    def encode_labels(self, rows: Rows) -> NDArray[Any]:
        return self.amounts(rows)

    def describe(self) -> list[str]:
        return [*super().describe(), f"Labels: {quoted(self.labels)}, as amounts for --loss {self.loss}."]

    @property
    def head(self) -> str | None:
        return None if self.fits_model else f"regressor:{len(self.output_names)}"

    @property
    def output_names(self) -> list[str]:
        width = self.settings.get("width", len(self.labels))
        return self.labels if len(self.labels) == width else [str(number) for number in range(width)]

    def score(self, table: Table, runner: Runner) -> Scores:
        scores, parts = Scores(), []
        for rows, labels, outputs in self.results(table, runner):
            parts.append(np.stack([labels, outputs]))
            for row, miss in enumerate(np.abs(labels - outputs).sum(1)):
                amounts = (self.show({"values": each[row]}) for each in (labels, outputs))
                scores.note(miss, rows.places[row], self.shown(rows, row), *amounts)
        expected, found = np.concatenate(parts, 1).astype(float)
        scores.metrics = {"mae": np.abs(found - expected).mean(), "rmse": np.sqrt(np.square(found - expected).mean())}
        for metric in (pearson, spearman):
            scores.metrics[metric.__name__] = float(np.mean(list(map(metric, expected.T, found.T))))
        return scores

    def answer(self, rows: Rows, runner: Runner) -> list[Answer]:
        return [{"score": row[0]} if len(row) == 1 else {"values": row} for row in self.outputs(rows, runner).tolist()]

    @staticmethod
    def show(answer: Answer) -> str:
        return " ".join(f"{value:.6g}" for value in np.ravel(next(iter(answer.values()))))
