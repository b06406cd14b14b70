from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from onnxfit import _native
from onnxfit._data import Batch, Data, Names
from onnxfit._keywords import TrainOptions
from onnxfit._messages import UserError
from onnxfit._options import Keywords, StrPath, encode, for_native
from onnxfit._results import Evaluation, StepReport, TrainResult
from onnxfit._signals import saving_on_signals

if TYPE_CHECKING:
    from typing_extensions import Unpack


def listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


class Model:
    """An ONNX model with its weights and its optimizer's state. The keywords are the flags of `onnxfit train`.

    Every call releases the GIL, and calls from several threads take turns. The file is never modified.
    """

    __module__ = "onnxfit"

    def __init__(self, path: StrPath, **options: Unpack[TrainOptions]) -> None:
        self._path = path
        self._options: dict[str, object] = dict(options)
        self._native = _native.Model(self._keywords(options))
        self._inputs = self._native.inputs()
        self._names = Names(self._inputs, options.get("labels") or "labels")
        # A thread that waits for this lock, unlike one that waits for the library's, still answers Ctrl-C.
        self._lock = threading.RLock()
        living.add(self)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options.items() if value is not None)
        return f"onnxfit.Model({str(self._path)!r}{options})"

    @property
    def inputs(self) -> list[str]:
        """The arrays that data must have, apart from the labels, in the order in which a tuple gives them."""
        return list(self._inputs)

    def set_options(self, **options: Unpack[TrainOptions]) -> None:
        """Changes options and keeps the weights. None restores a default. `steps` and `epochs` replace each other."""
        with self._lock:
            length = {"steps": None, "epochs": None} if options.keys() & {"steps", "epochs"} else {}
            self._replace_options({**self._options, **length, **options})

    def fit(
        self,
        data: Data,
        *,
        eval_data: Data | None = None,
        on_step: Callable[[StepReport], object] | None = None,
        progress: bool = False,
        **options: Unpack[TrainOptions],
    ) -> TrainResult:
        """Trains as `onnxfit train` does. A later call goes on from there, for its own steps or epochs.

        `options` go to `set_options`, and stay unless the call is refused before its first step. `on_step` is called
        after each step, and `progress` shows a bar on standard error.
        """
        with self._lock:
            before, steps = self._options, self._native.steps_fitted()
            if options:
                self.set_options(**options)
            try:
                if isinstance(eval_data, Iterator):
                    raise UserError("`eval_data` is read after each epoch, so it cannot be an iterator. Give a list.")
                held_out = None if eval_data is None else self._names.data(eval_data)
                with saving_on_signals() if self._options.get("checkpoint") else nullcontext():
                    return self._native.fit(self._names.data(data), held_out, on_step, bool(progress))
            except (UserError, TypeError):
                if options and self._native.steps_fitted() == steps:
                    self._replace_options(before)
                raise

    def evaluate(self, data: Data) -> Evaluation:
        """The mean loss, and the accuracy if the loss has one."""
        with self._lock:
            return self._native.evaluate(self._names.data(data))

    def predict(self, data: Data, tensors: str | Iterable[str] = ()) -> dict[str, NDArray[Any]]:
        """Any named tensors of the graph, or else its outputs, computed `batch_size` examples at a time."""
        with self._lock:
            return self._native.predict(self._names.data(data), listed(tensors))

    def save(self, path: StrPath) -> None:
        """Writes an ordinary ONNX file."""
        with self._lock:
            self._native.save(encode(path))

    def step(self, batch: Batch, lr: float | None = None) -> StepReport:
        """One optimizer step on all of `batch`. `lr` takes the place of the schedule's rate."""
        with self._lock:
            return self._native.step(self._names.batch(batch), lr)

    def gradients(self, batch: Batch, tensors: str | Iterable[str] = ()) -> dict[str, NDArray[Any]]:
        """Of the next step's loss on `batch`, with respect to any named weights and inputs, or else all that trains."""
        with self._lock:
            return self._native.gradients(self._names.batch(batch), listed(tensors))

    def weights(self, tensors: str | Iterable[str] = ()) -> dict[str, NDArray[Any]]:
        """Copies of the named weights and statistics, or else of all."""
        with self._lock:
            return self._native.weights(listed(tensors))

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Sets all of these, or none."""
        with self._lock:
            self._native.set_weights(dict(weights))

    def _keywords(self, options: Mapping[str, object]) -> Keywords:
        for name in options.keys() & {"data", "eval_data", "out"}:
            raise TypeError(f"`{name}` is not an option of a Model, but an argument of `fit` or `save`")
        return for_native("train", self._path, options)

    def _replace_options(self, options: dict[str, object]) -> None:
        self._native.set_options(self._keywords(options))
        self._options = options
        self._names = Names(self._inputs, str(options.get("labels") or "labels"))


living: weakref.WeakSet[Model] = weakref.WeakSet()


def renew_locks() -> None:
    """A thread that held one does not exist in a forked child, and would never release it."""
    for model in living:
        model._lock = threading.RLock()


os.register_at_fork(after_in_child=renew_locks)
