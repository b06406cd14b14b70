"""From the user's files to training and held-out arrays."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import numpy as np

from .archive import Arrays
from .errors import UserError
from .labels import LabelEncoder
from .options import Options
from .recipe import Job, Recipe
from .sources import read_documents
from .table import Table
from .text import TextEncoder


def held_out_count(path: Path, examples: int, share: float) -> int:
    count = max(1, round(examples * share))
    if count >= examples:
        raise UserError(f"{path}: --holdout {share} leaves none of its {examples} examples to train on")
    return count


def hold_out(table: Table, labels: LabelEncoder | None, options: Options) -> list[Table]:
    """The rows to train on, and the others. Each class gives its share, and keeps a row for as long as any can."""
    classes = labels.class_numbers(table) if labels and labels.names else [0] * len(table.rows)
    random = np.random.default_rng(options.seed)
    members = defaultdict(list)
    for row in random.permutation(len(classes)):
        members[classes[row]].append(row)
    turns = np.empty(len(classes))
    for rows in members.values():
        turns[rows] = (np.arange(len(rows)) + random.random()) / len(rows)
        turns[rows[-1]] += 1
    order = np.argsort(turns)
    count = held_out_count(table.path, len(classes), options.holdout)
    return [table.take(sorted(order[count:])), table.take(sorted(order[:count]))]


def split_table(path: Path, job: Job, recipe: Recipe | None) -> tuple[Recipe, list[Arrays]]:
    options = job.options
    table = job.read(path)
    if recipe:
        parts = hold_out(table, recipe.labels, options) if options.holdout else [table]
    else:
        kind, columns = job.choose_columns(table)
        labels = LabelEncoder.fit(table, columns.labels, job.model, options) if columns.labels else None
        loss = labels.loss if labels else job.loss_without_labels(table, columns)
        parts = hold_out(table, labels, options) if options.holdout else [table]
        # The held-out rows must not shape the scaling.
        recipe = Recipe(loss, job.fit_inputs(kind, parts[0], columns.inputs), labels)
    if options.eval_data:
        parts.append(job.read(Path(options.eval_data)))
    return recipe, [recipe.encode(part, job) for part in parts]


def split_plain_text(path: Path, job: Job, encoder: TextEncoder) -> tuple[Recipe, list[Arrays]]:
    options, model = job.options, job.text_model
    paths = [path, Path(options.eval_data)] if options.eval_data else [path]
    parts = [encoder.windows(each, read_documents(each, options), model) for each in paths]
    if options.holdout:
        # Neighbouring windows are too alike to be on both sides, so the end is held out.
        count = held_out_count(path, len(parts[0]), options.holdout)
        parts = [parts[0][:-count], parts[0][-count:]]
    return Recipe("next-token", encoder), [model.language_arrays(part, len(part[0])) for part in parts]


def make_splits(path: Path, job: Job) -> tuple[Recipe, list[Arrays]]:
    """The training arrays, and then any held-out ones."""
    like = job.options.like
    recipe = Recipe.read(Path(like), job.options) if like else None
    if recipe is None and job.is_plain_text(path):
        return split_plain_text(path, job, TextEncoder.fit(None, [], job.text_model, job.options))
    if recipe and isinstance(recipe.inputs, TextEncoder):
        if recipe.inputs.vocabulary != job.text_model.fingerprint():
            raise UserError(f"{like} was made with another tokenizer than {job.text_model.path}. Give --tokenizer.")
        if not recipe.inputs.columns:
            return split_plain_text(path, job, recipe.inputs)
    return split_table(path, job, recipe)
