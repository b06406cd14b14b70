"""A model, and how the user wants data read for it."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from .columns import ColumnChooser
from .errors import UserError
from .folder import locate
from .media import FILES_AT_ONCE, IMAGE, SOUND, medium_of
from .media_folders import read_media_folder
from .model import Model
from .numerals import NumberReader
from .options import AnyPath, Options
from .processors import find_settings
from .sources import TABLE_SUFFIXES, read_table, suffix_of
from .table import Table
from .tokens import TextModel

DOCUMENT = "document"
FEWEST_SAMPLES = 400


class Job:
    def __init__(self, model: Model, options: Options, running: Mapping[str, Any], scratch: Path) -> None:
        self.running = dict(running)  # The engine's options.
        self.scratch = scratch
        self.stand_ins = {str(model.path): model.folder.shown}  # The user's name for each file that stands for one.
        self.model = model
        self.options = options
        self.resources = ExitStack()  # Closed with the job.
        self.readers: dict[Path, NumberReader] = {}

    @cached_property
    def text_model(self) -> TextModel:
        text_model = TextModel(self.model, self.options.tokenizer)
        self.options.notice(f"Tokenizer: {text_model.path}")
        return text_model

    @cached_property
    def tuned_notes(self) -> dict[str, Any]:
        """How the data was read on which onnxfit has tuned the model, if it has."""
        with suppress(ValueError):
            if isinstance(notes := json.loads(self.model.metadata.get("onnxfit.preparation", "")), dict):
                return notes
        return {}

    @cached_property
    def takes_text(self) -> bool:
        """Whole numbers in rows may also be a recommender's ids, so one more sign is needed."""
        port = self.model.medium_port
        if port and len(port.shape) > 1 and (self.model.has_encoder or all(x.role != "ids" for x in self.model.inputs)):
            return False
        if self.options.text or self.options.tokenizer or self.options.loss in ("contrastive", "next-token"):
            return True
        ids = [port for port in self.model.inputs if port.role == "ids"]
        has_mask = any(port.role == "mask" for port in self.model.inputs)
        if self.options.features or not ids:
            return False
        return has_mask or ids[0].name == "input_ids" or self.model.folder.companion("tokenizer.json") is not None

    def follows_teacher_alone(self, table: Table) -> bool:
        """Whether the data has nothing but inputs, so that a teacher gives the only targets."""
        return "teacher" in self.running and len(table.names) == 1 and not self.writes

    @property
    def writes(self) -> bool:
        return self.takes_text and self.text_model.writes

    @property
    def reads(self) -> bool:
        """Whether it is a model of text that writes none."""
        return self.takes_text and not self.text_model.writes and not self.model.has_encoder

    def is_plain_text(self, path: Path) -> bool:
        options = self.options
        if suffix_of(path) in TABLE_SUFFIXES or options.text or options.labels or not self.takes_text:
            return False
        if options.task or options.loss:
            return options.task == "language-model" or (not options.task and options.loss == "next-token")
        return self.text_model.predicts_tokens and not self.model.has_encoder

    def medium_of(self, table: Table | None) -> str | None:
        """Whether its examples are images or sound, or without a table, which the model seems to take."""
        port = self.model.medium_port
        if self.takes_text or not port:
            return None
        if table is None:
            if self.options.sample_rate or "sampling_rate" in find_settings(self.model, self.options)[1]:
                return SOUND
            return IMAGE if len(port.shape) > 2 else None
        ignored = {table.index(name, "--ignore") for name in self.options.ignore}
        named = (
            {table.index(name, "--features") for name in self.options.features} if not table.path.is_dir() else set()
        )
        cells = [cell for i, cell in enumerate(table.start.rows[0]) if i in (named or {i}) - ignored]
        medium = next(filter(None, map(medium_of, cells)), None)
        # A table of features may well name the files that they were measured on.
        takes_row = len(port.shape) in (1, 2) and (medium == IMAGE or 0 < (port.shape[-1] or 0) < FEWEST_SAMPLES)
        return None if takes_row and not table.path.is_dir() else medium

    def read(self, path: Path) -> Table:
        """Plain text has no columns, and its task makes the rows."""
        if self.is_plain_text(path):
            return Table(path, [], list, DOCUMENT)
        if path.is_dir() and self.takes_text:
            raise UserError(f"{path}: this is a folder. Give a table, or --task language-model for plain text.")
        table = read_media_folder(path, self.options) if path.is_dir() else read_table(path, self.options)
        return replace(table, part_size=FILES_AT_ONCE) if self.medium_of(table) else table

    def chooser(self, table: Table) -> ColumnChooser:
        return ColumnChooser(table, self.options)

    def numbers_of(self, table: Table) -> NumberReader:
        if table.path not in self.readers:
            self.readers[table.path] = NumberReader(table, self.options.decimal)
        return self.readers[table.path]


@contextmanager
def open_job(
    model: AnyPath, options: Options, running: Mapping[str, Any] | None = None, *, alone: bool = False
) -> Iterator[Job]:
    folder = locate(model, alone=alone)
    with tempfile.TemporaryDirectory(prefix="onnxfit-") as scratch:
        graph = Model(folder.as_one_file(Path(scratch)), folder, (running or {}).get("plugin"))
        job = Job(graph, options, running or {}, Path(scratch))
        try:
            with job.resources:
                yield job
        except UserError as error:
            for used, shown in job.stand_ins.items():
                if used.startswith(scratch):
                    error.args = (error.args[0].replace(used, shown),)
            raise
