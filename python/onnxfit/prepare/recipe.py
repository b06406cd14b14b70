"""How files become arrays. It is decided once, on the training data, and stored with the result."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from .archive import Arrays, LazyArray, read_notes
from .columns import ColumnChooser, Columns
from .errors import UserError
from .features import NumberEncoder
from .images import ImageEncoder
from .labels import LabelEncoder
from .model import Model
from .options import Options
from .sources import IMAGE_SUFFIXES, TABLE_SUFFIXES, read_image_folder, read_table
from .table import Table
from .text import TextEncoder
from .tokens import TextModel

InputEncoder = TextEncoder | NumberEncoder | ImageEncoder


class Job:
    """A model and the user's options."""

    def __init__(self, model: Model, options: Options) -> None:
        self.model = model
        self.options = options

    @cached_property
    def text_model(self) -> TextModel:
        text_model = TextModel(self.model, self.options.tokenizer)
        self.options.notice(f"Tokenizer: {text_model.path}")
        return text_model

    def takes_text(self) -> bool:
        """Whole numbers in rows may also be a recommender's ids, so one more sign is needed."""
        if self.options.text or self.options.tokenizer or self.options.loss in ("contrastive", "next-token"):
            return True
        ids = [port for port in self.model.inputs if port.role == "ids"]
        has_mask = any(port.role == "mask" for port in self.model.inputs)
        if self.options.features or not ids:
            return False
        return has_mask or ids[0].name == "input_ids" or self.model.companion("tokenizer.json") is not None

    def is_plain_text(self, path: Path) -> bool:
        if path.suffix.lower() in TABLE_SUFFIXES or self.options.text or self.options.labels or not self.takes_text():
            return False
        return self.options.loss == "next-token" or (self.options.loss is None and self.text_model.predicts_tokens)

    def read(self, path: Path) -> Table:
        return read_image_folder(path, self.options) if path.is_dir() else read_table(path, self.options)

    def choose_columns(self, table: Table) -> tuple[str, Columns]:
        """The kind of the inputs, and their columns."""
        chooser = ColumnChooser(table, self.options)
        if table.path.is_dir() and len(table.names) == 1:
            raise UserError(f"{table.path}: the images have no labels. Put each class's in a folder of its name.")
        if not table.path.is_dir() and self.takes_text():
            return TextEncoder.kind, chooser.for_text(self.options.loss)
        has_images = any(
            str(cell).lower().endswith(IMAGE_SUFFIXES) or isinstance(cell, bytes | dict) for cell in table.rows[0]
        )
        if table.path.is_dir() or (has_images and len(self.model.inputs[0].shape) > 2):
            return ImageEncoder.kind, chooser.for_images(IMAGE_SUFFIXES)
        names = [port.name for port in self.model.inputs]
        return NumberEncoder.kind, chooser.for_numbers(names if len(names) > 1 else [])

    def fit_inputs(self, kind: str, table: Table, columns: list[str]) -> InputEncoder:
        if kind == TextEncoder.kind:
            return TextEncoder.fit(table, columns, self.text_model, self.options)
        if kind == ImageEncoder.kind:
            return ImageEncoder.fit(columns, self.model, self.options)
        return NumberEncoder.fit(table, columns, self.model, self.options)

    def loss_without_labels(self, table: Table, columns: Columns) -> str:
        if self.options.loss or len(columns.inputs) == 2:
            return self.options.loss or "contrastive"
        if self.text_model.predicts_tokens:
            return "next-token"
        raise UserError(f'{table.path}: there is no column of labels beside "{columns.inputs[0]}". Add one.')


@dataclass
class Recipe:
    loss: str
    inputs: InputEncoder
    labels: LabelEncoder | None = None
    original_columns: list[str] | None = None  # The training data's names for the inputs, if these have others.

    @staticmethod
    def read(path: Path, options: Options) -> Recipe:
        """The recipe of a file that was prepared before. Options may give its columns other names."""
        names, notes = read_notes(path)
        try:
            kind = next(kind for kind in (TextEncoder, NumberEncoder, ImageEncoder) if kind.kind in notes)
            labels = LabelEncoder(**notes["labels"], loss=notes["loss"], names=names) if "labels" in notes else None
            recipe = Recipe(notes["loss"], kind(**notes[kind.kind]), labels)
        except (StopIteration, LookupError, TypeError) as error:
            raise UserError(f"{path}: its record of how it was prepared is damaged. Prepare it again.") from error
        own = recipe.inputs.columns
        given = [options.text, options.text_pair] if kind is TextEncoder else list(options.features or own)
        if (kind is not TextEncoder and len(given) != len(own)) or any(given[len(own) :]):
            raise UserError(f"{path} was made from {len(own)} input columns, so --like needs as many")
        recipe.inputs = replace(recipe.inputs, columns=[new or old for new, old in zip(given, own, strict=False)])
        recipe.original_columns = notes.get("original_columns", None if recipe.inputs.columns == own else own)
        if labels and options.labels:
            labels.columns = list(options.labels)
        return recipe

    def notes(self) -> dict[str, Any]:
        notes: dict[str, Any] = {"loss": self.loss, self.inputs.kind: asdict(self.inputs)}
        if self.original_columns:
            notes["original_columns"] = self.original_columns
        if self.labels:
            notes["labels"] = {"columns": self.labels.columns, "fits_model": self.labels.fits_model}
        return notes

    def encode(self, table: Table, job: Job) -> Arrays:
        if isinstance(self.inputs, TextEncoder):
            arrays = self.inputs.encode(table, job.text_model, self.loss, job.options)
        elif isinstance(self.inputs, ImageEncoder):
            arrays = self.inputs.encode(table, job.model)
        else:
            arrays = self.inputs.encode(table, job.model, job.options)
        if self.labels is None:
            return arrays
        encoder = replace(self.labels, columns=["label"]) if table.path.is_dir() else self.labels
        if job.options.like and not job.options.labels and not table.among(encoder.columns):
            job.options.notice(
                f'{table.path}: it has no column "{encoder.columns[0]}", so it only suits `onnxfit run`.'
            )
            return arrays
        labels = encoder.encode(table, job.options)
        if len(job.model.output.shape) == 1 and labels.shape[1:] == (1,):
            labels = LazyArray(labels.shape[:1], labels.dtype, labels.rows)
        return arrays | {"labels": labels}
