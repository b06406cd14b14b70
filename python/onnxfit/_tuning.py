"""Training from a model's folder and raw data, to a folder that ships."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from onnxfit import _commands, _native
from onnxfit._catalog import Catalog
from onnxfit._findings import add_findings
from onnxfit._options import StrPath, as_flags
from onnxfit._results import StepReport, TrainResult
from onnxfit._shipment import Shipment, names_folder
from onnxfit._splits import Splits, options_for, split
from onnxfit.reading.archive import count_examples, read_notes
from onnxfit.reading.errors import UserError
from onnxfit.reading.folder import is_one_file, locate
from onnxfit.reading.job import Job
from onnxfit.reading.media import IMAGE, MediaEncoder
from onnxfit.reading.model import Model
from onnxfit.reading.sources import holds_arrays
from onnxfit.reading.table import Table
from onnxfit.tasks import Task, allowed_tasks, task_of_notes
from onnxfit.tasks._defaults import MOST_HELD_OUT
from onnxfit.tasks._scores import Scores
from onnxfit.tasks._task import describe_head

FURTHER_OUTPUTS = ("adapter_out", "log", "report", "trace", "tensorboard")


@dataclass
class Setup:
    """What the engine is to be given."""

    data: StrPath
    options: dict[str, Any]  # With `eval_data`.
    splits: Splits | None = None  # If the data was raw.


def decoded(splits: Splits, data: StrPath) -> list[StrPath]:
    """The training and the held-out data, as files that are decoded while the engine trains."""
    task, job = splits.task, splits.task.job
    recipe, kinds = task.recipe_for_model(), job.options.augmentations
    if kinds and task.media.medium != IMAGE:
        raise UserError("--augment is for images")
    if kinds is None:
        # The results of a frozen part can only be kept for images that stay the same.
        is_whole = task.media.medium == IMAGE and not job.running.keys() & {"freeze", "train"}
        kinds = list(recipe.augmentations) if is_whole else []
    if kinds:
        job.options.notice(f"Augmentation: {','.join(kinds)} (--augment).")
    names = [str(data), str(job.options.eval_data or "")]
    names[1] = names[1] if names[1] not in ("", names[0]) else f"{data} (held out)"
    size = recipe.batch_size_for(job.running)
    return [
        _commands.Decoded(name, job.resources.enter_context(closing(Catalog(task, table, size, own))))
        for name, table, own in zip(names, splits.tables, (kinds, []), strict=False)
    ]


def set_up(job: Job, data: StrPath) -> Setup:
    options, given = job.options, dict(job.running)
    if "teacher" in given and not is_one_file(given["teacher"]):
        (job.scratch / "teacher").mkdir()
        given["teacher"] = locate(given["teacher"], alone=True).as_one_file(job.scratch / "teacher")
    if holds_arrays(data):
        setup = Setup(data, given | {"eval_data": options.eval_data})
        if not options.task:
            return setup
        names, notes = read_notes(Path(data))
        task = task_of_notes(notes, names, job, Path(data))
        if type(task) not in allowed_tasks(job):
            raise UserError(f"{data} was prepared for --task {task.name}")
        counts = [count_examples(Path(path)) for path in (data, options.eval_data) if path]
    else:
        if options.eval_data and holds_arrays(options.eval_data):
            raise UserError(f"{options.eval_data} has arrays, but {data} is raw. Give both in one form.")
        splits = split(Path(data), job, is_for_training=True)
        task = splits.task
        if job.follows_teacher_alone(splits.training):
            given["loss"] = "distill"
        if isinstance(task.inputs, MediaEncoder):
            sources, counts = decoded(splits, data), [table.size for table in splits.tables]
        else:
            paths = [job.scratch / "training.npz", job.scratch / "held-out.npz"][: len(splits.tables)]
            job.stand_ins |= dict(zip(map(str, paths), map(str, (data, options.eval_data or data)), strict=False))
            sources, counts = list(paths), splits.write(paths)
        setup = Setup(sources[0], given | {"eval_data": sources[1] if sources[1:] else None}, splits)
        if not options.eval_data:
            options.notice(
                f"{counts[1]} examples are held out (--holdout)."
                if counts[1:]
                else "No examples are held out (--holdout)."
            )
    chosen = options_for(task, given, counts)
    options.notice(f"Chosen: {shlex.join(as_flags(chosen))}")
    return replace(setup, options=setup.options | chosen)


@contextmanager
def shipping(out: StrPath | None, model: Model) -> Iterator[Shipment | None]:
    """None unless `out` is a folder."""
    if out is None or not names_folder(out):
        if out is not None and model.folder.files[1:]:
            raise UserError(
                f"{model.folder.main} is one of several files that have its weights. "
                "Give --out a folder, such as tuned/."
            )
        yield None
        return
    shipment = Shipment(out, model)
    if _native.rank() == 0:
        shipment.begin()
    try:
        yield shipment
    except BaseException:
        if _native.rank() == 0:
            shipment.abandon()
        raise


def head_of_arrays(job: Job, tuned: Path) -> Callable[[dict[str, Any]], None] | None:
    """What config.json must say of a model that arrays or an adapter have given another last layer."""
    model = Model(tuned, job.model.folder, job.model.plugin)
    if (
        model.output.shape == job.model.output.shape
        and model.tuned_names == job.model.tuned_names
        and not job.running.get("head")
    ):
        return None
    if model.finds_spans:
        return partial(describe_head, kind="QuestionAnswering", names=[])
    width, names = model.output.shape[-1] or 1, model.tuned_names
    kind = (
        "ImageClassification"
        if not job.takes_text
        else "SequenceClassification"
        if model.output_width
        else "TokenClassification"
    )
    return partial(
        describe_head, kind=kind, names=names[-width:] if len(names) >= width else list(map(str, range(width)))
    )


def scored_part(splits: Splits) -> tuple[Table, str]:
    if splits.held_out:
        return splits.held_out, "the held-out data"
    return splits.training.thinned_to(MOST_HELD_OUT), "the training data"


def score(task: Task, table: Table, path: Path, options: dict[str, Any], *, has_new_head: bool) -> Scores:
    return task.score(table, task.runner(path, options, has_new_head=has_new_head))


def tune(
    job: Job, data: StrPath, out: StrPath | None, on_step: Callable[[StepReport], object] | None, progress: bool
) -> TrainResult:
    if out is None and "adapter_out" not in job.running:
        raise UserError("--out is missing: give a folder for the tuned model, such as tuned/")
    with shipping(out, job.model) as shipment:
        setup = set_up(job, data)
        options, splits = setup.options, setup.splits
        has_new_head = bool(options.get("head") or (splits and splits.task.head))
        if shipment:
            options |= {name: shipment.inside(options[name]) for name in FURTHER_OUTPUTS if options.get(name)}
            if options.get("checkpoint") and shipment.inside(options["checkpoint"]) != str(options["checkpoint"]):
                raise UserError(f"{out} is replaced as a whole, so --checkpoint must lie outside it")
            if has_new_head and shipment.has_several_files:
                raise UserError(
                    f"{job.model.folder.main} is one of several files, which cannot all get a new head. "
                    "Give --out an .onnx file."
                )
        tuned = shipment.tuned if shipment else out
        # A Model lives in one process, so a launched job has only the engine's figures.
        can_score = splits and not _native.is_launched() and not job.follows_teacher_alone(splits.training)
        scored = scored_part(splits) if splits and can_score else None
        if splits and scored:
            before = score(splits.task, scored[0], job.model.path, options, has_new_head=has_new_head)
            job.options.notice(f"Before, on {scored[1]}: {describe_metrics(before.metrics)}")
        result = _commands.train(job.model.path, setup.data, tuned, on_step=on_step, progress=progress, **options)
        if _native.rank() != 0:
            return result
        try:
            if splits and scored:
                # The head is now part of the file or the adapter, and reads the features itself.
                settled = {"head": None, "adapter": None if tuned else options["adapter_out"]}
                settled |= {"pool": None, "model_output": None} if has_new_head else {}
                after = score(
                    splits.task, scored[0], Path(tuned or job.model.path), options | settled, has_new_head=has_new_head
                )
                result.before, result.after = (
                    {name: float(value) for name, value in each.metrics.items()} for each in (before, after)
                )
                if options.get("report"):
                    paths = job.stand_ins | {str(tuned): str(out)}
                    add_findings(
                        Path(options["report"]), before, after, data=scored[1], unit=scored[0].unit, paths=paths
                    )
        finally:
            # The weights are good, whatever has happened to their scores.
            if shipment:
                configure = splits.task.configure if splits and has_new_head else None
                shipment.finish(
                    configure if splits or shipment.has_several_files else head_of_arrays(job, shipment.tuned),
                    job.text_model.path if job.options.tokenizer else None,
                )
    return result


def describe_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
