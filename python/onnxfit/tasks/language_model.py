"""Predicting the next token, of plain text or of each text in a table."""

from __future__ import annotations

import re
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from onnxfit.reading.columns import TEXT_NAMES, ColumnChooser, Columns
from onnxfit.reading.errors import UserError
from onnxfit.reading.examples import Examples, Ids
from onnxfit.reading.job import DOCUMENT, Job
from onnxfit.reading.lines import read_lines
from onnxfit.reading.sources import files_under
from onnxfit.reading.table import Row, Rows, Table
from onnxfit.reading.text import TextEncoder

from ._conversations import listed_turns
from ._defaults import Recipe
from ._generation import generate
from ._labelled import kinds_of_labels
from ._runner import Runner
from ._task import Answer, Encoder
from ._writing import Writing

WINDOW = 256
PIECE = 1 << 15
# Where a cut changes no token, and then where it changes few.
CUTS = (re.compile(r"(?<=\S)\n(?=\S)|(?<=\S) (?=\w)"), re.compile(r"(?<=\S)\s|(?<=[\u3001\u3002\uff0c])"))


def pieces_of(lines: Iterator[str]) -> Iterator[str]:
    """A tokenizer needs a hundred times the memory of what it is given."""
    waiting: list[str] = []
    size = 0
    for line in lines:
        waiting.append(line)
        if (size := size + len(line)) >= 2 * PIECE:
            text = "".join(waiting)
            cut = next((found.start() for pattern in CUTS if (found := pattern.search(text, PIECE))), PIECE)
            yield text[:cut]
            waiting, size = [text[cut:]], len(text) - cut
    yield "".join(waiting)


class LanguageModel(Writing):
    name = "language-model"
    losses = ("next-token",)
    recipe = Recipe(lr=3e-4, epochs=1, batch_size=8)
    has_answers = False

    @classmethod
    def fits(cls, table: Table, job: Job) -> bool:
        if table.unit == DOCUMENT:
            return True
        has_text = job.options.text or job.chooser(table).usual(TEXT_NAMES) or len(table.names) == 1
        is_text = has_text and not any(isinstance(cell, list) or listed_turns(cell) for cell in table.start.rows[0])
        has_more = job.options.labels or job.options.text_pair or (not job.options.loss and kinds_of_labels(table, job))
        return bool(
            job.takes_text and job.text_model.predicts_tokens and not job.model.has_encoder and is_text and not has_more
        )

    @classmethod
    def is_served_by(cls, job: Job) -> bool:
        return job.writes

    @classmethod
    def is_usual_for(cls, job: Job) -> bool:
        return job.writes and not job.text_model.frontend.chat_template

    @classmethod
    def choose(cls, chooser: ColumnChooser, job: Job) -> Columns:
        return Columns([] if chooser.table.unit == DOCUMENT else chooser.text())

    @classmethod
    def encoder_for(cls, columns: list[str], table: Table | None, job: Job) -> Encoder:
        job.text_model.require_causal()
        return TextEncoder.of(columns, job.text_model, job.options, 512 if columns else WINDOW)

    def adapt(self, table: Table, *, needs_labels: bool) -> None:
        if table.unit == DOCUMENT or not self.inputs.columns or not table.has(*self.inputs.columns):
            self.inputs.columns = self.choose(self.job.chooser(table), self.job).inputs

    def tokens_of(self, table: Table) -> Iterator[Ids]:
        """The documents in a row, with the end mark between them."""
        model, options = self.text_model, self.job.options
        files = files_under(table.path, (".txt", ".md"), options) if table.path.is_dir() else [table.path]
        has_begun = False
        for file in files:
            for number, piece in enumerate(filter(str.strip, pieces_of(read_lines(file, options.encoding, PIECE)))):
                if number == 0 and has_begun and model.end is not None:
                    yield [model.end]
                has_begun = True
                yield (
                    self.with_start([piece])[0]
                    if number == 0
                    else model.tokenizer.encode(piece, add_special_tokens=False).ids
                )

    def rows_of(self, table: Table) -> Table:
        """Plain text is cut into windows."""
        if table.unit != DOCUMENT:
            return table
        spool, length = tempfile.TemporaryFile(), self.text.max_length  # noqa: SIM115
        count = sum(spool.write(np.array(ids, np.int32).tobytes()) for ids in self.tokens_of(table)) // 4

        def read() -> Iterator[Row]:
            # A last window of one token would have nothing to predict.
            for number, first in enumerate(range(0, count - 1, length), 1):
                spool.seek(4 * first)
                yield number, [np.frombuffer(spool.read(4 * length), np.int32).tolist()]

        weakref.finalize(read, spool.close)
        if count < 2:
            raise UserError(f"{table.path}: there is no text to learn from")
        return replace(table, names=["tokens"], read=read, unit="window", part_size=128)

    def held_out(self, table: Table, count: int) -> NDArray[np.bool_]:
        """Neighbouring windows are too alike to be on both sides, so the end is held out."""
        return super().held_out(table, count) if self.inputs.columns else np.arange(table.size) >= table.size - count

    def with_start(self, texts: list[str]) -> list[list[int]]:
        """With the tokenizer's start mark, unless a text has it already, and without its end mark."""
        results = []
        for encoding in self.text_model.tokenizer.encode_batch(texts):
            ids, own = (
                encoding.ids,
                [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None] or [0],
            )
            start, text = ids[: own[0]], ids[own[0] : own[-1] + 1]
            results.append(text if text[: len(start)] == start else start + text)
        return results

    def encode(self, rows: Rows) -> Examples:
        if not self.inputs.columns:
            return self.text_model.with_labels(windows := rows.raw("tokens"), windows)
        end, length = self.text_model.end, self.text.max_length
        texts = [
            ids if end in (None, *ids[-1:]) else [*ids, end or 0]
            for ids in self.with_start(rows.strings(self.inputs.columns[0]))
        ]
        # A text that is cut short loses its end mark, or it would teach the model to stop there.
        self.text.cut += sum(len(ids) > length for ids in texts)
        return self.text_model.with_labels(texts := [ids[:length] for ids in texts], texts)

    def shown(self, rows: Rows) -> Iterator[tuple[str, str]]:
        columns = self.inputs.columns
        return (
            (text, "")
            for text in (
                rows.strings(columns[0]) if columns else self.text_model.tokenizer.decode_batch(rows.raw("tokens"))
            )
        )

    @property
    def query_columns(self) -> list[str]:
        return self.inputs.columns or ["text"]

    def answer(self, rows: Rows, runner: Runner) -> list[Answer]:
        prompts = self.with_start(rows.strings(self.inputs.columns[0], strip=False))
        return [{"text": text} for text in generate(self.job, runner, prompts)]
