"""Writes a tuned folder's answers: through Optimum if it has ONNX files, and otherwise through Transformers.

Usage: tasks_answers.py KIND FOLDER TEST.jsonl ANSWERS.json
"""

from __future__ import annotations

import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

Rows = list[dict[str, Any]]
CLASSES = {
    "classification": "ForSequenceClassification",
    "tagging": "ForTokenClassification",
    "spans": "ForQuestionAnswering",
    "embedding": "ForFeatureExtraction",
    "chat": "ForCausalLM",
    "seq2seq": "ForSeq2SeqLM",
}
LONGEST_ANSWER = 30


class Tuned:
    def __init__(self, kind: str, folder: Path) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if any(folder.rglob("*.onnx")):
            loader = getattr(importlib.import_module("optimum.onnxruntime"), f"ORTModel{CLASSES[kind]}")
        else:
            loader = getattr(transformers, f"AutoModel{CLASSES[kind]}", transformers.AutoModel)
        self.model = loader.from_pretrained(folder)

    def tokens(self, *texts: object, **options: object) -> Any:  # noqa: ANN401
        return self.tokenizer(*texts, padding=True, return_tensors="pt", **options)

    def classification(self, rows: Rows) -> list[Any]:
        logits = self.model(**self.tokens([row["text"] for row in rows])).logits
        return [self.model.config.id2label[number] for number in logits.argmax(-1).tolist()]

    def tagging(self, rows: Rows) -> list[Any]:
        batch = self.tokens([row["tokens"] for row in rows], is_split_into_words=True)
        best = self.model(**batch).logits.argmax(-1).tolist()
        spans = [[batch.word_to_tokens(i, word) for word in range(len(row["tokens"]))] for i, row in enumerate(rows)]
        names = self.model.config.id2label
        return [[names[best[i][span.start]] if span else "O" for span in row] for i, row in enumerate(spans)]

    def spans(self, rows: Rows) -> list[Any]:
        questions, contexts = ([row[name] for row in rows] for name in ("question", "context"))
        batch = self.tokens(questions, contexts, truncation="only_second", max_length=512)
        outputs, answers = self.model(**batch), []
        for i, context in enumerate(contexts):
            inside = torch.tensor([part == 1 for part in batch.sequence_ids(i)])
            allowed = (inside[:, None] & inside).triu().tril(LONGEST_ANSWER - 1)
            scores = (outputs.start_logits[i][:, None] + outputs.end_logits[i]).masked_fill(~allowed, -torch.inf)
            start, end = divmod(int(scores.argmax()), len(inside))
            answers.append(context[batch.token_to_chars(i, start).start : batch.token_to_chars(i, end).end])
        return answers

    def vectors(self, texts: list[str]) -> list[Any]:
        batch = self.tokens(texts, truncation=True, max_length=512)
        sums = (self.model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        return list(torch.nn.functional.normalize(sums))

    def chat(self, rows: Rows) -> list[Any]:
        turns = [[{"role": "user", "content": row["prompt"]}] for row in rows]
        prompts = self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        batch = self.tokens(prompts, padding_side="left", add_special_tokens=False)
        ids = self.model.generate(**batch, max_new_tokens=16, do_sample=False)[:, batch["input_ids"].shape[1] :]
        return [text.strip() for text in self.tokenizer.batch_decode(ids, skip_special_tokens=True)]

    def seq2seq(self, rows: Rows) -> list[Any]:
        ids = self.model.generate(**self.tokens([row["mr"] for row in rows]), max_new_tokens=80, do_sample=False)
        return list(self.tokenizer.batch_decode(ids, skip_special_tokens=True))


def in_batches(answer: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]:
    """Items of like length share a batch."""
    order = sorted(range(len(items)), key=lambda i: len(str(items[i])))
    answers = [each for at in range(0, len(order), 16) for each in answer([items[i] for i in order[at : at + 16]])]
    return [each for _, each in sorted(zip(order, answers, strict=True), key=lambda pair: pair[0])]


def main() -> None:
    kind, folder, test, out = sys.argv[1:]
    torch.set_grad_enabled(False)
    tuned, rows = Tuned(kind, Path(folder)), [json.loads(line) for line in Path(test).read_text().splitlines()]
    if kind == "embedding":
        contexts = sorted({row["context"] for row in rows})
        questions = torch.stack(in_batches(tuned.vectors, [row["question"] for row in rows]))
        answers = [contexts[i] for i in (questions @ torch.stack(in_batches(tuned.vectors, contexts)).T).argmax(1)]
    else:
        answers = in_batches(getattr(tuned, kind), rows)
    Path(out).write_text(json.dumps(answers))


if __name__ == "__main__":
    main()
