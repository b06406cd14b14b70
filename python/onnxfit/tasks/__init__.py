"""The tasks. Each is one file here with a subclass of `Task`, which is found by its `name`. See docs/tasks.md."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxfit._messages import UserError
from onnxfit.reading.job import Job
from onnxfit.reading.table import Table

from ._task import Task as Task


@functools.cache
def all_tasks() -> dict[str, type[Task]]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    members = [member for name in names for member in vars(importlib.import_module(f"{__name__}.{name}")).values()]
    # Python 3.10 takes an alias such as list[int] for a class, on which issubclass then fails.
    return {member.name: member for member in members if Task in getattr(member, "__mro__", ()) and member.name}


def allowed_tasks(job: Job) -> list[type[Task]]:
    """By --task and --loss."""
    name, loss = job.options.task, job.options.loss
    if name and name not in all_tasks():
        raise UserError(f'--task "{name}" is unknown: choose one of {", ".join(all_tasks())}')
    tasks = [all_tasks()[name]] if name else list(all_tasks().values())
    losses = dict.fromkeys(each for task in tasks for each in task.losses)
    if loss and loss not in losses:
        raise UserError(
            f"--loss must be one of {', '.join(losses)}" + (f" for --task {name}" if name else " for raw data")
        )
    return [task for task in tasks if loss in (None, *task.losses)]


def only_one(tasks: Sequence[type[Task]], place: Path) -> type[Task]:
    if len(tasks) > 1:
        raise UserError(
            f"{place}: this fits the tasks {' and '.join(task.name for task in tasks)}. Choose one with --task."
        )
    return tasks[0]


def find_task(table: Table, job: Job) -> type[Task]:
    """If none fits, the one whose complaint about the data will help most."""
    tasks = allowed_tasks(job)
    if fitting := [task for task in tasks if len(tasks) == 1 or task.fits(table, job)]:
        return only_one(fitting, table.path)
    return next((task for task in tasks if task.is_usual_for(job)), tasks[0])


def task_of_notes(notes: dict[str, Any], names: list[str], job: Job, place: Path) -> Task:
    """As it was when a file was prepared, or a model tuned."""
    try:
        # Release 0.1.0 noted only the loss.
        by_loss = {"cross-entropy": "classification", "contrastive": "embedding", "next-token": "language-model"}
        kind = notes.get("task") or by_loss.get(notes["loss"], "regression")
        if "task" not in notes and notes["loss"] == "bce":
            kind = "classification" if names else "multi-label"
        return all_tasks()[kind].from_notes(notes, names, job, place)
    except (StopIteration, LookupError, TypeError) as error:
        raise UserError(
            f"{place}: its record of how its data was prepared is damaged, or needs a newer onnxfit"
        ) from error


def task_of_tuned(job: Job) -> Task | None:
    """What onnxfit has trained the model for, unless the user asks for another task."""
    if not job.tuned_notes:
        return None
    task = task_of_notes(job.tuned_notes, job.model.tuned_names, job, job.model.path)
    return task if type(task) in allowed_tasks(job) else None


def task_of_model(job: Job) -> Task:
    """What a model can answer as it is."""
    if tuned := task_of_tuned(job):
        return tuned
    tasks = [task for task in allowed_tasks(job) if task.is_served_by(job)]
    usual = [task for task in tasks if task.is_usual_for(job)]
    if not tasks:
        raise UserError(f"{job.model.path} has no outputs for that task yet. Train it first.")
    return only_one(usual or tasks, job.model.path).untrained(job)
