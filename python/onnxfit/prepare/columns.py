"""Which column is what. It is guessed only where one answer fits."""

from __future__ import annotations

from dataclasses import dataclass

from .errors import UserError, quoted
from .numerals import is_number
from .options import Options
from .table import Table, is_blank, plain

# A column with one of the first names wins over those with one of the second.
LABEL_NAMES = (("label", "labels", "target"), ("category", "class", "intent", "sentiment", "topic", "score", "y"))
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
)
ROW_NUMBER_NAMES = ("", "id", "idx", "index", "unnamed:0", "indexlevel0")
USUAL_NAMES = frozenset(name for names in (*LABEL_NAMES, *TEXT_NAMES, *PAIR_NAMES, ("id",)) for name in names)


@dataclass
class Columns:
    inputs: list[str]
    labels: list[str]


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
        self.free = [name for name in self.free if name not in taken]
        return taken

    def usual(self, ranks: tuple[tuple[str, ...], ...]) -> list[str]:
        """The free columns with the best rank of names that any has."""
        found = ([name for name in self.free if plain(name) in names] for names in ranks)
        return next(filter(None, found), [])

    def sample(self, name: str) -> list[object]:
        column = self.table.index(name, "")
        rows = self.table.rows[:: max(1, len(self.table.rows) // 500)]
        return [row[column] for row in rows if not is_blank(row[column])]

    def is_prose(self, name: str) -> bool:
        """Whether its cells are strings of several words that seldom repeat."""
        cells = [cell for cell in self.sample(name) if isinstance(cell, str) and not is_number(cell)]
        # Some scripts have no spaces, so length counts too.
        words = sum(len(cell.split()) + len(cell.encode(errors="replace")) // 24 for cell in cells)
        return words > 1.5 * len(cells) and 2 * len(set(cells)) > len(self.sample(name))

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

    def for_text(self, loss: str | None) -> Columns:
        """One text or two. Without a column to learn, there are no labels."""
        wants_labels = loss not in ("contrastive", "next-token")
        texts = self.take(self.options.text, flag="--text")
        pair = self.take(self.options.text_pair, flag="--text-pair")
        if not texts and not pair and loss != "next-token":
            free = {plain(name) for name in self.free}
            texts = self.take(*next((names for names in PAIR_NAMES if free.issuperset(names)), ()))
        if not texts:
            unlabelled = [name for name in self.free if name not in self.usual(LABEL_NAMES)]
            prose = [name for name in unlabelled if self.is_prose(name)]
            both = unlabelled if len(unlabelled) == 2 else prose
            if loss == "contrastive" and not pair and len(both) == 2:
                texts = self.take(*both)
            else:
                texts = self.only(self.usual(TEXT_NAMES) or prose or unlabelled, "the text", "--text (and --text-pair)")
        texts += pair
        if loss == "contrastive" and len(texts) == 1:
            texts += self.only([name for name in self.free if self.is_prose(name)], "the second text", "--text-pair")
        if not wants_labels or (loss is None and not self.labels and not self.free):
            return Columns(texts, [])
        return self.finish(texts, [name for name in self.free if not self.is_prose(name)])

    def for_images(self, suffixes: tuple[str, ...]) -> Columns:
        def has_images(name: str) -> bool:
            cells = self.sample(name)
            return any(str(cell).lower().endswith(suffixes) or isinstance(cell, bytes | dict) for cell in cells[:9])

        candidates = self.take(*self.options.features, flag="--features") or list(filter(has_images, self.free))
        images = self.only(candidates, "the images' paths", "--features")
        return self.finish(images, self.free)

    def for_numbers(self, input_names: list[str]) -> Columns:
        """`input_names` are those of a model that has an input for each column."""
        features = self.take(*(self.options.features or input_names), flag="--features")
        words = [name for name in self.free if not any(map(is_number, self.sample(name))) and self.sample(name)]
        labels = self.finish(features, self.free if features else words).labels
        return Columns(features or [name for name in self.free if self.sample(name)], labels)
