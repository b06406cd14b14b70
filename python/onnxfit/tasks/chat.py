"""Answering as the assistant, in the model's own template. The loss is on the assistant's turns alone."""

from __future__ import annotations

from collections.abc import Iterator

from onnxfit.reading.columns import ColumnChooser, Columns
from onnxfit.reading.examples import Examples
from onnxfit.reading.job import Job
from onnxfit.reading.table import Rows, Table

from ._conversations import CONVERSATIONS, Conversing, Turns, listed_turns
from ._defaults import Recipe
from ._labelled import kinds_of_labels

# The last of each is the answer.
EXCHANGES = (
    ("instruction", "input", "output"),
    ("instruction", "context", "response"),
    *(
        (prompt, answer)
        for prompt in ("prompt", "instruction", "input", "question")
        for answer in ("completion", "response", "output", "answer")
    ),
)


class Chat(Conversing):
    name = "chat"
    losses = ("next-token",)
    recipe = Recipe(lr=3e-4, epochs=2, batch_size=8)
    usual_columns = ("prompt",)

    @classmethod
    def fits(cls, table: Table, job: Job) -> bool:
        if not job.writes or table.has("chosen", "rejected") or not table.names:
            return False
        if job.chooser(table).named((*CONVERSATIONS, *EXCHANGES)) or job.options.text_pair:
            return True
        # A model that chats could also be taught to say a class's name.
        return bool(
            (job.text_model.frontend.chat_template or job.options.loss)
            and (job.options.labels or (not job.options.loss and kinds_of_labels(table, job)))
        )

    @classmethod
    def is_served_by(cls, job: Job) -> bool:
        return job.writes

    @classmethod
    def is_usual_for(cls, job: Job) -> bool:
        return job.writes and bool(job.text_model.frontend.chat_template)

    @classmethod
    def choose(cls, chooser: ColumnChooser, job: Job) -> Columns:
        chooser.take(*chooser.named([("tools",)]))
        system = chooser.take(*chooser.named([("system",)]))
        if not chooser.labels and not job.options.text_pair:
            whole = [job.options.text] if job.options.text else chooser.named(CONVERSATIONS)
            if whole and (not job.options.text or listed_turns(chooser.table.start.raw(whole[0])[0])):
                return Columns(chooser.take(*whole) + system)
        columns = chooser.source_and_target(EXCHANGES)
        return Columns(columns.inputs + system, columns.labels)

    def conversation_in(self, rows: Rows, row: int) -> tuple[Turns, int]:
        """With the first turn that is to be learned."""
        prompt = self.with_system(self.prompt_in(rows, row))
        return (
            (prompt + self.turns_in(rows, row, self.labels[0], "assistant"), len(prompt))
            if self.labels
            else (prompt, 0)
        )

    def encode(self, rows: Rows) -> Examples:
        conversations = (self.conversation_in(rows, row) for row in range(len(rows)))
        ids, labels = zip(
            *(self.tokenize(turns, rows, row, first) for row, (turns, first) in enumerate(conversations)), strict=True
        )
        return self.text_model.with_labels(ids, labels)

    def shown(self, rows: Rows) -> Iterator[tuple[str, str]]:
        for row in range(len(rows)):
            *_, given, expected = self.conversation_in(rows, row)[0]
            yield given["content"], expected["content"]
