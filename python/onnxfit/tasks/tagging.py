"""A tag for each word, as for named entities. A word's first token carries its tag."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxfit.reading.columns import ColumnChooser, Columns
from onnxfit.reading.errors import UserError, quoted
from onnxfit.reading.examples import IGNORED_LABEL, Examples
from onnxfit.reading.job import Job
from onnxfit.reading.labels import Census, Numbering, as_list, class_name, order_classes
from onnxfit.reading.table import Rows, Table, as_text

from ._defaults import Recipe
from ._runner import Runner
from ._scores import Scores, f1, softmax
from ._task import Answer, Task, describe_head

WORD_NAMES = (("tokens", "words"), ("text", "sentence"))
TAG_NAMES = (("tags", "nertags", "labels", "label", "ner"), ("postags", "upos", "chunktags"))
GIVEN_WORD = re.compile(r"\S+")
# Punctuation is a word of its own, and so is each character of a script without spaces.
WORD = re.compile(r"[\u3040-\u9fff]|[^\s!-/:-@\[-`{-~\u2010-\u2027\u3000-\u9fff\uff01-\uff1f]+|\S")


class Window(NamedTuple):
    """A sentence, or as much of it as the model takes."""

    row: int
    ids: list[int]
    starts: dict[int, int]  # For each word that begins here: its first token.


def entities_in(tags: list[str]) -> list[tuple[str, int, int]]:
    """The kind, first word and end of each, as CoNLL reads IOB and IOBES. A tag without a prefix stands alone."""
    entities: list[tuple[str, int, int]] = []
    is_open = False
    for word, tag in enumerate(tags):
        prefix, kind = (tag[0], tag[2:]) if tag[1:2] == "-" and tag[0] in "BIESLU" else ("S", tag)
        if is_open and prefix in "IEL" and entities[-1][0] == kind:
            entities[-1] = (kind, entities[-1][1], word + 1)
        elif tag != "O":
            entities.append((kind, word, word + 1))
        is_open = prefix in "BI"
    return entities


def width_of_tags(job: Job) -> int | None:
    output = job.model.output
    has_tags = len(output.shape) == 3 and output.role != "features" and job.reads and not job.text_model.predicts_tokens
    return output.shape[2] if has_tags else None


class Tagging(Task):
    name = "tagging"
    losses = ("cross-entropy",)
    recipe = Recipe(lr=2e-4, epochs=3, batch_size=16, least_steps=250, head_lr=1e-3, dropout=0.1, monitor="accuracy")

    @classmethod
    def fits(cls, table: Table, job: Job) -> bool:
        chooser = job.chooser(table)
        words = chooser.take(job.options.text, flag="--text") or chooser.usual(WORD_NAMES)
        return (
            job.takes_text and bool(words) and bool(as_list(table.start.raw(words[0])[0])) and not table.has("messages")
        )

    @classmethod
    def is_served_by(cls, job: Job) -> bool:
        width = width_of_tags(job)
        return bool(width and job.model.own_names(width))

    @classmethod
    def choose(cls, chooser: ColumnChooser, job: Job) -> Columns:
        words = chooser.take(job.options.text, flag="--text") or chooser.only(
            chooser.usual(WORD_NAMES), "the words", "--text"
        )
        return Columns(
            words, chooser.labels or chooser.only(chooser.usual(TAG_NAMES) or chooser.free, "the tags", "--labels")
        )

    def choose_queries(self, chooser: ColumnChooser) -> list[str]:
        return chooser.usual(WORD_NAMES)[:1] or chooser.text()

    def start(self) -> None:
        self.names = self.job.model.own_names(width_of_tags(self.job))

    def tags_in(self, rows: Rows) -> list[list[str]]:
        sentences = []
        for row, (words, cell) in enumerate(zip(self.words_in(rows), rows.cells(self.labels[0]), strict=True)):
            tags = as_list(cell) or str(cell).split()
            if len(tags) != len(words):
                raise rows.fault(
                    row, self.labels[0], f"it has {len(tags)} tags for {len(words)} words. Give each word one."
                )
            sentences.append([class_name(str(tag)) for tag in tags])
        return sentences

    def words_in(self, rows: Rows) -> list[list[str]]:
        cells = rows.cells(self.inputs.columns[0])
        return [
            list(map(as_text, items if (items := as_list(cell)) is not None else str(cell).split())) for cell in cells
        ]

    def learn(self, table: Table) -> None:
        census = Census(table, self.labels[0])
        for rows in table.parts():
            for place, tags in zip(rows.places, self.tags_in(rows), strict=True):
                census.add((tag, place) for tag in tags if tag != str(IGNORED_LABEL))
        census.refuse_missing(None, self.job.options)
        if len(census.counts) < 2:
            raise UserError(f"{table.path}: every tag is {quoted(census.counts)}. A tagger needs two or more.")
        self.names, self.fits_model = order_classes(census.counts, self.job.model, width_of_tags(self.job))

    def windows(self, sentences: list[list[str]]) -> Iterator[Window]:
        tokenizer = self.text_model.tokenizer
        # A tokenizer of bytes must see the space that stands before a word in a running text.
        space = " " * (
            tokenizer.encode(" a", add_special_tokens=False).ids != tokenizer.encode("a", add_special_tokens=False).ids
        )
        spaced = [[space * (place > 0) + word for place, word in enumerate(words)] for words in sentences]
        tokenizer.enable_truncation(self.text.max_length)
        encodings = tokenizer.encode_batch(spaced, is_pretokenized=True)
        tokenizer.no_truncation()
        for row, first in enumerate(encodings):
            last = -1
            for encoding in (first, *first.overflowing):
                starts = {}
                for token, word in enumerate(encoding.word_ids):
                    if word is not None and word > last:
                        starts[last := word] = token
                yield Window(row, encoding.ids, starts)

    def encode(self, rows: Rows) -> Examples:
        tags, numbering = self.tags_in(rows), Numbering(self.names, self.fits_model)
        windows, labels = list(self.windows(self.words_in(rows))), []
        for row, ids, starts in windows:
            labels.append([IGNORED_LABEL] * len(ids))
            for word, token in starts.items():
                if tags[row][word] != str(IGNORED_LABEL):
                    labels[-1][token] = numbering.number(tags[row][word], rows, row, self.labels[0])
        return self.text_model.with_labels([window.ids for window in windows], labels, self.text.width)

    def describe(self) -> list[str]:
        return [
            *super().describe(),
            f"Tags: {quoted(self.labels)}, of {len(self.names)} kinds ({quoted(self.names, 3)}).",
        ]

    @property
    def head(self) -> str | None:
        return None if self.fits_model else f"classifier:{len(self.names)}"

    def configure(self, config: dict[str, Any]) -> None:
        describe_head(config, "TokenClassification", self.names)

    def tag(self, sentences: list[list[str]], runner: Runner) -> list[tuple[list[str], NDArray[np.float64]]]:
        """Each word's tag and its probability. A word that has no token gets "O"."""
        windows = list(self.windows(sentences))
        results = [(["O"] * len(words), np.ones(len(words))) for words in sentences]
        ids = [window.ids for window in windows]
        # Labels for each token tell a new head not to pool.
        for (row, _, starts), (output,) in zip(
            windows, runner.outputs(self.text_model.with_labels(ids, ids, self.text.width)), strict=True
        ):
            shares = softmax(runner.as_logits(output, are_exclusive=True))
            for word, token in starts.items():
                results[row][0][word], results[row][1][word] = self.names[shares[token].argmax()], shares[token].max()
        return results

    def score(self, table: Table, runner: Runner) -> Scores:
        scores, tallies, numbering = Scores(), np.zeros(3), Numbering(self.names, self.fits_model)
        for rows in table.parts():
            sentences = self.words_in(rows)
            for row, (tags, (found, _)) in enumerate(zip(self.tags_in(rows), self.tag(sentences, runner), strict=True)):
                known = [
                    tag if tag == str(IGNORED_LABEL) else self.names[numbering.number(tag, rows, row, self.labels[0])]
                    for tag in tags
                ]
                expected = [own if tag == str(IGNORED_LABEL) else tag for tag, own in zip(known, found, strict=True)]
                entities = set(entities_in(expected)), set(entities_in(found))
                tallies += [len(entities[0] & entities[1]), *map(len, entities)]
                scores.confusions.update(pair for pair in zip(expected, found, strict=True) if pair[0] != pair[1])
                if wrong := len(entities[0] ^ entities[1]):
                    words = sentences[row]
                    lists = (
                        "; ".join(f"{' '.join(words[a:b])} [{kind}]" for kind, a, b in sorted(each, key=lambda e: e[1]))
                        for each in entities
                    )
                    scores.note(wrong, rows.places[row], " ".join(words), *lists)
        precision, recall = tallies[0] / np.maximum(tallies[:0:-1], 1)
        scores.metrics = {"entity_f1": float(f1(*tallies)), "precision": precision, "recall": recall}
        return scores

    def answer(self, rows: Rows, runner: Runner) -> list[Answer]:
        texts, places = [], []
        for cell in rows.cells(self.inputs.columns[0], strip=False):
            texts.append(text := " ".join(map(as_text, cell)) if isinstance(cell, list) else as_text(cell))
            places.append([match.span() for match in (GIVEN_WORD if isinstance(cell, list) else WORD).finditer(text)])
        sentences = [[text[a:b] for a, b in own] for text, own in zip(texts, places, strict=True)]
        answers = []
        for text, own, (tags, shares) in zip(texts, places, self.tag(sentences, runner), strict=True):
            spans = [
                (kind, own[first][0], own[end - 1][1], shares[first:end].mean())
                for kind, first, end in entities_in(tags)
            ]
            answers.append(
                {
                    "entities": [
                        {"text": text[a:b], "label": kind, "start": a, "end": b, "score": float(score)}
                        for kind, a, b, score in spans
                    ]
                }
            )
        return answers

    @staticmethod
    def show(answer: Answer) -> str:
        return "; ".join(f"{entity['text']} [{entity['label']}]" for entity in answer["entities"])
