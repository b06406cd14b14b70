"""Turns tables, text, images and sound into data files for `onnxfit train`. See docs/data.md."""

from __future__ import annotations

import os
import shlex
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from onnxfit._messages import UserError
from onnxfit._options import as_flags
from onnxfit._splits import Splits, options_for, split
from onnxfit.reading.archive import partial_file
from onnxfit.reading.job import open_job
from onnxfit.reading.options import AnyPath, Options, PrepareOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Prepared", "UserError", "prepare"]


@dataclass(frozen=True)
class Prepared:
    """The first four are `train`'s options of the same names."""

    data: Path
    eval_data: Path | None
    loss: str
    head: str | None  # None if the model's own last layer fits the labels.
    label_names: list[str]  # By class number.
    command: str  # What to run next.


def check_outputs(outputs: list[Path], inputs: list[AnyPath | None]) -> None:
    others = [Path(path) for path in inputs if path]
    for path in outputs:
        if path.exists() and not path.is_file():
            raise UserError(f'cannot write "{path}": it is a folder or a device. Give the path of a file.')
        for other in others:
            if os.path.realpath(path) == os.path.realpath(other):
                raise UserError(f"writing {path} would overwrite {other}. Choose another path.")
        if path.suffix != ".npz":
            raise UserError(f"{path}: the result is an .npz file. Give a name that ends in .npz.")
        others.append(path)


def next_command(model: AnyPath, splits: Splits, outputs: list[Path], counts: list[int]) -> str:
    task, job = splits.task, splits.task.job
    # A model that cannot give these classes yet is not the one to test.
    is_ready = not task.names or task.fits_model or job.model.tuned_names == task.names
    tested = [model if is_ready else "tuned.onnx", "--data", outputs[0]]
    words: list[object]
    if task.lacks_labels(splits.training):
        words = ["run", *tested, "--batch-size", "32", "--out", "outputs.npz"]
    elif job.options.like and len(outputs) == 1:
        words = ["eval", *tested, *as_flags(task.options() | {"head": None} if is_ready else {"loss": task.loss})]
    else:
        tuned = "tuned/" if job.model.folder.files[1:] else "tuned.onnx"
        words = ["train", model, "--data", outputs[0], *(["--eval-data", outputs[1]] if outputs[1:] else [])]
        words += as_flags(options_for(task, {}, counts))
        words += ["--out", tuned.replace("tuned", "tuned-again") if Path(model).stem == "tuned" else tuned]
    return shlex.join(map(str, ["onnxfit", *words]))


def prepare(model: AnyPath, data: AnyPath, out: AnyPath, **options: Unpack[PrepareOptions]) -> Prepared:
    """Turns a table, plain text, images or sound into the arrays that a model takes, and writes them to `out`.

    Each keyword is the flag of the same name, and `notice` is told what was guessed and written. Raises UserError
    for a fault in the options, the model or the data, and then writes nothing.
    """
    given = Options(**options)
    outputs = [Path(out)]
    if given.holds_out:
        outputs.append(Path(given.eval_out or os.fspath(out).removesuffix(".npz") + ".eval.npz"))
    check_outputs(outputs, [model, data, given.eval_data, given.like])
    with ExitStack() as stack:
        job = stack.enter_context(open_job(model, given))
        partials = [stack.enter_context(partial_file(path)) for path in outputs]
        splits = split(Path(data), job)
        counts = splits.write(partials)
    for path, count in zip(outputs, counts, strict=True):
        given.notice(f"Wrote {path}, with {count} examples.")
    task = splits.task
    if task.lacks_labels(splits.training):
        given.notice(f'{data}: it has no column "{task.labels[0]}", so it only suits `onnxfit run`.')
    command = next_command(model, splits, outputs, counts)
    return Prepared(outputs[0], outputs[1] if outputs[1:] else None, task.loss, task.head, task.names, command)
