"""From texts to tokens."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from .archive import Arrays
from .errors import UserError, quoted
from .options import Options
from .table import Table
from .tokens import Ids, TextModel

DEFAULT_MAX_LENGTH = 512
DEFAULT_WINDOW = 256
BETWEEN_WORDS = re.compile(r"(?<=\S)\n(?=\S)|(?<=\S) (?=\w)")


def texts_in(table: Table, name: str, flag: str) -> list[str]:
    # JSON can hold half of a surrogate pair, which is not text to the tokenizer.
    return [text.encode(errors="replace").decode() for text in table.strings(table.index(name, flag))]


def pieces_of(document: str, size: int = 1 << 16) -> Iterator[str]:
    """Cut before a space or a line break: a tokenizer needs a hundred times the memory of what it is given."""
    start = 0
    while cut := BETWEEN_WORDS.search(document, start + size):
        yield document[start : cut.start()]
        start = cut.start()
    yield document[start:]


@dataclass
class TextEncoder:
    kind: ClassVar[str] = "text"

    columns: list[str]  # Empty for plain text.
    max_length: int
    vocabulary: str  # The tokenizer's fingerprint.
    is_padded_fully: bool = False  # Without a mask, the model sees how much padding there is.

    @staticmethod
    def fit(table: Table | None, columns: list[str], model: TextModel, options: Options) -> TextEncoder:
        length = model.choose_length(options.max_length, DEFAULT_MAX_LENGTH if table else DEFAULT_WINDOW)
        encoder = TextEncoder(columns, length, model.fingerprint(), "mask" not in model.ports)
        if length <= model.tokenizer.num_special_tokens_to_add(len(columns) > 1):
            raise UserError(f"--max-length {length} leaves no room beside the tokenizer's own marks. Raise it.")
        if table and encoder.is_padded_fully and not options.max_length and not model.fixed_length:
            ids = encoder.tokenize(list(zip(*encoder.read(table), strict=True)), model)[0]
            encoder.max_length = min(max(map(len, ids)) + 1, length)
        return encoder

    def read(self, table: Table) -> list[list[str]]:
        return [texts_in(table, *pair) for pair in zip(self.columns, ("--text", "--text-pair"), strict=False)]

    def tokenize(self, examples: Sequence[tuple[str, ...]], model: TextModel) -> tuple[list[Ids], list[Ids], int]:
        """The ids and the types of texts or of pairs, and how many of them were cut."""
        model.tokenizer.enable_truncation(self.max_length)
        ids, types, cut = [], [], 0
        for first in range(0, len(examples), 1024):
            batch = [texts if len(texts) > 1 else texts[0] for texts in examples[first : first + 1024]]
            for encoding in model.tokenizer.encode_batch(batch):
                ids.append(np.array(encoding.ids, np.int32))
                types.append(np.array(encoding.type_ids, np.int32))
                cut += bool(encoding.overflowing)
        return ids, types, cut

    def encode(self, table: Table, model: TextModel, loss: str, options: Options) -> Arrays:
        texts = self.read(table)
        groups = [texts[:1], texts[1:]] if loss == "contrastive" else [texts]
        sides = [self.tokenize(list(zip(*group, strict=True)), model) for group in groups]
        if cut := sum(side[2] for side in sides):
            options.notice(f"{table.path}: {cut} of its texts are cut to {self.max_length} tokens (--max-length).")
        if loss == "next-token":
            end = np.array([] if model.end is None else [model.end], np.int32)
            rows = [row if model.end in row[-1:] else np.append(row, end)[: self.max_length] for row in sides[0][0]]
            return model.language_arrays(rows, max(map(len, rows)))
        longest = max(1, *(len(row) for ids, _, _ in sides for row in ids))
        arrays: Arrays = {}
        for (ids, types, _), suffix in zip(sides, ("", "_pair"), strict=False):
            arrays |= model.arrays(ids, types, self.max_length if self.is_padded_fully else longest, suffix)
        return arrays

    def windows(self, path: Path, documents: list[str], model: TextModel) -> list[Ids]:
        """The documents' tokens in a row, with the end mark between them, cut into windows."""
        model.tokenizer.no_truncation()
        parts: list[Any] = []
        for document in filter(str.strip, documents):
            if parts and model.end is not None:
                parts.append(np.array([model.end], np.int32))
            for number, piece in enumerate(pieces_of(document)):
                parts.append(np.array(model.tokenizer.encode(piece, add_special_tokens=number == 0).ids, np.int32))
        tokens = np.concatenate(parts) if parts else np.zeros(0, np.int32)
        if len(tokens) < 2:
            raise UserError(f"{path}: there is no text to learn from")
        # A last window of one token would have nothing to predict.
        return [tokens[first : first + self.max_length] for first in range(0, len(tokens) - 1, self.max_length)]

    def describe(self) -> str:
        if not self.columns:
            return f"Text: windows of {self.max_length} tokens."
        return f"Text: {quoted(self.columns)}, up to {self.max_length} tokens."
