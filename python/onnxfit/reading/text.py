"""From texts to tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from .errors import UserError, quoted
from .examples import Examples
from .options import Options
from .table import Rows
from .tokens import TextModel


@dataclass
class TextEncoder:
    kind: ClassVar[str] = "text"

    columns: list[str]  # Empty for plain text.
    max_length: int
    vocabulary: str  # The tokenizer's fingerprint.
    is_padded_fully: bool = False  # Without a mask, the model sees how much padding there is.

    def __post_init__(self) -> None:
        self.cut = 0  # The texts that were too long.

    @staticmethod
    def of(columns: list[str], model: TextModel, options: Options, usual_length: int) -> TextEncoder:
        length = model.choose_length(options.max_length, usual_length)
        if length <= model.tokenizer.num_special_tokens_to_add(len(columns) > 1):
            raise UserError(f"--max-length {length} leaves no room beside the tokenizer's own marks. Raise it.")
        return TextEncoder(columns, length, model.fingerprint(), "mask" not in model.ports and not model.writes)

    @property
    def width(self) -> int | None:
        return self.max_length if self.is_padded_fully else None

    def tokenize(self, texts: Sequence[str | tuple[str, ...]], model: TextModel) -> list[Any]:
        """The tokenizer's encodings of texts, or of pairs."""
        model.tokenizer.enable_truncation(self.max_length)
        encodings: list[Any] = model.tokenizer.encode_batch_fast(texts)
        model.tokenizer.no_truncation()
        self.cut += sum(len(each) == self.max_length and bool(each.overflowing) for each in encodings)
        return encodings

    def arrays(self, texts: Sequence[str | tuple[str, ...]], model: TextModel, suffix: str = "") -> Examples:
        encodings = self.tokenize(texts, model)
        types = [each.type_ids for each in encodings] if "token types" in model.ports else None
        arrays = model.arrays([each.ids for each in encodings], types, width=self.width)
        return {name + suffix: array for name, array in arrays.items()}

    def texts_in(self, rows: Rows) -> Sequence[str | tuple[str, ...]]:
        for column, flag in zip(self.columns, ("--text", "--text-pair"), strict=False):
            rows.table.index(column, flag)
        texts = [rows.strings(column) for column in self.columns]
        return list(zip(*texts, strict=True)) if texts[1:] else texts[0]

    def encode(self, rows: Rows, model: TextModel) -> Examples:
        """A pair is one sequence, as a cross-encoder takes it."""
        return self.arrays(self.texts_in(rows), model)

    def describe(self) -> str:
        if not self.columns:
            return f"Text: windows of {self.max_length} tokens."
        return f"Text: {quoted(self.columns)}, up to {self.max_length} tokens."
