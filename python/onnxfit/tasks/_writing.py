"""What the tasks have in common whose model writes text."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from onnxfit.reading.table import Rows, Table

from ._runner import Runner
from ._scores import Scores
from ._task import Task

LARGEST_EXPONENT = 700


def scores_of_tokens(terms: dict[str, NDArray[Any]]) -> Scores:
    sums = {name: float(each.sum(dtype=float)) for name, each in terms.items()}
    loss = sums["loss_sum"] / max(sums["count"], 1)
    return Scores(
        {"perplexity": math.exp(min(loss, LARGEST_EXPONENT)), "accuracy": sums["correct"] / max(sums["count"], 1)},
        loss=loss,
    )


class Writing(Task):
    """Each row is one example."""

    usual_length = 2048
    has_answers: ClassVar[bool] = True

    @abstractmethod
    def shown(self, rows: Rows) -> Iterator[tuple[str, str]]:
        """What each row gives, and what it expects."""

    def note_worst(self, scores: Scores, table: Table, losses: NDArray[Any], unit: str) -> None:
        remaining = iter(losses.tolist())
        for rows in table.parts():
            for place, (given, expected), loss in zip(rows.places, self.shown(rows), remaining, strict=False):
                scores.note(loss, place, given, expected, f"{unit} {loss:.3g}")

    def score(self, table: Table, runner: Runner) -> Scores:
        """Nothing is generated: greedy decoding gives a text just if each of its tokens is the likeliest."""
        terms = runner.evaluate_each(self.examples(table), self.loss)
        scores = scores_of_tokens(terms)
        if self.has_answers:
            scores.metrics["exact_match"] = float(np.mean(terms["correct"] == terms["count"]))
        self.note_worst(scores, table, terms["loss_sum"] / np.maximum(terms["count"], 1), "loss")
        return scores
