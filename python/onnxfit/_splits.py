"""From the user's files to a task, and to its training and held-out data."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxfit.reading.archive import read_notes, write_archive
from onnxfit.reading.errors import UserError
from onnxfit.reading.job import Job
from onnxfit.reading.table import Table
from onnxfit.reading.text import TextEncoder
from onnxfit.tasks import Task, find_task, task_of_model, task_of_notes
from onnxfit.tasks._defaults import defaults_for, held_out_count


@dataclass
class Splits:
    task: Task
    training: Table
    held_out: Table | None

    @property
    def tables(self) -> list[Table]:
        return [self.training, *filter(None, [self.held_out])]

    def describe(self) -> None:
        for line in (f"Task: {self.task.name}.", *self.task.describe()):
            self.task.job.options.notice(line)

    def write(self, paths: list[Path]) -> list[int]:
        """Returns the numbers of examples."""
        task, counts = self.task, []
        cut: Counter[tuple[Path, int]] = Counter()
        for path, table in zip(paths, self.tables, strict=True):
            counts.append(write_archive(path, task.examples(table), task.names, task.notes()))
            if isinstance(task.inputs, TextEncoder) and task.inputs.cut:
                # A held-out share comes from the same file.
                cut[table.path, task.inputs.max_length] += task.inputs.cut
                task.inputs.cut = 0
        for (source, length), count in cut.items():
            task.job.options.notice(f"{source}: {count} of its texts are cut to {length} tokens (--max-length).")
        return counts


def options_for(task: Task, given: dict[str, Any], counts: list[int]) -> dict[str, Any]:
    """The options of `train` that the task chooses, since the user has not."""
    needed = {name: value for name, value in task.options().items() if value and name not in given}
    if "adapter" in given:
        needed.pop("head", None)  # An adapter brings its own.
    return needed | defaults_for(
        task.recipe_for_model(),
        task.job.model,
        given | needed,
        examples=counts[0],
        held_out=sum(counts[1:]),
        is_text=task.job.takes_text,
        writes=task.job.writes,
    )


def split(path: Path, job: Job, *, is_for_training: bool = False) -> Splits:
    """For training at once, rows are held out and features are scaled unasked."""
    options = job.options
    table = job.read(path)
    if options.like:
        names, notes = read_notes(Path(options.like))
        task = task_of_notes(notes, names, job, Path(options.like))
    elif job.follows_teacher_alone(table):
        task = task_of_model(job)
        task.adapt(table, needs_labels=False)
        held_out = job.read(Path(options.eval_data)) if options.eval_data else None
        return Splits(task, table, held_out)
    else:
        task = find_task(table, job).for_data(table, job)
    table = task.rows_of(table)
    held_out = None
    if options.eval_data:
        held_out = task.rows_of(job.read(Path(options.eval_data)))
    elif options.holdout or (options.holdout is None and is_for_training):
        count = (
            max(1, round(table.size * options.holdout)) if options.holdout else held_out_count(table.size, task.classes)
        )
        if count >= table.size:
            raise UserError(f"{path}: --holdout {options.holdout} leaves none of its {table.size} examples to train on")
        if count:
            apart = task.held_out(table, count)
            table, held_out = table.where(~apart), table.where(apart)
    if not options.like:
        task.calibrate(table, may_standardize=is_for_training)
    splits = Splits(task, table, held_out)
    for each in splits.tables:
        task.check(each)
    splits.describe()
    return splits
