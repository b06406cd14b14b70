"""`prepare` itself: from a model and the user's files to files that `train` reads."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from .archive import Arrays, partial_file, write_archive
from .errors import UserError
from .model import Model
from .options import AnyPath, Options
from .recipe import Job, Recipe
from .splits import make_splits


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


def next_command(job: Job, recipe: Recipe, head: str | None, outputs: list[Path], arrays: Arrays) -> str:
    # A model that cannot give these classes yet is not the one to test.
    is_ready = not recipe.labels or job.model.output_width in (
        1,
        len(recipe.labels.names) or job.model.output_width or 1,
    )
    words: list[object]
    data = [job.model.path if is_ready else "tuned.onnx", "--data", outputs[0]]
    if recipe.labels and "labels" not in arrays:
        words = ["run", *data, "--batch-size", "32", "--out", "outputs.npz"]
    elif job.options.like and len(outputs) == 1:
        words = ["eval", *data, "--loss", recipe.loss]
    else:
        tuned = "tuned-again.onnx" if job.model.path.name == "tuned.onnx" else "tuned.onnx"
        words = ["train", job.model.path, *data[1:], *(["--eval-data", outputs[1]] if outputs[1:] else [])]
        words += [*(["--head", head] if head else []), "--loss", recipe.loss]
        words += ["--batch-size", "8"] if recipe.loss == "next-token" else ["--epochs", "3"]
        words += ["--out", tuned]
    return shlex.join(map(str, ["onnxfit", *words]))


def listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def prepare(
    model: AnyPath,
    data: AnyPath,
    out: AnyPath,
    *,
    loss: str | None = None,
    eval_data: AnyPath | None = None,
    holdout: float = 0,
    eval_out: AnyPath | None = None,
    seed: int = 0,
    like: AnyPath | None = None,
    labels: str | Sequence[str] = (),
    text: str | None = None,
    text_pair: str | None = None,
    features: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
    no_header: bool = False,
    encoding: str | None = None,
    decimal: str | None = None,
    standardize: bool = False,
    tokenizer: AnyPath | None = None,
    max_length: int | None = None,
    preprocessor: AnyPath | None = None,
    image_size: int | None = None,
    image_mean: Sequence[float] = (),
    image_std: Sequence[float] = (),
    notice: Callable[[str], None] = lambda message: None,
) -> Prepared:
    """Turns a table, plain text or a folder of images into the arrays that a model takes, and writes them to `out`.

    Each keyword is the flag of the same name, and `notice` is told what was guessed and written. Raises UserError
    for a fault in the options, the model or the data, and then writes nothing.
    """
    options = Options(
        loss=loss,
        eval_data=eval_data,
        holdout=holdout,
        eval_out=eval_out,
        seed=seed,
        like=like,
        labels=listed(labels),
        text=text,
        text_pair=text_pair,
        features=listed(features),
        ignore=listed(ignore),
        no_header=no_header,
        encoding=encoding,
        decimal=decimal,
        standardize=standardize,
        tokenizer=tokenizer,
        max_length=max_length,
        preprocessor=preprocessor,
        image_size=image_size,
        image_mean=image_mean,
        image_std=image_std,
        notice=notice,
    )
    outputs = [Path(out)]
    if options.holds_out:
        outputs.append(Path(eval_out or os.fspath(out).removesuffix(".npz") + ".eval.npz"))
    check_outputs(outputs, [model, data, eval_data, like])
    job = Job(Model(Path(model)), options)
    with ExitStack() as stack:
        partials = [stack.enter_context(partial_file(path)) for path in outputs]
        recipe, splits = make_splits(Path(data), job)
        for encoder in filter(None, (recipe.inputs, recipe.labels)):
            notice(encoder.describe())
        names = recipe.labels.names if recipe.labels else []
        for partial, arrays in zip(partials, splits, strict=True):
            write_archive(partial, arrays, names, recipe.notes())
    for path, arrays in zip(outputs, splits, strict=True):
        notice(f"Wrote {path}, with {next(iter(arrays.values())).shape[0]} examples.")
    head = recipe.labels.head(splits[0]["labels"], job.model) if recipe.labels and "labels" in splits[0] else None
    command = next_command(job, recipe, head, outputs, splits[0])
    return Prepared(outputs[0], outputs[1] if outputs[1:] else None, recipe.loss, head, names, command)
