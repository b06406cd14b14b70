"""The commands on one ONNX file and arrays, as functions. Unlike a `Model`, they also run under mpirun."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from onnxfit import _native
from onnxfit._keywords import EvalOptions, RunOptions, TrainOptions, WeightOptions
from onnxfit._options import Keywords, StrPath, encode, for_native
from onnxfit._results import Evaluation, StepReport, TrainResult
from onnxfit._signals import saving_on_signals

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Decoded(os.PathLike[str]):
    """Stands for a file of arrays, but its examples come from a `Catalog`."""

    name: str
    catalog: object

    def __fspath__(self) -> str:
        return self.name


def catalogs(*data: object) -> dict[bytes, Any]:
    return {encode(each): each.catalog for each in data if isinstance(each, Decoded)}


def keywords(command: str, model: StrPath, options: Mapping[str, object], **paths: StrPath | None) -> Keywords:
    for name, path in paths.items():
        if not isinstance(path, str | os.PathLike | None):
            raise TypeError(f"`{name}` must be a path, not {type(path).__name__}. For data in memory, use a Model.")
    return for_native(command, model, {**options, **paths})


def train(
    model: StrPath,
    data: StrPath,
    out: StrPath | None = None,
    *,
    eval_data: StrPath | None = None,
    on_step: Callable[[StepReport], object] | None = None,
    progress: bool = False,
    **options: Unpack[TrainOptions],
) -> TrainResult:
    """Fine-tunes a model and writes `out`, `adapter_out` or both. `on_step` and `progress` are as for `Model.fit`."""
    given = keywords("train", model, options, data=data, out=out, eval_data=eval_data)
    with saving_on_signals():
        return _native.train(given, catalogs(data, eval_data), on_step, bool(progress))


def evaluate(model: StrPath, data: StrPath, **options: Unpack[EvalOptions]) -> Evaluation:
    """Measures a model's loss and accuracy."""
    return _native.evaluate(keywords("eval", model, options, data=data), catalogs(data))


def evaluate_each(model: StrPath, data: StrPath, **options: Unpack[EvalOptions]) -> dict[str, NDArray[Any]]:
    return _native.evaluate_each(keywords("eval", model, options, data=data))


def run(model: StrPath, data: StrPath, out: StrPath, **options: Unpack[RunOptions]) -> None:
    """Writes a model's outputs to `out`, an .npz file."""
    _native.run(keywords("run", model, options, data=data, out=out))


def merge(model: StrPath, adapter: StrPath, out: StrPath, *, plugin: Sequence[StrPath] | None = None) -> None:
    """Writes the model with a LoRA adapter merged into it."""
    _native.merge(keywords("merge", model, {"plugin": plugin}, adapter=adapter, out=out))


def plan(
    model: StrPath,
    data: StrPath,
    out: StrPath | None = None,
    *,
    eval_data: StrPath | None = None,
    **options: Unpack[TrainOptions],
) -> dict[str, Any]:
    """The memory, collectives and layouts of `train` with the same options, as `onnxfit plan --json` gives them."""
    return dict(json.loads(printed_plan(model, data, {**options, "out": out, "eval_data": eval_data}, as_json=True)))


def printed_plan(model: StrPath, data: StrPath, options: Mapping[str, Any], *, as_json: bool) -> str:
    paths = {"data": data, "out": options.get("out"), "eval_data": options.get("eval_data")}
    return _native.plan(keywords("plan", model, options, **paths), catalogs(*paths.values()), as_json)


def inspect(model: StrPath, **options: Unpack[WeightOptions]) -> dict[str, Any]:
    """The inputs, the outputs, and what would train and why, as `onnxfit inspect --json` gives them."""
    return dict(json.loads(_native.inspect(keywords("inspect", model, options))))


def operators() -> list[str]:
    """The supported ONNX operators."""
    return _native.operators()


def rank() -> int:
    """This process's rank under mpirun or srun, and otherwise 0."""
    return _native.rank()
