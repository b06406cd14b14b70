"""A model of text: its tokenizer, its inputs and the length that it can take."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .archive import Arrays, LazyArray
from .errors import UserError, import_extra
from .model import Model, Port, read_json
from .options import AnyPath

Ids = NDArray[np.int32]

IGNORED_LABEL = -100


def padded(rows: Sequence[Ids], length: int, filler: int, dtype: np.dtype[Any]) -> LazyArray:
    def pad(some: slice) -> NDArray[Any]:
        part = np.full((len(rows[some]), length), filler, dtype)
        for target, row in zip(part, rows[some], strict=True):
            target[: len(row)] = row
        return part

    return LazyArray((len(rows), length), dtype, pad, (rows, filler))


def find_tokenizer(model: Model, given: AnyPath | None) -> Path:
    path = Path(given) if given else model.companion("tokenizer.json")
    if path is None:
        raise UserError(
            f"{model.path}: there is no tokenizer.json beside the model or one folder up. Download it from where the "
            "model came from, or name it with --tokenizer."
        )
    return path / "tokenizer.json" if path.is_dir() else path


class TextModel:
    def __init__(self, model: Model, tokenizer: AnyPath | None) -> None:
        self.model = model
        self.ports: dict[str, Port] = {}
        for port in model.inputs:
            if port.role not in ("ids", "mask", "token types") or self.ports.setdefault(port.role, port) is not port:
                raise UserError(f"{model.path}: text does not fit the input {port}. Save the arrays with numpy.savez.")
        if "ids" not in self.ports:
            raise UserError(f"{model.path}: the model has no input for tokens, so it cannot take text")
        self.path = find_tokenizer(model, tokenizer)
        self.tokenizer = self.load_tokenizer()
        beside = self.path.with_name("tokenizer_config.json")
        self.settings = model.settings("config.json") | (read_json(beside) if beside.is_file() else {})
        self.end = self.special_token("eos_token", "<|endoftext|>", "</s>", "<eos>", "<|end_of_text|>")
        self.filler = self.special_token("pad_token", "[PAD]", "<pad>")

    def load_tokenizer(self) -> Any:  # noqa: ANN401
        tokenizers = import_extra("tokenizers", "text", "text")
        content = json.dumps(read_json(self.path))
        try:
            tokenizer = tokenizers.Tokenizer.from_str(content)
        except Exception as error:  # The library has no class of its own.
            raise UserError(f"{self.path}: this is not a tokenizer ({error}). Download it again.") from error
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def special_token(self, setting: str, *usual: str) -> int | None:
        named = self.settings.get(setting)
        names = [named.get("content") if isinstance(named, dict) else named, *usual]
        ids = (self.tokenizer.token_to_id(name) for name in names if isinstance(name, str))
        return next((found for found in ids if found is not None), None)

    def fingerprint(self) -> str:
        vocabulary = json.dumps(self.tokenizer.get_vocab(), sort_keys=True)
        return hashlib.sha256(vocabulary.encode()).hexdigest()[:16]

    @property
    def predicts_tokens(self) -> bool:
        shape = self.model.output.shape
        if len(shape) != 3:
            return False
        vocabulary = self.tokenizer.get_vocab_size(with_added_tokens=False)
        return self.model.output.name == "logits" if shape[2] is None else bool(shape[2] >= vocabulary)

    @property
    def fixed_length(self) -> int | None:
        return (self.ports["ids"].shape or (None, None))[1]

    def position_limit(self) -> int | None:
        """The most tokens that the model's files allow."""
        limits = [self.settings.get(key) for key in ("max_position_embeddings", "n_positions", "model_max_length")]
        for matrix in self.model.matrices:
            if re.search(r"(?<!relative_)(positions?_embeddings?|embed_positions|wpe)(\.weight)?$", matrix["name"]):
                limits.append(matrix["shape"][0])
        # RoBERTa and its relatives count positions from 2, so that 514 rows are for 512 tokens.
        usable = [limit - 2 * (limit % 8 == 2) for limit in limits if isinstance(limit, int) and 2 < limit < 1 << 30]
        return min(usable, default=None)

    def choose_length(self, asked: int | None, default: int) -> int:
        limit = self.fixed_length or self.position_limit()
        if asked and limit and asked > limit:
            raise UserError(f"--max-length is {asked}, but {self.model.path} takes at most {limit} tokens")
        return asked or self.fixed_length or min(default, limit or default)

    def arrays(self, ids: Sequence[Ids], types: Sequence[Ids] | None, length: int, suffix: str = "") -> Arrays:
        """The inputs, padded on the right."""
        ones = np.ones(length, np.int32)
        is_inverse = "mask" in self.ports and self.ports["mask"].facts["marks_padding"]
        mask = ones - is_inverse
        rows = {"ids": ids, "mask": [mask[: len(row)] for row in ids], "token types": types or [ones[:0]] * len(ids)}
        filler = next(token for token in (self.filler, self.end, 0) if token is not None)
        fillers = {"ids": filler, "mask": int(is_inverse), "token types": 0}
        return {
            port.name + suffix: padded(rows[role], self.fixed_length or length, fillers[role], port.stored_dtype)
            for role, port in self.ports.items()
        }

    def language_arrays(self, ids: Sequence[Ids], length: int) -> Arrays:
        if self.model.output.facts["causal"] is False:
            raise UserError(
                f"{self.model.path}: its positions see later tokens, as in BERT, so it cannot learn to predict the "
                "next one. Give it texts with labels."
            )
        labels = padded(ids, self.fixed_length or length, IGNORED_LABEL, np.dtype(np.int64))
        return self.arrays(ids, None, length) | {"labels": labels}
