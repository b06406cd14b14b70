"""The symbols that a model writes by CTC."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

from onnxfit.reading.errors import UserError, quoted
from onnxfit.reading.folder import read_json
from onnxfit.reading.lines import read_lines
from onnxfit.reading.model import Model

MARK = re.compile(r"<[^<>]+>|\[[A-Z]+\]")
BLANKS = ("<pad>", "[PAD]", "<blk>", "<blank>", "<ctc>")


@dataclass(frozen=True)
class Alphabet:
    symbols: list[str]  # By class number. The blank and the other marks are empty.
    blank: int = 0

    @staticmethod
    def of_tokens(tokens: list[str], classes: int) -> Alphabet:
        """A list without a blank gets one in front, and a space at its end if there is still a class left."""
        blank = next((tokens.index(name) for name in BLANKS if name in tokens), None)
        if blank is None:
            return Alphabet(["", *tokens, *[" "] * (len(tokens) + 2 == classes)])
        spaced = [token.replace("\u2581", " ") if " " in tokens or token != "|" else " " for token in tokens]
        return Alphabet(["" if MARK.fullmatch(token) else token for token in spaced], blank)

    @staticmethod
    def read(path: Path, classes: int) -> Alphabet:
        """Transformers' vocab.json, or a symbol on each line, with or without its number."""
        if path.suffix == ".json":
            numbers = read_json(path)
            if not all(isinstance(number, int) for number in numbers.values()):
                raise UserError(f"{path} has several vocabularies. Give --alphabet a file with one of them.")
            by_number = {number: token for token, number in numbers.items()}
            return Alphabet.of_tokens([by_number.get(number, "<unused>") for number in range(classes)], classes)
        lines = [line.rstrip("\n") for line in read_lines(path, None) if line != "\n"]
        if all(line.endswith(f" {number}") for number, line in enumerate(lines)):
            lines = [line.rsplit(" ", 1)[0] or " " for line in lines]
        return Alphabet.of_tokens(lines, classes)

    @staticmethod
    def of_model(model: Model, given: str | None, classes: int) -> Alphabet | None:
        if path := given or model.folder.companion("vocab.json") or model.folder.companion("tokens.txt"):
            alphabet = Alphabet.read(Path(path), classes)
        elif "character" in model.metadata:
            alphabet = Alphabet.of_tokens(model.metadata["character"].rstrip("\n").split("\n"), classes)
        else:
            return None
        if len(alphabet.symbols) != classes:
            raise UserError(
                f"{path or model.path} has {len(alphabet.symbols)} symbols with the blank, but the model scores "
                f"{classes}. Give the right ones with --alphabet FILE, or --alphabet new."
            )
        return alphabet

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {symbol: number for number, symbol in reversed(list(enumerate(self.symbols))) if symbol}

    @cached_property
    def longest(self) -> int:
        return max(map(len, self.numbers))

    @cached_property
    def has_word_starts(self) -> bool:
        return any(symbol[0] == " " != symbol[-1] for symbol in self.numbers)

    def spell(self, text: str, *, is_spoken: bool) -> list[int]:
        """Letters take the case that the alphabet has. Speech loses the punctuation that it lacks."""
        text = " ".join(unicodedata.normalize("NFC", text).split())
        for written in set(text) - self.numbers.keys():
            others = (written.upper(), written.lower(), "'" * (written == "\u2019"))
            if other := next((each for each in others if each in self.numbers), None):
                text = text.replace(written, other)
            elif is_spoken and unicodedata.category(written)[0] == "P":
                text = text.replace(written, " " * (unicodedata.category(written) == "Pd"))
        text = " " * self.has_word_starts + " ".join(text.split())
        spelt = []
        while text:
            known = [text[:end] for end in range(self.longest, 0, -1) if text[:end] in self.numbers]
            if not known:
                raise ValueError(
                    f"the model has no symbol for {quoted([text[0]])}. Spell it out, or give --alphabet new for a last "
                    "layer with the data's own symbols."
                )
            spelt.append(self.numbers[known[0]])
            text = text.removeprefix(known[0])
        return spelt

    def read_off(self, best: list[int]) -> str:
        """From each frame's likeliest class."""
        return " ".join("".join(self.symbols[number] for number, _ in groupby(best)).split())
