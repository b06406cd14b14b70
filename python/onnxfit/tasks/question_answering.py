"""Finding a question's answer in a text, as in SQuAD. A long text is read in windows that overlap."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from onnxfit.reading.columns import ColumnChooser, Columns
from onnxfit.reading.errors import quoted
from onnxfit.reading.examples import Examples
from onnxfit.reading.job import Job
from onnxfit.reading.table import Rows, Table, is_blank

from ._defaults import Recipe
from ._pooling import declared_pooling
from ._runner import Runner
from ._scores import Scores, f1, softmax
from ._task import Answer, Task, describe_head

LONGEST_ANSWER = 30  # In tokens.
OVERLAP = 128


class Window(NamedTuple):
    row: int
    encoding: Any
    context: range  # Its tokens.


def words_of(answer: str) -> list[str]:
    """As SQuAD's scorer compares them: without case, punctuation and articles."""
    bare = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def overlap(found: list[str], expected: list[str]) -> float:
    return (
        float(f1((Counter(found) & Counter(expected)).total(), len(expected), len(found)))
        if expected
        else float(not found)
    )


class QuestionAnswering(Task):
    name = "question-answering"
    losses = ("span",)
    recipe = Recipe(lr=1e-4, epochs=2, batch_size=16, head_lr=1e-3, dropout=0.1, monitor="accuracy")
    usual_length = 384
    usual_columns = ("question", "context")

    @classmethod
    def fits(cls, table: Table, job: Job) -> bool:
        has_answers = table.has("question", "context") and (table.has("answers") or table.has("answer"))
        return cls.is_served_by(job) or (job.reads and has_answers and not declared_pooling(job))

    @classmethod
    def is_served_by(cls, job: Job) -> bool:
        return job.reads and job.model.finds_spans

    @classmethod
    def choose(cls, chooser: ColumnChooser, job: Job) -> Columns:
        texts = chooser.pair()
        chooser.take(*chooser.named([("answerstart",)]))
        answers = chooser.labels or chooser.usual((("answers", "answer", "answertext"),))
        return Columns(texts, chooser.only(answers or chooser.free, "the answers", "--labels"))

    def start(self) -> None:
        self.fits_model = self.job.model.finds_spans

    def answers_in(self, rows: Rows) -> Iterator[list[tuple[str, int]]]:
        """Each row's right answers with their places. An empty list says that the text has none."""
        column, contexts = self.labels[0], rows.strings(self.inputs.columns[1], strip=False)
        starts = rows.raw("answer_start") if rows.table.has("answer_start") else [None] * len(rows)
        for row, cell in enumerate(rows.cells(column)):
            try:
                if isinstance(cell, dict) and isinstance(cell["text"], list):
                    given = list(zip(cell["text"], cell.get("answer_start") or [None] * len(cell["text"]), strict=True))
                else:
                    items = cell if isinstance(cell, list) else [cell]
                    given = [
                        (item["text"], item.get("answer_start")) if isinstance(item, dict) else (item, starts[row])
                        for item in items
                    ]
                given = [(str(text), None if start is None or is_blank(start) else int(start)) for text, start in given]
            except (LookupError, ValueError, TypeError) as error:
                raise rows.fault(
                    row, column, 'an answer is a text, or {"text": ..., "answer_start": ...}. Correct it.'
                ) from error
            answers = []
            for text, start in given:
                # Offsets drift when a file's spaces or line breaks change, so the nearest occurrence counts.
                places = [match.start() for match in re.finditer(f"(?={re.escape(text.strip())})", contexts[row])]
                if not places or not text.strip():
                    raise rows.fault(
                        row, column, f"{quoted([text])} is not in the context. Correct it, or remove the row."
                    )
                answers.append((text.strip(), places[int(np.abs(np.subtract(places, start or 0)).argmin())]))
            yield answers

    def learn(self, table: Table) -> None:
        self.settings["may_abstain"] = any(not answers for rows in table.parts() for answers in self.answers_in(rows))

    def held_out_by(self) -> str:
        return self.inputs.columns[1]

    def windows(self, rows: Rows) -> list[Window]:
        tokenizer, length = self.text_model.tokenizer, self.text.max_length
        questions, contexts = rows.strings(self.inputs.columns[0]), rows.strings(self.inputs.columns[1], strip=False)
        windows = []
        for row, (question, context) in enumerate(zip(questions, contexts, strict=True)):
            asked = tokenizer.encode(question, add_special_tokens=False)
            room = length - len(asked) - tokenizer.num_special_tokens_to_add(True)
            if room < length // 4:
                raise rows.fault(
                    row,
                    self.inputs.columns[0],
                    f"it takes {len(asked)} of {length} tokens. Shorten it, or raise --max-length.",
                )
            tokenizer.enable_truncation(length, stride=min(OVERLAP, room // 2), strategy="only_second")
            first = tokenizer.encode(question, context)
            tokenizer.no_truncation()
            for encoding in (first, *first.overflowing):
                tokens = [token for token, sequence in enumerate(encoding.sequence_ids) if sequence == 1]
                if not tokens:
                    raise rows.fault(row, self.inputs.columns[1], "it has no tokens. Fill it in, or remove the row.")
                windows.append(Window(row, encoding, range(tokens[0], tokens[-1] + 1)))
        return windows

    def arrays(self, windows: list[Window]) -> Examples:
        encodings = [window.encoding for window in windows]
        return self.text_model.arrays(
            [each.ids for each in encodings], [each.type_ids for each in encodings], width=self.text.width
        )

    def encode(self, rows: Rows) -> Examples:
        windows, answers = self.windows(rows), list(self.answers_in(rows))
        # A window without the whole answer points at its first token.
        labels = np.zeros((len(windows), 2), np.int64)
        for label, (row, encoding, context) in zip(labels, windows, strict=True):
            offsets = encoding.offsets
            for text, start in answers[row][:1]:
                inside = [
                    token for token in context if offsets[token][1] > start and offsets[token][0] < start + len(text)
                ]
                if inside and offsets[context[0]][0] <= start and offsets[context[-1]][1] >= start + len(text):
                    label[:] = inside[0], inside[-1]
        return self.arrays(windows) | {"labels": labels}

    @property
    def head(self) -> str | None:
        return None if self.fits_model else "span"

    def configure(self, config: dict[str, Any]) -> None:
        describe_head(config, "QuestionAnswering", [])

    def answer(self, rows: Rows, runner: Runner) -> list[Answer]:
        windows, contexts = self.windows(rows), rows.strings(self.inputs.columns[1], strip=False)
        model = self.job.model
        ends = [port.name for port in model.outputs[:2]] if model.finds_spans else ["start_logits", "end_logits"]
        best: dict[int, tuple[float, Answer]] = {}
        abstaining = np.full(len(rows), np.inf)
        for (row, encoding, context), outputs in zip(windows, runner.outputs(self.arrays(windows), ends), strict=True):
            starts, stops = (each[: len(encoding)].astype(float) for each in outputs)
            lengths = np.subtract.outer(context, context).T
            sums = np.where(
                (lengths >= 0) & (lengths < LONGEST_ANSWER), np.add.outer(starts[context], stops[context]), -np.inf
            )
            first, last = (context[int(each)] for each in np.unravel_index(sums.argmax(), sums.shape))
            abstaining[row] = min(abstaining[row], starts[0] + stops[0])
            if row not in best or sums.max() > best[row][0]:
                text = contexts[row][encoding.offsets[first][0] : (b := encoding.offsets[last][1])]
                score = float(softmax(starts)[first] * softmax(stops)[last])
                best[row] = (
                    sums.max(),
                    {"text": text.lstrip(), "start": b - len(text.lstrip()), "end": b, "score": score},
                )
        none = {"text": "", "start": 0, "end": 0, "score": 0.0}
        return [
            none if self.settings.get("may_abstain") and abstaining[row] > best[row][0] else best[row][1]
            for row in range(len(rows))
        ]

    def score(self, table: Table, runner: Runner) -> Scores:
        scores, matches, overlaps = Scores(), 0, 0.0
        for rows in table.parts():
            questions = rows.strings(self.inputs.columns[0])
            for row, (answers, answer) in enumerate(zip(self.answers_in(rows), self.answer(rows, runner), strict=True)):
                texts, found = [text for text, _ in answers] or [""], words_of(answer["text"])
                matches += found in map(words_of, texts)
                overlaps += (own := max(overlap(found, words_of(text)) for text in texts))
                if own < 1:
                    scores.note(answer["score"] - own, rows.places[row], questions[row], texts[0], answer["text"])
        scores.metrics = {"exact_match": matches / table.size, "f1": overlaps / table.size}
        return scores
