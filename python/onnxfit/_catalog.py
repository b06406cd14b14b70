"""Gives the engine the examples of files that are decoded as it asks for them, a step ahead."""

from __future__ import annotations

import json
import os
import pickle
import tempfile
import zlib
from array import array
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxfit._data import as_contiguous
from onnxfit.reading.archive import preparation_of
from onnxfit.reading.augmentation import Augmentation
from onnxfit.reading.examples import Sequences
from onnxfit.reading.media import Arrays, decoding_threads, rounded_shapes, stacked
from onnxfit.reading.table import Rows, Table

if TYPE_CHECKING:
    from onnxfit.tasks import Task

Request = tuple[list[int], int | None, bool]


class Catalog:
    """src/data/loader.h describes what the engine reads of it."""

    def __init__(self, task: Task, table: Table, batch_size: int, augmentations: Sequence[str] = ()) -> None:
        self.task, self.table, self.batch_size, self.augmentations = task, table, batch_size, augmentations
        self.threads = decoding_threads()
        self.expected: tuple[Request, Rows, list[Future[Arrays]]] | None = None
        # The rows wait in a file, since they may hold the images themselves.
        self.store, self.bounds = tempfile.TemporaryFile(dir=task.job.scratch), array("q", [0])  # noqa: SIM115
        survey, extents = task.media.survey(table, task.inputs.columns), []
        self.widths: dict[str, int] = {}  # Of the labels that differ in length.
        checksum = zlib.crc32(json.dumps(task.notes()).encode(), survey.checksum)
        for rows in table.parts():
            extents.append(task.media.extents(survey.at(rows.places)))
            for row in zip(rows.places, rows.rows, strict=True):
                self.bounds.append(self.bounds[-1] + self.store.write(pickle.dumps(row)))
                checksum = zlib.crc32(ascii(row[1]).encode(), checksum)
            for name, targets in task.targets(rows).items():
                if isinstance(targets, Sequences):
                    self.widths[name] = max(self.widths.get(name, 1), *map(len, targets.rows))
        self.store.flush()
        self.size, self.fingerprint = len(self.bounds) - 1, f"{checksum:08x} {sorted(augmentations)}"
        every = np.concatenate(extents)
        self.longest = int(every.argmax())
        self.largest = task.decode(self.rows([self.longest]), 0)
        self.variation = (
            "the examples differ in size" if np.ptp(every) else "the examples are augmented" * bool(augmentations)
        )

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)
        self.store.close()

    def rows(self, examples: list[int]) -> Rows:
        spans = [(self.bounds[i + 1] - self.bounds[i], self.bounds[i]) for i in examples]
        stored = [pickle.loads(os.pread(self.store.fileno(), *span)) for span in spans]
        return Rows(self.table, [place for place, _ in stored], [cells for _, cells in stored])

    def expect(self, examples: list[int], epoch: int | None, needs_inputs: bool) -> None:
        def decode(row: int) -> Arrays:
            augmentation = None
            if self.augmentations and epoch is not None:
                augmentation = Augmentation.draw(self.augmentations, self.task.job.options.seed, epoch, examples[row])
            return self.task.decode(rows, row, augmentation, needs_inputs=needs_inputs)

        for future in self.expected[2] if self.expected else ():
            future.cancel()
        rows = self.rows(examples)
        self.expected = (
            (examples, epoch, needs_inputs),
            rows,
            [self.threads.submit(decode, i) for i in range(len(rows))],
        )

    def make(self, *request: Any) -> dict[str, Any]:  # noqa: ANN401
        if not self.expected or self.expected[0] != request:
            self.expect(*request)
        assert self.expected
        (_, rows, futures), self.expected = self.expected, None
        examples = [future.result() for future in futures]
        shapes = rounded_shapes(examples, {name: self.largest[name] for name in examples[0]})
        batch = stacked(examples, shapes, repeats=self.task.pads_by_repeating)
        for name, targets in self.task.targets(rows).items():
            batch[name] = (
                targets.padded(range(len(rows)), self.widths[name]) if isinstance(targets, Sequences) else targets
            )
        return batch | self.notes

    @cached_property
    def notes(self) -> dict[str, Any]:
        texts = {"preparation": preparation_of(self.task.notes()), "label_names": self.task.names}
        return {name: as_contiguous(name, np.array(text)) for name, text in texts.items() if text}

    def sample(self) -> dict[str, Any]:
        """Only the shapes count, so one example stands for all."""
        one = self.make([self.longest], None, True)
        count = min(self.size, max(self.batch_size, 2))
        return {name: x if name in self.notes else np.repeat(x, count, 0) for name, x in one.items()}
