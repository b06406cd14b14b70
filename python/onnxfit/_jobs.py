"""The commands as functions. MODEL may be a file, a folder or a name on the hub, and data may be arrays or raw."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxfit import _commands, _messages, _native
from onnxfit._catalog import Catalog
from onnxfit._keywords import CommonOptions, EvalOptions, RunOptions, TrainOptions, WeightOptions
from onnxfit._options import StrPath, for_native
from onnxfit._results import Evaluation, StepReport, TrainResult
from onnxfit._shipment import names_folder
from onnxfit._signals import saving_on_signals
from onnxfit._tuning import head_of_arrays, set_up, shipping, tune
from onnxfit.reading.errors import UserError, quoted
from onnxfit.reading.folder import is_one_file, locate
from onnxfit.reading.job import Job, open_job
from onnxfit.reading.lines import read_lines
from onnxfit.reading.media import FILES_AT_ONCE, MediaEncoder
from onnxfit.reading.model import Model
from onnxfit.reading.options import DataOptions, Options
from onnxfit.reading.sources import holds_arrays
from onnxfit.reading.table import Table
from onnxfit.tasks import Task, find_task, task_of_model, task_of_tuned
from onnxfit.tasks._runner import Runner
from onnxfit.tasks._task import Answer

if TYPE_CHECKING:
    from typing_extensions import Unpack

Query = StrPath | Sequence[Any] | Mapping[str, Any]


class TaskTrainOptions(TrainOptions, DataOptions, total=False):
    pass


class TaskEvalOptions(EvalOptions, DataOptions, total=False):
    pass


class PredictOptions(CommonOptions, DataOptions, total=False):
    pass


def is_for_engine(model: StrPath, data: object, out: object, options: Mapping[str, Any]) -> bool:
    """One file and arrays need nothing of this package. The engine also explains what is no path."""
    if not isinstance(data, str | os.PathLike) or not isinstance(out, str | os.PathLike | None):
        return True
    has_data_options = any(options.get(name) is not None for name in DataOptions.__annotations__)
    models = filter(None, [model, options.get("teacher")])
    return all(map(is_one_file, models)) and holds_arrays(data) and not names_folder(out) and not has_data_options


def for_engine(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in DataOptions.__annotations__}


def job_for(
    command: str, model: StrPath, data: StrPath | None, options: Mapping[str, Any], *, alone: bool = True
) -> AbstractContextManager[Job]:
    """Divides the options between the reading and the engine."""
    given = {name: value for name, value in options.items() if value is not None}
    running = for_engine(given)
    reading = {name: value for name, value in given.items() if name not in running}
    if data is not None and holds_arrays(data):
        for name in reading.keys() - {"task"}:
            raise UserError(f"--{name.replace('_', '-')} is for raw data, but {data} has arrays")
    else:
        if running.get("loss") == "distill" and "teacher" in running:
            del running["loss"]  # The task knows which loss its labels take, if there are any.
        reading |= {
            "labels": running.pop("labels", ()),
            "seed": int(running.get("seed", 0)),
            "loss": running.get("loss"),
        }
    reading["eval_data"] = running.pop("eval_data", None)
    for_native(command, model, running)
    return open_job(
        model,
        Options(**reading, notice=_messages.notice if _native.rank() == 0 else lambda message: None),
        running,
        alone=alone,
    )


@contextmanager
def one_file(model: StrPath) -> Iterator[StrPath]:
    if is_one_file(model):
        yield model
        return
    with tempfile.TemporaryDirectory(prefix="onnxfit-") as scratch:
        yield locate(model, alone=True).as_one_file(Path(scratch))


def train(
    model: StrPath,
    data: StrPath,
    out: StrPath | None = None,
    *,
    eval_data: StrPath | None = None,
    on_step: Callable[[StepReport], object] | None = None,
    progress: bool = False,
    **options: Unpack[TaskTrainOptions],
) -> TrainResult:
    """Fine-tunes a model and writes `out`, `adapter_out` or both. `on_step` and `progress` are as for `Model.fit`."""
    if is_for_engine(model, data, out, options):
        return _commands.train(
            model, data, out, eval_data=eval_data, on_step=on_step, progress=progress, **for_engine(options)
        )
    with (
        saving_on_signals(),
        job_for("train", model, data, {**options, "eval_data": eval_data}, alone=not names_folder(out)) as job,
    ):
        if progress and _native.rank() == 0:
            job.options.notice = _messages.tell
        return tune(job, data, out, on_step, progress)


def plan(
    model: StrPath,
    data: StrPath,
    out: StrPath | None = None,
    *,
    eval_data: StrPath | None = None,
    **options: Unpack[TaskTrainOptions],
) -> dict[str, Any]:
    """The memory, collectives and layouts of `train` with the same options, as `onnxfit plan --json` gives them."""
    if is_for_engine(model, data, out, options):
        return _commands.plan(model, data, out, eval_data=eval_data, **for_engine(options))
    with job_for("train", model, data, {**options, "eval_data": eval_data}) as job:
        setup = set_up(job, data)
        return _commands.plan(job.model.path, setup.data, **setup.options)


def with_adapter(job: Job) -> Job:
    """An adapter's head and labels are known once it is in the model."""
    if "adapter" not in job.running:
        return job
    _commands.merge(
        job.model.path, job.running["adapter"], merged := job.scratch / "adapted.onnx", plugin=job.model.plugin
    )
    running = {name: value for name, value in job.running.items() if name != "adapter"}
    return Job(Model(merged, job.model.folder, job.model.plugin), job.options, running, job.scratch)


def runner_for(task: Task) -> Runner:
    own = {"loss": task.loss} if task.head else task.options()
    return task.runner(task.job.model.path, own | task.job.running)


def mean_loss(task: Task, table: Table, runner: Runner) -> Evaluation:
    if not isinstance(task.inputs, MediaEncoder):
        return runner.evaluate(task.examples(table), task.loss)
    options: dict[str, Any] = {"batch_size": task.recipe.batch_size} | runner.options_for(task.loss)
    with closing(Catalog(task, table, options["batch_size"])) as catalog:
        return _commands.evaluate(runner.path, _commands.Decoded(str(table.path), catalog), **options)


def evaluate(model: StrPath, data: StrPath, **options: Unpack[TaskEvalOptions]) -> Evaluation:
    """Measures a model's loss and accuracy, and on raw data its task's metrics."""
    if is_for_engine(model, data, None, options):
        return _commands.evaluate(model, data, **for_engine(options))
    with job_for("eval", model, data, options) as job:
        if holds_arrays(data):
            return _commands.evaluate(job.model.path, data, **job.running)
        job = with_adapter(job)
        table = job.read(Path(data))
        if task := task_of_tuned(job):
            task.adapt(table, needs_labels=True)
        else:
            task = find_task(table, job).for_data(table, job)
            if task.head:
                raise UserError(
                    f"{job.model.folder.shown} has no outputs for the labels of {data}. Train it on them first."
                )
            task.calibrate(table)
        table, runner = task.rows_of(table), runner_for(task)
        scores = task.score(table, runner)
        metrics = {name: float(value) for name, value in scores.metrics.items()}
        result = mean_loss(task, table, runner) if scores.loss is None else Evaluation(scores.loss, None, 0)
        return replace(result, accuracy=metrics.pop("accuracy", result.accuracy), examples=table.size, metrics=metrics)


def table_of(queries: Iterable[Query], columns: list[str]) -> Table:
    """A mapping names its columns itself."""
    listed = list(queries)
    if listed and isinstance(listed[0], Mapping):
        columns = list(dict.fromkeys(name for query in listed if isinstance(query, Mapping) for name in query))

    def row_of(query: Query) -> list[Any]:
        if isinstance(query, Mapping):
            return [query.get(name) for name in columns]
        return list(query) if columns[1:] and isinstance(query, Iterable) and not isinstance(query, str) else [query]

    rows = list(map(row_of, listed))
    for number, row in enumerate(rows, 1):
        if len(row) != len(columns):
            raise UserError(f"input {number}: this model takes {len(columns)} values for each: {quoted(columns)}")
    return Table(Path("the inputs"), columns, lambda: enumerate(rows, 1), "number")


@contextmanager
def answering(model: StrPath, data: StrPath | None, options: Mapping[str, Any]) -> Iterator[Task]:
    if data is not None and holds_arrays(data) and os.path.exists(data):
        raise UserError(f"{data} has arrays. For a model's outputs on those, use `onnxfit run`.")
    with job_for("run", model, None, options) as job:
        job.options.notice = lambda message: None
        yield task_of_model(with_adapter(job))


def answers(task: Task, queries: Iterable[Query] | None, data: StrPath | None) -> Iterator[Answer]:
    job = task.job
    if data is None:
        table = table_of(queries or (), task.query_columns)
    elif job.takes_text and Path(data).suffix == ".txt":
        table = replace(
            table_of(
                [line.rstrip("\n") for line in read_lines(Path(data), job.options.encoding) if line.strip()],
                task.query_columns,
            ),
            path=Path(data),
        )
    else:
        table = job.read(Path(data))
    if table.names == task.query_columns:
        task.inputs.columns = table.names
    else:
        task.adapt(table, needs_labels=False)
    runner = runner_for(task)
    for rows in replace(table, part_size=FILES_AT_ONCE if isinstance(task.inputs, MediaEncoder) else 256).parts():
        yield from task.answer(rows, runner)


def predict(
    model: StrPath,
    inputs: Query | Iterable[Query] | None = None,
    *,
    data: StrPath | None = None,
    **options: Unpack[PredictOptions],
) -> list[Answer]:
    """An answer for each of `inputs`, or for each row of the file `data`, as `onnxfit predict --json` gives them.

    An input is a text or a file's path, a tuple for a pair or a row, or a dict by column.
    """
    if (inputs is None) == (data is None):
        raise TypeError("give either `inputs` or `data`")
    with answering(model, data, options) as task:
        return list(answers(task, [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else inputs, data))


def run(model: StrPath, data: StrPath, out: StrPath, **options: Unpack[RunOptions]) -> None:
    """Writes a model's outputs on arrays to `out`, an .npz file."""
    with one_file(model) as path:
        _commands.run(path, data, out, **options)


def merge(model: StrPath, adapter: StrPath, out: StrPath, *, plugin: Sequence[StrPath] | None = None) -> None:
    """Writes the model with a LoRA adapter merged into it."""
    if is_one_file(model) and not names_folder(out):
        return _commands.merge(model, adapter, out, plugin=plugin)
    with (
        open_job(model, Options(), {"plugin": plugin}, alone=not names_folder(out)) as job,
        shipping(out, job.model) as shipment,
    ):
        _commands.merge(job.model.path, adapter, shipment.tuned if shipment else out, plugin=plugin)
        if shipment and _native.rank() == 0:
            shipment.finish(None if shipment.has_several_files else head_of_arrays(job, shipment.tuned))
    return None


def inspect(model: StrPath, **options: Unpack[WeightOptions]) -> dict[str, Any]:
    """The inputs, the outputs, and what would train and why, as `onnxfit inspect --json` gives them."""
    with one_file(model) as path:
        return _commands.inspect(path, **options)
