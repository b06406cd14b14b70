"""Conversations in their usual forms, and the model's own template for them."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from onnxfit.reading.columns import ColumnChooser
from onnxfit.reading.errors import UserError, quoted
from onnxfit.reading.examples import IGNORED_LABEL
from onnxfit.reading.labels import as_list
from onnxfit.reading.table import Rows, as_text, is_blank, plain

from ._generation import generate
from ._runner import Runner
from ._task import Answer
from ._writing import Writing

Turns = list[dict[str, Any]]

CONVERSATIONS = (("messages",), ("conversations",), ("conversation",))
PROMPTS = (*CONVERSATIONS, ("prompt",), ("instruction", "input"), ("instruction",), ("question",))
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def listed_turns(cell: object) -> list[Any] | None:
    if isinstance(cell, str) and cell.startswith("[{"):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    turns = as_list(cell)
    return turns if turns and all(isinstance(turn, dict) for turn in turns) else None


class Conversing(Writing):
    def start(self) -> None:
        self.text_model.require_causal()
        self.settings = {"system": self.job.options.system} if self.job.options.system else {}

    def turns_in(self, rows: Rows, row: int, column: str, role: str) -> Turns:
        """A list of turns, also in ShareGPT's words, or a text that is one turn of this role."""
        cell = rows.rows[row][rows.table.index(column)]
        if is_blank(cell):
            raise rows.fault(row, column, "it is empty. Fill it in, or remove the row.")
        listed = listed_turns(cell)
        if listed is None and not isinstance(cell, list | dict):
            return [{"role": role, "content": as_text(cell)}]
        turns = []
        for given in listed or [cell]:
            # Parquet gives each turn the keys that any has.
            turn = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
            speaker, content = (
                turn.pop("from", turn.get("role")),
                turn.pop("value", turn.get("content", "" if "tool_calls" in turn else None)),
            )
            if isinstance(content, list) and all(
                isinstance(part, dict) and part.get("type") == "text" for part in content
            ):
                content = "".join(part["text"] for part in content)
            if not isinstance(speaker, str) or not isinstance(content, str):
                raise rows.fault(
                    row, column, f'{quoted([given])} is not a turn, such as {{"role": "user", "content": "Hello"}}'
                )
            turns.append(turn | {"role": ROLES.get(speaker.lower(), speaker.lower()), "content": as_text(content)})
        return turns

    def prompt_in(self, rows: Rows, row: int) -> Turns:
        """Alpaca's input follows its instruction."""
        turns: Turns = []
        for column in self.inputs.columns:
            is_optional = bool(turns) or plain(column) == "system"
            if is_optional and is_blank(rows.rows[row][rows.table.index(column)]):
                continue
            more = self.turns_in(rows, row, column, "system" if plain(column) == "system" else "user")
            if turns and turns[-1]["role"] == more[0]["role"] == "user":
                turns[-1]["content"] += "\n\n" + more.pop(0)["content"]
            turns = more + turns if plain(column) == "system" else turns + more
        return turns

    def with_system(self, turns: Turns) -> Turns:
        system = self.job.options.system or self.settings.get("system")
        return [{"role": "system", "content": system}, *turns] if system and turns[0]["role"] != "system" else turns

    def render(self, turns: Turns, rows: Rows, row: int, *, asks: bool = False) -> str:
        """With `asks`, up to where the assistant's next turn starts."""
        frontend = self.text_model.frontend
        if not frontend.chat_template:
            if [turn["role"] for turn in turns if turn["role"] != "system"] not in (["user"], ["user", "assistant"]):
                raise UserError(
                    f"{self.text_model.path}: this model has no chat template. "
                    "Use a model that has, or prompts with completions."
                )
            end = "" if self.text_model.end is None else self.text_model.tokenizer.id_to_token(self.text_model.end)
            start = self.text_model.tokenizer.decode(self.text_model.start, skip_special_tokens=False)
            return str(start) + "".join(
                turn["content"] + (end if turn["role"] == "assistant" else "\n") for turn in turns
            )
        tools = rows.rows[row][rows.table.index("tools")] if rows.table.has("tools") else None
        try:
            return str(
                frontend.apply_chat_template(
                    turns, tools=listed_turns(tools), tokenize=False, add_generation_prompt=asks
                )
            )
        except Exception as error:  # A template may raise anything.
            raise rows.fault(
                row, (self.inputs.columns or self.labels)[0], f"the model's chat template refuses it ({error})"
            ) from error

    def tokenize(self, turns: Turns, rows: Rows, row: int, first_learned: int = 0) -> tuple[list[int], list[int]]:
        """The ids, and labels on the assistant's turns, each with the mark that ends it."""
        whole, spans = self.render(turns, rows, row), [(0, 0)]
        column = (self.labels or self.inputs.columns)[0]
        for number, turn in enumerate(turns):
            if turn["role"] != "assistant" or number < max(first_learned, 1) or turn.get("weight") == 0:
                continue
            before, after = (
                self.render(turns[:number], rows, row, asks=True),
                self.render(turns[: number + 1], rows, row),
            )
            if whole.startswith(after) and after.startswith(before):
                spans.append((len(before), len(after)))
                continue
            # Some templates write a turn otherwise once it is no longer the last.
            content = turn["content"].strip()
            shared = next((at for at, (a, b) in enumerate(zip(whole, before, strict=False)) if a != b), len(before))
            start = whole.find(content, max(shared, spans[-1][1]))
            if start < 0 or not content:
                raise rows.fault(
                    row,
                    column,
                    f"the model's chat template does not keep turn {number + 1} as it is. Give each answer a row.",
                )
            spans.append((start, start + len(content) + 1))
        encoding = self.text_model.tokenizer.encode(whole, add_special_tokens=False)
        ids, length = encoding.ids, self.text.max_length
        labels = [
            token if any(a < last and first < b for a, b in spans) else IGNORED_LABEL
            for token, (first, last) in zip(ids, encoding.offsets, strict=True)
        ]
        if set(labels[1:length]) <= {IGNORED_LABEL}:
            cure = (
                f"its answer starts after {length} tokens. Raise --max-length"
                if spans[1:]
                else "it has no answer of the assistant's. Add one"
            )
            raise rows.fault(row, column, f"{cure}, or remove the row.")
        self.text.cut += len(ids) > length
        return ids[:length], labels[:length]

    def choose_queries(self, chooser: ColumnChooser) -> list[str]:
        return (
            chooser.take(*chooser.named(PROMPTS))
            if chooser.named(PROMPTS) and not chooser.options.text
            else chooser.text()
        )

    @property
    def query_columns(self) -> list[str]:
        return ["prompt"]

    def answer(self, rows: Rows, runner: Runner) -> list[Answer]:
        prompts = []
        for row in range(len(rows)):
            turns = self.with_system(self.prompt_in(rows, row))
            text = self.render(turns[:-1] if turns[-1]["role"] == "assistant" else turns, rows, row, asks=True)
            prompts.append(self.text_model.tokenizer.encode(text, add_special_tokens=False).ids)
        return [{"text": text.strip()} for text in generate(self.job, runner, prompts)]
