"""Whether a model of tables should scale its features, and its amounts, where the user has not said."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from onnxfit.reading.features import NumberEncoder
from onnxfit.reading.table import Table

if TYPE_CHECKING:
    from ._labelled import Labelled

CLEARLY_BETTER = 0.5
ROWS_TO_TRY = 500


def is_tame(mean: list[float], std: list[float]) -> bool:
    return all(abs(centre) <= 2 and 0.1 <= spread <= 3 for centre, spread in zip(mean, std, strict=True))


def with_scaled_amounts(task: Labelled, encoder: NumberEncoder, table: Table) -> list[NumberEncoder]:
    """Nothing unless the model's own output gives amounts that are far from 0 and 1."""
    model = task.job.model
    if (
        task.problem_type != "regression"
        or task.head
        or model.output.name != model.outputs[0].name
        or model.output.dtype != "float32"
    ):
        return []
    amounts = np.concatenate([task.amounts(rows) for rows in table.parts()]).astype(float)
    output = {"mean": amounts.mean(0).tolist(), "std": np.where(amounts.std(0) > 0, amounts.std(0), 1).tolist()}
    return [] if is_tame(**output) else [encoder.with_output(output, model)]


def with_best_scaling(task: Labelled, table: Table) -> NumberEncoder:
    """Everything is scaled, unless the model clearly does better without, as it would if it had learned that way."""
    job, columns = task.job, task.inputs.columns

    def fit(*, standardize: bool) -> NumberEncoder:
        options = replace(job.options, standardize=standardize)
        if not standardize:
            options.notice = lambda message: None
        return NumberEncoder.fit(table, columns, job.model, job.numbers_of(table), options)

    def loss_with(encoder: NumberEncoder) -> float:
        trial = replace(task, inputs=encoder)
        some = table.thinned_to(ROWS_TO_TRY)
        return trial.runner(job.model.path, job.running).evaluate(trial.examples(some), task.loss).loss

    scaled = fit(standardize=True)
    is_needless = all(is_tame(part["mean"], part["std"]) for part in scaled.parts if "std" in part)
    candidates = [scaled] if job.options.standardize else [fit(standardize=False), *[scaled] * (not is_needless)]
    if task.head or job.running.keys() & {"head", "model_output", "adapter"}:
        return candidates[0] if job.model.has_learned else candidates[-1]
    candidates += with_scaled_amounts(task, candidates[-1], table)
    if len(candidates) == 1:
        return candidates[0]
    losses = [loss_with(each) / CLEARLY_BETTER for each in candidates[:-1]] + [loss_with(candidates[-1])]
    return candidates[int(np.argmin(losses))]
