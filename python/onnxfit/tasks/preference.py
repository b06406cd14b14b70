"""Preferring a chosen answer to a rejected one, by DPO. The reference is the model as it is given."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxfit.reading.columns import ColumnChooser, Columns
from onnxfit.reading.examples import Examples
from onnxfit.reading.job import Job
from onnxfit.reading.table import Rows, Table

from ._conversations import PROMPTS, Conversing, Turns
from ._defaults import Recipe
from ._runner import Runner
from ._scores import Scores
from ._writing import scores_of_tokens


class Preference(Conversing):
    name = "preference"
    losses = ("dpo",)
    recipe = Recipe(lr=1e-5, lora_lr=1e-4, epochs=1, batch_size=8)

    @classmethod
    def fits(cls, table: Table, job: Job) -> bool:
        return job.writes and table.has("chosen", "rejected")

    @classmethod
    def is_served_by(cls, job: Job) -> bool:
        return job.writes

    @classmethod
    def is_usual_for(cls, job: Job) -> bool:
        return False

    @classmethod
    def choose(cls, chooser: ColumnChooser, job: Job) -> Columns:
        """Without a prompt, the answers are whole conversations."""
        answers = (
            chooser.labels if len(chooser.labels) == 2 else chooser.take("chosen", "rejected", flag="--labels, twice")
        )
        prompt = chooser.take(job.options.text, flag="--text") or chooser.take(
            *chooser.named((*PROMPTS[3:], ("input",)))
        )
        return Columns(prompt + chooser.take(*chooser.named([("system",)])), answers)

    def held_out_by(self) -> str:
        return (self.inputs.columns or self.labels)[0]

    def conversations_in(self, rows: Rows, row: int) -> tuple[list[Turns], int]:
        """Both, with the first turn in which they differ."""
        prompt = self.prompt_in(rows, row)
        answers = [self.turns_in(rows, row, column, "assistant") for column in self.labels]
        both = [self.with_system(turns if turns[0]["role"] != "assistant" else prompt + turns) for turns in answers]
        if both[0] == both[1]:
            raise rows.fault(row, self.labels[1], "it is the same as the chosen answer. Correct it, or remove the row.")
        if both[0][0]["role"] == "assistant":
            raise rows.fault(row, self.labels[0], "it has no prompt. Add a column of prompts, or name it with --text.")
        return both, len(list(takewhile(lambda pair: pair[0] == pair[1], zip(*both, strict=False))))

    def side(self, rows: Rows, which: int) -> Examples:
        pairs = (self.conversations_in(rows, row) for row in range(len(rows)))
        ids, labels = zip(
            *(self.tokenize(both[which], rows, row, first) for row, (both, first) in enumerate(pairs)), strict=True
        )
        return self.text_model.with_labels(ids, labels)

    def encode(self, rows: Rows) -> Examples:
        return self.side(rows, 0) | {f"{name}_pair": array for name, array in self.side(rows, 1).items()}

    def terms(self, table: Table, runner: Runner) -> list[dict[str, NDArray[Any]]]:
        """Of the chosen answers and of the rejected ones."""
        cut = self.text.cut
        terms = [
            runner.evaluate_each((self.side(rows, which) for rows in table.parts()), "next-token") for which in (0, 1)
        ]
        self.text.cut = cut
        return terms

    def examples(self, table: Table) -> Iterator[Examples]:
        self.job.options.notice(f"{table.path}: finding how likely the model makes each answer before tuning.")
        runner = Runner(self.job, self.job.model.path, self.job.running)
        reference = -np.stack([terms["loss_sum"] for terms in self.terms(table, runner)], 1)
        for rows in table.parts():
            own, reference = np.split(reference, [len(rows)])
            yield self.encode(rows) | {"reference": own}

    def shown(self, rows: Rows) -> Iterator[tuple[str, str]]:
        for row in range(len(rows)):
            (chosen, _), first = self.conversations_in(rows, row)
            yield chosen[first - 1]["content"], chosen[-1]["content"]

    def score(self, table: Table, runner: Runner) -> Scores:
        """A tuned model no longer has its reference, so these go by the answers' own log-probabilities."""
        chosen, rejected = self.terms(table, runner)
        margins = rejected["loss_sum"] - chosen["loss_sum"]
        scores = scores_of_tokens(chosen)
        scores.metrics = {
            "accuracy": float(np.mean(margins > 0)),
            "margin": float(margins.mean()),
            "perplexity": scores.metrics["perplexity"],
        }
        self.note_worst(scores, table, -margins, "the rejected leads by")
        return scores
