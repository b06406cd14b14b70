"""A class for each pixel of an image."""

from __future__ import annotations

from dataclasses import asdict
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxfit.reading.augmentation import Augmentation
from onnxfit.reading.columns import ColumnChooser, Columns
from onnxfit.reading.errors import UserError, quoted
from onnxfit.reading.examples import Examples
from onnxfit.reading.job import Job
from onnxfit.reading.masks import MaskCodes, name_of
from onnxfit.reading.media import IMAGE, Arrays, map_rows, opened
from onnxfit.reading.pictures import examine, pillow
from onnxfit.reading.pixel_settings import BILINEAR
from onnxfit.reading.table import Rows, Table

from ._defaults import Recipe
from ._runner import Runner
from ._scores import Scores, f1
from ._task import Answer, Encoder, Task, describe_head, media_encoder

MASK_NAMES = (("mask", "masks", "annotation", "segmentation", "label", "labels"),)
NEAREST = 0


def resized(plane: NDArray[Any], size: tuple[int, ...], resample: int, augmentation: Augmentation | None = None) -> Any:  # noqa: ANN401
    picture = pillow().fromarray(plane)
    return np.asarray((augmentation.move(picture) if augmentation else picture).resize(size[::-1], resample))


class Segmentation(Task):
    name = "segmentation"
    losses = ("cross-entropy", "bce", "dice")
    recipe = Recipe(lr=1e-4, epochs=10, batch_size=8, least_steps=400, head_lr=2e-3, augmentations=("crop", "colour"))
    usual_columns = (IMAGE,)

    @classmethod
    def fits(cls, table: Table, job: Job) -> bool:
        return job.medium_of(table) == IMAGE and len(job.chooser(table).with_files()) > 1

    @classmethod
    def is_served_by(cls, job: Job) -> bool:
        port, output = job.model.medium_port, job.model.output
        return bool(port and len(port.shape) == 4 and len(output.shape) == 4 and not job.model.has_encoder)

    @classmethod
    def choose(cls, chooser: ColumnChooser, job: Job) -> Columns:
        files = chooser.with_files()
        if len(files) + len(chooser.labels) < 2:
            raise UserError(
                f"{chooser.table.path}: segmentation needs a mask for each image. Put them in the folders images and "
                "masks under the same names, or give a table with a column for each."
            )
        masks = chooser.labels or chooser.only(
            [x for x in chooser.usual(MASK_NAMES) if x in files], "the masks", "--labels"
        )
        return Columns(chooser.files(), masks)

    @classmethod
    def encoder_for(cls, columns: list[str], table: Table | None, job: Job) -> Encoder:
        return media_encoder(columns, table, job, is_whole=True)

    @cached_property
    def codes(self) -> MaskCodes:
        return MaskCodes(**self.settings["masks"])

    def mask_column(self, table: Table) -> str:
        return table.names[-1] if table.path.is_dir() else table.names[table.index(self.labels[0], "--labels")]

    def start(self) -> None:
        output = self.job.model.output
        self.settings["channels"] = (
            (output.shape[output.facts["class_axis"] or 1] or 0) if len(output.shape) == 4 else 1
        )
        count = max(self.settings["channels"], 2)
        self.settings["masks"] = {"values": list(range(count)) if count > 2 else [0, 255]}
        self.names = self.job.model.own_names(count) or [str(number) for number in range(count)]

    def learn(self, table: Table) -> None:
        model, sizes = self.job.model, self.media.survey(table, self.inputs.columns).facts[:, :2]
        if len(model.output.shape) < 3:
            raise UserError(
                f"{model.path} gives {model.output}, and nothing for each pixel. For images of the classes "
                f"{quoted(['images', 'masks'])}, give --task classification."
            )
        codes = MaskCodes.of(table, self.mask_column(table), sizes)
        first = self.media.load(table.start, 0, model)
        channels = self.classes_first(np.empty(self.first_runner().shape_of(first), bool)).shape[0]
        own, values = model.own_names(channels), codes.values
        if values[-1] < channels <= 2 * len(values) or (values[-1] < channels and own and own == model.tuned_names):
            codes.values = list(range(channels))
        self.fits_model = channels == len(codes.values) or (channels, len(values)) == (1, 2)
        self.names = own if self.fits_model and len(own) == len(codes.values) else list(map(name_of, codes.values))
        channels = channels if self.fits_model else len(self.names)
        if self.job.options.loss == "bce" and len(self.names) > 2:
            raise UserError(f"{table.path}: --loss bce takes two classes, but the masks have {quoted(self.names)}")
        if self.job.options.loss == "bce" and channels != 1:
            channels, self.fits_model = 1, False
        self.loss = self.job.options.loss or ("bce" if channels == 1 else "cross-entropy")
        self.settings |= {"masks": asdict(codes), "channels": channels}
        self.settings["size"] = list(self.classes_first(np.empty(self.first_runner().shape_of(first), bool)).shape[1:])

    @property
    def head(self) -> str | None:
        return None if self.fits_model else f"classifier:{self.settings['channels']}"

    def decode(
        self, rows: Rows, row: int, augmentation: Augmentation | None = None, *, needs_inputs: bool = True
    ) -> Arrays:
        arrays = super().decode(rows, row, augmentation, needs_inputs=needs_inputs)
        classes = self.codes.classes(rows, row, self.mask_column(rows.table))
        labels = resized(classes, self.settings["size"], NEAREST, augmentation)
        return arrays | {"labels": labels.astype(np.float32 if self.settings["channels"] == 1 else np.int64)}

    def targets(self, rows: Rows) -> Examples:
        return {}

    def describe(self) -> list[str]:
        ignored = f" Pixels of {self.codes.unlabelled} do not count." if self.codes.unlabelled else ""
        return [*super().describe(), f"Masks: {len(self.names)} classes ({quoted(self.names, 3)}).{ignored}"]

    def configure(self, config: dict[str, Any]) -> None:
        describe_head(config, "SemanticSegmentation", self.names[-self.settings["channels"] :])

    def classes_first(self, scores: NDArray[Any]) -> NDArray[Any]:
        if scores.ndim == 2:
            return scores[None]
        axis = self.job.model.output.facts["class_axis"]
        return np.moveaxis(scores, -1, 0) if axis == 3 or (axis is None and len(scores) > scores.shape[2]) else scores

    def masks(self, rows: Rows, runner: Runner) -> list[NDArray[Any]]:
        """In the images' own sizes."""
        examples = map_rows(lambda part, row: self.media.load(part, row, self.job.model), rows)
        masks = []
        for row, planes in enumerate(map(self.classes_first, runner.each(examples, keeps_positions=True))):
            with opened(rows, row, self.media.column_in(rows.table, self.inputs.columns), "image") as file:
                size = tuple(map(int, examine(file)[:2]))
            if len(planes) == 1:
                planes = np.concatenate([np.zeros_like(planes), runner.as_logits(planes, are_exclusive=False)])
            best, mask = np.full(size, -np.inf, np.float32), np.zeros(size, np.int32)
            for number, plane in enumerate(planes.astype(np.float32)):
                scores = resized(plane, size, BILINEAR)
                mask[scores > best], best = number, np.maximum(best, scores)
            masks.append(mask)
        return masks

    def score(self, table: Table, runner: Runner) -> Scores:
        scores, count = Scores(), len(self.names)
        pairs = np.zeros((count, count), int)
        for rows in table.parts():
            for row, found in enumerate(self.masks(rows, runner)):
                expected = resized(self.codes.classes(rows, row, self.mask_column(table)), found.shape, NEAREST)
                own = np.bincount((expected * count + found)[expected >= 0], minlength=count**2).reshape(count, count)
                pairs += own
                wrong = 1 - own.trace() / max(own.sum(), 1)
                scores.note(wrong, rows.places[row], self.shown_file(rows, row), "its mask", f"{wrong:.1%} of it wrong")
        hits, expected, found = pairs.diagonal(), pairs.sum(1), pairs.sum(0)
        # Of two classes, the first is the background.
        counts = (expected + found > 0) & ((np.arange(count) > 0) | (count > 2) | (expected[1] + found[1] == 0))
        scores.metrics = {
            "iou": float((hits / np.maximum(expected + found - hits, 1))[counts].mean()),
            "dice": float(f1(hits, expected, found)[counts].mean()),
            "accuracy": hits.sum() / max(pairs.sum(), 1),
        }
        for a, b in np.argwhere(pairs - np.diag(hits)).tolist():
            scores.confusions[self.names[a], self.names[b]] = int(pairs[a, b])
        return scores

    def place_for(self, rows: Rows, row: int) -> Path:
        """Of an image's mask under --mask-out. No file is replaced."""
        shown = self.shown_file(rows, row)
        name = PurePath(shown.replace("\\", "/")).stem if shown else str(rows.places[row])
        path = Path(self.job.options.mask_out or "", f"{name}.png")
        if path.exists():
            raise UserError(f"{path} is there already. Give --mask-out an empty folder, and each image its own name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def answer(self, rows: Rows, runner: Runner) -> list[Answer]:
        answers: list[Answer] = []
        for row, mask in enumerate(self.masks(rows, runner)):
            shares = np.bincount(mask.ravel()) / mask.size
            answers.append({"shares": {self.names[i]: float(shares[i]) for i in np.flatnonzero(shares)}})
            if self.job.options.mask_out:
                self.codes.picture(mask).save(path := self.place_for(rows, row))
                answers[-1]["mask"] = str(path)
        return answers

    @staticmethod
    def show(answer: Answer) -> str:
        return ", ".join(f"{name} {share:.1%}" for name, share in answer["shares"].items())
