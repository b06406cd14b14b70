"""Which column is what. It is guessed only where one answer fits."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from .errors import UserError, quoted
from .media import medium_of
from .numerals import holds_words, is_number
from .options import Options
from .table import Table, plain

# A column with one of the first names wins over those with one of the second.
LABEL_NAMES = (
    ("label", "labels", "target"),
    ("category", "class", "intent", "sentiment", "topic", "score", "y", "tags"),
)
TEXT_NAMES = (("text",), ("sentence", "review", "content", "message", "comment", "utterance", "body", "document"))
PAIR_NAMES = (
    ("text", "textpair"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("anchor", "positive"),
    ("query", "positive"),
    ("query", "passage"),
    ("query", "document"),
    ("question", "sentence"),
    ("question", "context"),
    ("question", "passage"),
    ("question", "answer"),
    ("query", "answer"),
)
NEGATIVE_NAMES = ("negative", "negatives", "hardnegative", "neg")
ROW_NUMBER_NAMES = ("", "id", "idx", "index", "unnamed:0", "indexlevel0")
USUAL_NAMES = frozenset(name for names in (*LABEL_NAMES, *TEXT_NAMES, *PAIR_NAMES, ("id",)) for name in names)


@dataclass
class Columns:
    inputs: list[str]
    labels: list[str] = field(default_factory=list)


class ColumnChooser:
    """Hands each column out once."""

    def __init__(self, table: Table, options: Options) -> None:
        self.table = table
        self.options = options
        self.free = [name for name in table.names if plain(name) not in ROW_NUMBER_NAMES]
        self.take(*options.ignore, flag="--ignore")
        self.labels = self.take(*options.labels, flag="--labels")

    def take(self, *names: str | None, flag: str = "") -> list[str]:
        taken = [self.table.names[self.table.index(name, flag)] for name in names if name is not None]
        gone = set(taken)
        self.free = [name for name in self.free if name not in gone]
        return taken

    def named(self, forms: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
        """The first of these sets of names that the free columns have."""
        free = {plain(name) for name in self.free}
        return next((names for names in forms if free.issuperset(names)), ())

    def usual(self, ranks: tuple[tuple[str, ...], ...]) -> list[str]:
        """The free columns with the best rank of names that any has."""
        found = ([name for name in self.free if plain(name) in names] for names in ranks)
        return next(filter(None, found), [])

    def is_prose(self, name: str) -> bool:
        """Whether its cells are strings of several words that seldom repeat."""
        cells = [cell for cell in self.table.sample(name) if isinstance(cell, str) and not is_number(cell)]
        # Some scripts have no spaces, so length counts too.
        words = sum(len(cell.split()) + len(cell.encode(errors="replace")) // 24 for cell in cells)
        return words > 1.5 * len(cells) and 2 * len(set(cells)) > len(self.table.sample(name))

    def only(self, candidates: list[str], what: str, flag: str) -> list[str]:
        if len(candidates) != 1:
            raise UserError(
                f"{self.table.path}: it is not clear which column has {what}. "
                f"The columns are {quoted(self.table.names)}. Name it with {flag}."
            )
        return self.take(*candidates)

    def finish(self, inputs: list[str], fallback: list[str]) -> Columns:
        labels = self.labels or self.only(self.usual(LABEL_NAMES) or fallback, "the labels", "--labels")
        if both := set(inputs) & set(labels):
            raise UserError(f"{self.table.path}: the column {quoted(both)} cannot be both an input and the label")
        return Columns(inputs, labels)

    def text(self) -> list[str]:
        if self.options.text:
            return self.take(self.options.text, flag="--text")
        unlabelled = [name for name in self.free if name not in self.usual(LABEL_NAMES)]
        prose = [name for name in unlabelled if self.is_prose(name)]
        return self.only(self.usual(TEXT_NAMES) or prose or unlabelled, "the text", "--text (and --text-pair)")

    def texts(self) -> list[str]:
        """One text, or two that the flags or the usual names show to be a pair."""
        pair = self.take(self.options.text_pair, flag="--text-pair")
        usual = () if pair or self.options.text else self.named(PAIR_NAMES)
        return self.take(*usual) or self.text() + pair

    def pair(self) -> list[str]:
        unlabelled = [name for name in self.free if name not in self.usual(LABEL_NAMES)]
        both = unlabelled if len(unlabelled) == 2 else list(filter(self.is_prose, unlabelled))
        if len(both) == 2 and not (self.options.text or self.options.text_pair or self.named(PAIR_NAMES)):
            return self.take(*both)
        texts = self.texts()
        return (
            texts
            if texts[1:]
            else texts + self.only(list(filter(self.is_prose, self.free)), "the second text", "--text-pair")
        )

    def has_pair(self) -> bool:
        return bool(self.options.text_pair or (not self.options.text and self.named(PAIR_NAMES)))

    def source_and_target(self, forms: Iterable[tuple[str, ...]]) -> Columns:
        """A text, and the text that the model should write for it."""
        targets = self.labels or self.take(self.options.text_pair, flag="--text-pair")
        if not targets and not self.options.text and (usual := self.take(*self.named(forms))):
            return Columns(usual[:-1], usual[-1:])
        self.labels = targets
        return self.finish(self.text(), self.free)

    def negatives(self) -> list[str]:
        return self.take(*(name for name in self.free if plain(name).rstrip("0123456789") in NEGATIVE_NAMES))

    def account_for_rest(self) -> None:
        """A column that might matter is only left out if the flags have said which do."""
        rest = [name for name in self.free if self.table.sample(name)]
        are_named = self.options.features or (self.options.text and self.options.labels)
        for name in () if are_named else rest:
            if self.is_prose(name) or plain(name).rstrip("0123456789") in (*NEGATIVE_NAMES, *LABEL_NAMES[0], "weight"):
                raise self.table.fault(
                    self.table.start.places[0],
                    name,
                    "this task would not read it. Leave it out with --ignore, or choose with --task, --text, "
                    "--text-pair and --labels.",
                )
        if rest:
            self.options.notice(f"{self.table.path}: these columns are not read: {quoted(rest)}.")

    def with_files(self) -> list[str]:
        return [name for name in self.free if any(map(medium_of, self.table.sample(name)[:9]))]

    def files(self) -> list[str]:
        """The column of images or sound."""
        given = self.take(*self.options.features, flag="--features")
        return self.only(given or self.with_files(), "the files' paths", "--features")

    def likely_labels(self, outputs: int | None) -> list[str]:
        """The columns that could be the labels of a table of numbers and categories."""
        words = [name for name in self.free if holds_words(self.table.sample(name))]
        usual = self.usual(LABEL_NAMES)
        if not usual:
            # A model of one output is more likely to give an amount than one of several words.
            is_odd = outputs == 1 and len(words) == 1 and len(set(map(str, self.table.sample(words[0])))) > 2
            return self.free if is_odd else words
        name = plain(usual[0])
        is_coordinate = name == "y" and self.table.has("x") and len(self.free) > 2
        is_amid = usual[0] != self.free[-1] and (usual[0] != self.free[0] or self.free[-1] in words)
        return self.free if name not in LABEL_NAMES[0] and (is_coordinate or is_amid) else usual

    def for_numbers(self, input_names: list[str], outputs: int | None) -> Columns:
        """`input_names` are those of a model that has an input for each column."""
        features = self.take(*(self.options.features or input_names), flag="--features")
        if not features and not self.labels:
            self.labels = self.only(self.likely_labels(outputs), "the labels", "--labels")
        labels = self.finish(features, self.free).labels
        if not features and (empty := [name for name in self.free if not self.table.sample(name)]):
            self.options.notice(f"{self.table.path}: these columns are empty, and are not read: {quoted(empty)}.")
        return Columns(features or self.take(*(name for name in self.free if self.table.sample(name))), labels)
