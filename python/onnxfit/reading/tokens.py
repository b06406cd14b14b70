"""A model of text: its tokenizer, its inputs and the length that it can take."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from .errors import UserError, import_transformers
from .examples import IGNORED_LABEL, Examples, Ids, Sequences
from .folder import read_json
from .model import Model, Port
from .options import AnyPath


def find_tokenizer(model: Model, given: AnyPath | None) -> Path:
    """Its tokenizer.json, or the configuration of one that has other files."""
    names = ("tokenizer.json", "tokenizer_config.json")
    places = [Path(given), *(Path(given, name) for name in names)] if given else map(model.folder.companion, names)
    if path := next((place for place in places if place and place.is_file()), None):
        return path
    raise UserError(
        f"{given or model.path}: there is no tokenizer.json beside the model or one folder up. "
        "Download it from where the "
        "model came from, or name it with --tokenizer."
    )


def load_tokenizer(path: Path) -> Any:  # noqa: ANN401
    transformers = import_transformers("text", "text")
    read_json(path)
    try:
        if path.name.startswith("tokenizer") and path.with_name("tokenizer_config.json").is_file():
            # A model's folder never gets to run code.
            return transformers.AutoTokenizer.from_pretrained(
                path.parent, local_files_only=True, trust_remote_code=False
            )
        return transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
    except Exception as error:  # These libraries have no class of their own.
        raise UserError(f"{path}: this is not a tokenizer ({error}). Download it again.") from error


class TextModel:
    def __init__(self, model: Model, tokenizer: AnyPath | None) -> None:
        self.model = model
        self.ports: dict[str, Port] = {}
        self.decoder_ports: dict[str, Port] = {}
        for port in model.inputs:
            if model.has_encoder and port is model.medium_port:
                continue
            ports = self.decoder_ports if model.has_encoder and port.role in self.ports else self.ports
            if port.role not in ("ids", "mask", "token types") or ports.setdefault(port.role, port) is not port:
                raise UserError(f"{model.path}: text does not fit the input {port}. Save the arrays with numpy.savez.")
        if "ids" not in self.ports:
            raise UserError(f"{model.path}: the model has no input for tokens, so it cannot take text")
        self.path = find_tokenizer(model, tokenizer)
        self.frontend = load_tokenizer(self.path)
        if not self.frontend.is_fast:
            raise UserError(
                f"{self.path}: this tokenizer has no tokenizer.json form. Save the arrays with numpy.savez."
            )
        # Transformers' own calls make lists of everything, for each text.
        self.tokenizer = self.frontend.backend_tokenizer
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        beside = self.path.with_name("tokenizer_config.json")
        self.settings = model.folder.settings("config.json") | (read_json(beside) if beside.is_file() else {})
        self.end = self.special_token("eos_token", "<|endoftext|>", "</s>", "<eos>", "<|end_of_text|>")
        pad = self.special_token("pad_token", "[PAD]", "<pad>")
        self.filler = next(token for token in (pad, self.end, 0) if token is not None)

    def special_token(self, setting: str, *usual: str) -> int | None:
        ids = (self.tokenizer.token_to_id(name) for name in (getattr(self.frontend, setting), *usual) if name)
        return next((found for found in ids if found is not None), None)

    @cached_property
    def start(self) -> list[int]:
        """The marks that the tokenizer puts before a text."""
        encoding = self.tokenizer.encode("a")
        return list(encoding.ids[: encoding.sequence_ids.index(0) if 0 in encoding.sequence_ids else 0])

    def fingerprint(self) -> str:
        vocabulary = json.dumps(self.tokenizer.get_vocab(), sort_keys=True)
        return hashlib.sha256(vocabulary.encode()).hexdigest()[:16]

    @cached_property
    def predicts_tokens(self) -> bool:
        shape = self.model.output.shape
        if len(shape) != 3:
            return False
        vocabulary = self.tokenizer.get_vocab_size(with_added_tokens=False)
        return self.model.output.name == "logits" if shape[2] is None else bool(shape[2] >= vocabulary)

    @property
    def writes(self) -> bool:
        """Whether it is a language model that goes on from a text."""
        return self.predicts_tokens and not self.model.has_encoder and self.model.output.facts["causal"] is not False

    @cached_property
    def fixed_length(self) -> int | None:
        """Its input's own, or the one that a model without a mask is served with."""
        if declared := (self.ports["ids"].shape or (None, None))[1]:
            return declared
        if "mask" in self.ports or self.writes:
            return None
        strategy = (read_json(self.path).get("padding") or {}).get("strategy")
        return strategy.get("Fixed") if isinstance(strategy, dict) else None

    def position_limit(self) -> int | None:
        """The most tokens that the model's files allow."""
        limits = [self.settings.get(key) for key in ("max_position_embeddings", "n_positions", "model_max_length")]
        limits.append(self.model.folder.settings("genai_config.json").get("model", {}).get("context_length"))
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

    def arrays(
        self,
        ids: Sequence[Ids],
        types: Sequence[Ids] | None = None,
        *,
        width: int | None = None,
        for_decoder: bool = False,
    ) -> Examples:
        ports = self.decoder_ports if for_decoder else self.ports
        width = (ports["ids"].shape or (None, None))[1] if for_decoder else self.fixed_length or width
        arrays: Examples = {}
        for role, port in ports.items():
            rows, fill = ids, self.filler
            if role == "mask":
                fill = int(port.facts["marks_padding"])
                rows = [[1 - fill] * len(row) for row in ids]
            elif role == "token types":
                rows, fill = types or [[0] * len(row) for row in ids], 0
            arrays[port.name] = Sequences(rows, fill, port.stored_dtype, width, "decoder" if for_decoder else "tokens")
        return arrays

    def with_labels(self, ids: Sequence[Ids], labels: Sequence[Ids], width: int | None = None) -> Examples:
        """With a label for each token."""
        return self.arrays(ids, width=width) | {
            "labels": Sequences(labels, IGNORED_LABEL, width=self.fixed_length or width)
        }

    def require_causal(self) -> None:
        if self.model.output.facts["causal"] is False:
            raise UserError(
                f"{self.model.path}: its positions see later tokens, as in BERT, so it cannot learn to predict the "
                "next one. Give it texts with labels."
            )
        if not self.writes:
            raise UserError(
                f"{self.model.path}: its output {self.model.output} has no score for each token of the vocabulary"
            )
