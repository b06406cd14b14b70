"""A score for how well a passage answers a query, from a model that reads both at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxfit.reading.columns import ColumnChooser, Columns
from onnxfit.reading.errors import UserError
from onnxfit.reading.job import Job
from onnxfit.reading.table import Row, Rows, Table, is_blank

from ._defaults import Recipe
from ._labelled import Labelled
from ._runner import Runner
from ._scores import Scores, rank_of_best, ranking_metrics, sigmoid, spearman
from ._task import Answer, describe_head


class Reranking(Labelled):
    name = "reranking"
    losses = ("bce", "mse", "l1")
    recipe = Recipe(lr=5e-5, epochs=2, batch_size=16, dropout=0.1)
    usual_columns = ("query", "passage")

    @classmethod
    def fits(cls, table: Table, job: Job) -> bool:
        return cls.is_served_by(job) and job.chooser(table).has_pair()

    @classmethod
    def is_served_by(cls, job: Job) -> bool:
        return job.reads and job.model.output_width == 1

    @classmethod
    def is_usual_for(cls, job: Job) -> bool:
        return cls.is_served_by(job) and "problem_type" not in job.model.folder.settings("config.json")

    @classmethod
    def choose(cls, chooser: ColumnChooser, job: Job) -> Columns:
        """The labels are a column of scores, or else those of the negatives."""
        pair = chooser.pair()
        if negatives := chooser.negatives():
            return Columns(pair, negatives)
        if not chooser.labels and not chooser.free:
            raise UserError(
                f"{chooser.table.path}: a reranker also needs bad passages. "
                "Add a column of labels, or one of negatives."
            )
        return chooser.finish(pair, chooser.free)

    def has_negatives(self, table: Table) -> bool:
        return bool(self.job.chooser(table).negatives())

    def rows_of(self, table: Table) -> Table:
        """A row for each passage."""
        if not self.has_negatives(table):
            return table
        query, positive, *negatives = map(table.index, (*self.inputs.columns, *self.labels))

        def read() -> Iterator[Row]:
            for place, cells in table.read():
                yield place, (cells[query], cells[positive], 1)
                for cell in (cells[index] for index in negatives if not is_blank(cells[index])):
                    yield from (
                        (place, (cells[query], text, 0)) for text in (cell if isinstance(cell, list) else [cell])
                    )

        return replace(table, names=[*self.inputs.columns, self.labels[0]], read=read)

    def learn(self, table: Table) -> None:
        self.fits_model = self.job.model.output_width == 1
        labels = np.concatenate([self.encode_labels(rows) for rows in self.rows_of(table).parts()])
        self.loss = self.job.options.loss or ("bce" if labels.min() >= 0 and labels.max() <= 1 else "mse")

    def encode_labels(self, rows: Rows) -> NDArray[Any]:
        return self.job.numbers_of(rows.table).column(rows, self.labels[0]).astype(np.float32)

    @property
    def head(self) -> str | None:
        return None if self.fits_model else "classifier:1"

    def configure(self, config: dict[str, Any]) -> None:
        describe_head(config, "SequenceClassification", ["relevance"])

    def score(self, table: Table, runner: Runner) -> Scores:
        scores, queries = Scores(), defaultdict(list)
        for rows, labels, outputs in self.results(table, runner):
            found = self.in_terms_of_labels(outputs, runner)
            for row, query in enumerate(rows.strings(self.inputs.columns[0])):
                queries[query].append((labels[row, 0], outputs[row, 0], found[row]))
                scores.note(
                    abs(labels[row, 0] - found[row]),
                    rows.places[row],
                    self.shown(rows, row),
                    f"{labels[row, 0]:g}",
                    f"{found[row]:.3g}",
                )
        groups = [np.array(group).T for group in queries.values()]
        ranks = [rank_of_best(own, labels == labels.max()) for labels, own, _ in groups if np.ptp(labels) > 0]
        labels, outputs, found = np.concatenate(groups, 1)
        scores.metrics = ranking_metrics(ranks) | {"spearman": spearman(labels, outputs)}
        if self.loss == "bce":
            scores.metrics["accuracy"] = float(np.mean((labels > 0.5) == (found > 0.5)))
        return scores

    def in_terms_of_labels(self, outputs: NDArray[Any], runner: Runner) -> NDArray[Any]:
        return (sigmoid(runner.as_logits(outputs, are_exclusive=False)) if self.loss == "bce" else outputs).ravel()

    def answer(self, rows: Rows, runner: Runner) -> list[Answer]:
        return [{"score": score} for score in self.in_terms_of_labels(self.outputs(rows, runner), runner).tolist()]

    @staticmethod
    def show(answer: Answer) -> str:
        return f"{answer['score']:.6g}"
