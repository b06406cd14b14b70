"""Runs a model on a task's examples."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxfit import _commands, _native
from onnxfit._model import Model
from onnxfit._options import encode, for_native, options_of
from onnxfit._results import Evaluation
from onnxfit.reading.archive import preparation_of, write_archive
from onnxfit.reading.examples import Examples, Sequences, rounded_up
from onnxfit.reading.job import Job
from onnxfit.reading.media import Arrays, stacked

ANSWERING = ("adapter", "head", "pool", "seed", "model_output", "threads", "device", "precision", "plugin")
EXAMPLES_AT_ONCE = 32
FILES_AT_ONCE = 8
TOKENS_AT_ONCE = 4096
FOR_POSITIONS = {"labels": np.zeros((1, 1, 1))}  # A new head goes by the labels' axes.


class Runner:
    def __init__(self, job: Job, path: Path, options: Mapping[str, Any], *, has_new_head: bool = False) -> None:
        """`path` is the job's model or one that was tuned from it, and `options` are the engine's."""
        self.path, self.options = path, {name: value for name, value in options.items() if value is not None}
        self.job, self.has_new_head = job, has_new_head
        self.notes: dict[str, Any] = {}  # Of the task, if the engine must encode its columns.
        self.longest = job.text_model.position_limit() if job.takes_text else None
        self.output: str = "logits" if has_new_head else self.options.get("model_output", job.model.output.name)
        self.role = None if has_new_head or "model_output" in self.options else job.model.output.role

    def load(self, path: Path, *, has_adapter: bool = True) -> Model:
        options = {name: value for name, value in self.options.items() if name in ANSWERING}
        return Model(path, **options | ({} if has_adapter else {"adapter": None}))

    @cached_property
    def model(self) -> Model:
        return self.load(self.path)

    @cached_property
    def halves(self) -> tuple[Model, Model] | None:
        """The encoder and the decoder by themselves, so that generating a token need not run both."""
        folder, tuned = self.job.model.folder, self.path
        if not folder.encoder:
            return None
        files, joined = [folder.encoder, folder.main], folder.as_one_file(self.job.scratch)
        place = Path(tempfile.mkdtemp(dir=self.job.scratch))
        if "adapter" in self.options:
            _commands.merge(self.path, self.options["adapter"], tuned := place / "merged.onnx")
        if tuned != joined:
            for file in files:
                _native.transfer_weights(*map(encode, (file, joined, tuned, place / file.name)))
            files = [place / file.name for file in files]
        return self.load(files[0], has_adapter=False), self.load(files[1], has_adapter=False)

    def width_for(self, length: int) -> int:
        return max(length, min(rounded_up(length), self.longest or 1 << 30))

    def outputs(self, examples: Examples, tensors: Sequence[str] = ()) -> list[list[NDArray[Any]]]:
        """For each example, its rows of the tensors, or of the scores. Texts of like length share a batch."""
        count = len(next(iter(examples.values())))
        sequences = [array for array in examples.values() if isinstance(array, Sequences)]
        lengths = [len(row) for row in sequences[0].rows] if sequences else [0] * count
        waiting = sorted(range(count), key=lengths.__getitem__, reverse=True)
        results: dict[int, list[NDArray[Any]]] = {}
        while waiting:
            width = self.width_for(lengths[waiting[0]])
            size = max(1, min(EXAMPLES_AT_ONCE, TOKENS_AT_ONCE // width))
            chosen, waiting = waiting[:size], waiting[size:]
            batch = {
                name: x.padded(chosen, width) if isinstance(x, Sequences) else x[chosen] for name, x in examples.items()
            }
            batch |= {"preparation": np.array(preparation_of(self.notes))} if self.notes else {}
            outputs = self.model.predict(batch, tensors or self.output)
            for row, example in enumerate(chosen):
                results[example] = [outputs[name][row] for name in tensors or [self.output]]
        return [results[example] for example in range(count)]

    @property
    def example_axis(self) -> int:
        return 0 if self.has_new_head else self.job.model.output.facts["example_axis"] or 0

    def shape_of(self, example: Arrays) -> list[int]:
        """Of its scores, which are for each of its positions."""
        options = {name: value for name, value in self.options.items() if name in ANSWERING}
        shape = _native.scores_shape(for_native("train", self.path, options), stacked([example]) | FOR_POSITIONS)
        return shape[: self.example_axis] + shape[self.example_axis + 1 :]

    def each(self, examples: Sequence[Arrays], *, keeps_positions: bool = False) -> list[NDArray[Any]]:
        """The scores of images or sound. Only those of one size share a batch, since padding could change them."""
        groups: dict[object, list[int]] = {}
        for number, example in enumerate(examples):
            groups.setdefault(tuple(array.shape for array in example.values()), []).append(number)
        labels = FOR_POSITIONS if keeps_positions else {}
        results: dict[int, NDArray[Any]] = {}
        for group in groups.values():
            for chosen in (group[first : first + FILES_AT_ONCE] for first in range(0, len(group), FILES_AT_ONCE)):
                scores = self.model.predict(stacked([examples[i] for i in chosen]) | labels, self.output)[self.output]
                results |= zip(chosen, np.moveaxis(scores, self.example_axis, 0), strict=True)
        return [results[number] for number in range(len(examples))]

    def as_logits(self, scores: NDArray[Any], *, are_exclusive: bool) -> NDArray[Any]:
        """Of classes that exclude each other, or each of its own."""
        if not self.role or "probabilities" not in self.role:
            return scores
        shares = np.clip(np.exp(scores) if self.role.startswith("log") else scores.astype(float), 1e-30, 1 - 1e-15)
        return np.asarray(np.log(shares if are_exclusive else shares / (1 - shares)))

    def options_for(self, loss: str) -> dict[str, Any]:
        """Those of `eval`."""
        options = {name: value for name, value in self.options.items() if name in options_of("eval")}
        if loss != options.get("loss"):
            options = {
                name: value for name, value in options.items() if name in (*ANSWERING, "batch_size", "assume_causal")
            }
        return options | {"loss": loss}

    @contextmanager
    def as_file(self, parts: Iterable[Examples], loss: str) -> Iterator[tuple[Path, dict[str, Any]]]:
        """With the options for evaluating it."""
        with tempfile.TemporaryDirectory(prefix="onnxfit-") as folder:
            write_archive(path := Path(folder, "examples.npz"), parts, [], self.notes)
            yield path, self.options_for(loss)

    def evaluate(self, parts: Iterable[Examples], loss: str) -> Evaluation:
        with self.as_file(parts, loss) as (path, options):
            return _commands.evaluate(self.path, path, **options)

    def evaluate_each(self, parts: Iterable[Examples], loss: str) -> dict[str, NDArray[Any]]:
        """Each example's "loss_sum", its "count" of labels, and how many of those are "correct"."""
        with self.as_file(parts, loss) as (path, options):
            for reweighing in ("label_smoothing", "class_weights"):
                options.pop(reweighing, None)
            return _commands.evaluate_each(self.path, path, **options)
