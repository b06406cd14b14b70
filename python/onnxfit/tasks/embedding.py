"""A vector for each text, near those of the texts that go with it. The data has pairs, triplets or scored pairs."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxfit.reading.columns import LABEL_NAMES, ColumnChooser, Columns
from onnxfit.reading.errors import UserError, quoted
from onnxfit.reading.examples import Examples, Sequences
from onnxfit.reading.folder import read_json
from onnxfit.reading.job import Job
from onnxfit.reading.labels import Census
from onnxfit.reading.table import Rows, Table, as_text

from ._defaults import Recipe
from ._labelled import holds_truths
from ._pooling import declared_modules, declared_pooling
from ._runner import Runner
from ._scores import Scores, pearson, rank_of_best, ranking_metrics, spearman
from ._task import Answer, Task

POOLED_OUTPUT = "sentence_embedding"


def is_bare_encoder(job: Job) -> bool:
    return any(name.endswith("Model") for name in job.model.folder.settings("config.json").get("architectures") or [])


class Embedding(Task):
    name = "embedding"
    losses = ("contrastive", "cosine")
    recipe = Recipe(lr=3e-5, epochs=2, batch_size=32, dropout=0.1)

    @classmethod
    def fits(cls, table: Table, job: Job) -> bool:
        chooser = job.chooser(table)
        if job.model.has_encoder or not chooser.has_pair() or not (job.options.loss or cls.is_served_by(job)):
            return False
        chooser.pair()
        labels = chooser.labels or chooser.usual(LABEL_NAMES)
        if not labels or job.options.loss:
            return True
        are_scores = holds_truths(chooser.table.sample(labels[0])) or Census.of(table, labels[0]).are_amounts(job.model)
        return are_scores and bool(declared_pooling(job) or is_bare_encoder(job))

    @classmethod
    def is_served_by(cls, job: Job) -> bool:
        model = job.model
        is_classifier = (
            bool(model.own_names(model.output.shape[-1] if model.output.shape else None))
            and model.output.role != "features"
        )
        return job.reads and model.output_width != 1 and not model.finds_spans and not is_classifier

    @classmethod
    def choose(cls, chooser: ColumnChooser, job: Job) -> Columns:
        texts = chooser.pair() + chooser.negatives()
        chooser.take(*chooser.named([("answers",)]))  # Of SQuAD, whose contexts are what is to be found.
        labels = chooser.labels or chooser.usual(LABEL_NAMES)
        return chooser.finish(texts, chooser.free) if labels or job.options.loss == "cosine" else Columns(texts)

    def start(self) -> None:
        job, folder = self.job, self.job.model.folder
        modules = declared_modules(job)
        has_pooled = any(port.name == POOLED_OUTPUT for port in job.model.outputs)
        if not has_pooled and (others := set(modules) - {"Transformer", "Pooling", "Normalize"}):
            raise UserError(
                f"{folder.companion('modules.json')}: the ONNX file lacks its {quoted(others)}. "
                "Export it with all modules."
            )
        prompts = folder.settings("config_sentence_transformers.json")
        named = prompts.get("prompts") or {}
        usual = named.get(prompts.get("default_prompt_name"), "")
        self.settings = {
            "output": POOLED_OUTPUT if has_pooled else None,
            "pool": None if has_pooled else declared_pooling(job),
            "normalizes": "Normalize" in modules or not modules,
            "prompts": [named.get("query") or usual, named.get("document") or named.get("passage") or usual],
        }
        if any(self.settings["prompts"]) and any(
            read_json(path).get("include_prompt") is False for path in folder.companions(("?_Pooling/config.json",))
        ):
            raise UserError(
                f"{folder.root}: its pooling leaves the prompt out, which onnxfit's cannot. "
                "Export the model with its pooling."
            )
        if not job.options.max_length and (
            length := folder.settings("sentence_bert_config.json").get("max_seq_length")
        ):
            self.text.max_length = min(self.text_model.position_limit() or length, length)

    def learn(self, table: Table) -> None:
        if not self.labels:
            return
        column, reader = self.labels[0], self.job.numbers_of(table)
        scores = np.concatenate([reader.column(rows, column) for rows in table.parts()])
        if self.job.options.loss == "contrastive" or self.inputs.columns[2:]:
            complaint = (
                "the contrastive loss would take every pair as a match, whatever its label. "
                "Use --loss cosine on pairs, or keep only the matches and --ignore this column."
            )
            raise table.fault(table.start.places[int(scores[: len(table.start)].argmin())], column, complaint)
        self.loss = "cosine"
        # Such as STS's, from 0 to 5.
        self.settings["scale"] = max(1.0, float(np.ceil(np.abs(scores).max())))

    def members(self, rows: Rows) -> list[list[str]]:
        """The first texts, the second ones, and those of each negative."""
        members = [rows.strings(column) for column in self.inputs.columns[:2]]
        for column in self.inputs.columns[2:]:
            lists = [cell if isinstance(cell, list) else [cell] for cell in rows.cells(column)]
            count = len(first) if isinstance(first := rows.table.start.raw(column)[0], list) else 1
            for row, texts in enumerate(lists):
                if len(texts) != count:
                    raise rows.fault(
                        row, column, f"it has {len(texts)} negatives, but the first row has {count}. Give all as many."
                    )
            members += [list(map(as_text, texts)) for texts in zip(*lists, strict=True)]
        return members

    def arrays(self, texts: list[str], member: int, suffix: str = "") -> Examples:
        prompts = self.settings.get("prompts", ["", ""])
        # Scored pairs are alike on both sides.
        prompt = prompts[0 if self.labels else min(member, 1)]
        return self.text.arrays([prompt + text for text in texts], self.text_model, suffix)

    def encode(self, rows: Rows) -> Examples:
        examples: Examples = {}
        for member, texts in enumerate(self.members(rows)):
            examples |= self.arrays(
                texts, member, ("", "_pair", "_negative")[member] if member < 3 else f"_negative{member - 1}"
            )
        return examples | ({"labels": self.scores_in(rows)} if self.labels else {})

    def scores_in(self, rows: Rows) -> NDArray[np.float32]:
        scores = self.job.numbers_of(rows.table).column(rows, self.labels[0]).ravel()
        return np.asarray(scores / self.settings.get("scale", 1), np.float32)

    def describe(self) -> list[str]:
        scale = self.settings.get("scale", 1)
        scores = f"Scores: {quoted(self.labels)}" + (f", divided by {scale:g}." if scale != 1 else ".")
        return [*super().describe(), *([scores] if self.labels else [])]

    def options(self) -> dict[str, Any]:
        return super().options() | {"pool": self.settings.get("pool"), "model_output": self.settings.get("output")}

    def embed(self, texts: list[str], member: int, runner: Runner) -> NDArray[np.float32]:
        pool, vectors = runner.options.get("pool") or "mean", []
        for first in range(0, len(texts), 1024):
            examples = self.arrays(texts[first : first + 1024], member)
            ids = examples[self.text_model.ports["ids"].name]
            assert isinstance(ids, Sequences)
            for row, (output,) in zip(ids.rows, runner.outputs(examples), strict=True):
                tokens = np.atleast_2d(output)[: len(row) if "mask" in self.text_model.ports else None]
                vectors.append(tokens.mean(0) if pool == "mean" else tokens[0 if pool == "first" else -1].copy())
        return np.stack(vectors).astype(np.float32)

    def directions(self, texts: list[str], member: int, runner: Runner) -> NDArray[np.float32]:
        vectors = self.embed(texts, member, runner)
        return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))

    def score_pairs(self, table: Table, runner: Runner) -> Scores:
        scores, parts = Scores(), []
        for rows in table.parts():
            firsts, seconds = self.members(rows)
            cosines = (self.directions(firsts, 0, runner) * self.directions(seconds, 1, runner)).sum(1)
            parts.append(np.stack([labels := self.scores_in(rows), cosines]))
            for row, miss in enumerate(np.abs(labels - cosines)):
                scores.note(
                    miss,
                    rows.places[row],
                    f"{firsts[row]} | {seconds[row]}",
                    f"{labels[row]:.3g}",
                    f"{cosines[row]:.3g}",
                )
        scores.metrics = {metric.__name__: metric(*np.concatenate(parts, 1)) for metric in (spearman, pearson)}
        return scores

    def score(self, table: Table, runner: Runner) -> Scores:
        """Each first text searches all the table's other texts."""
        if self.labels:
            return self.score_pairs(table, runner)
        numbers: dict[str, int] = {}
        relevant, places = defaultdict(list), dict[str, int]()
        for rows in table.parts():
            for place, query, *texts in zip(rows.places, *self.members(rows), strict=True):
                relevant[query].append([numbers.setdefault(text, len(numbers)) for text in texts][0])  # noqa: RUF015
                places.setdefault(query, place)
        corpus, scores, ranks = list(numbers), Scores(), []
        vectors = self.directions(corpus, 1, runner)
        for query, vector in zip(relevant, self.directions(list(relevant), 0, runner), strict=True):
            cosines = vectors @ vector
            if query in numbers and numbers[query] not in relevant[query]:
                cosines[numbers[query]] = -np.inf
            ranks.append(rank_of_best(cosines, np.isin(np.arange(len(corpus)), relevant[query])))
            if ranks[-1] > 1:
                scores.note(ranks[-1], places[query], query, corpus[relevant[query][0]], corpus[cosines.argmax()])
        scores.metrics = ranking_metrics(ranks)
        return scores

    @property
    def query_columns(self) -> list[str]:
        return self.inputs.columns[:1]

    def answer(self, rows: Rows, runner: Runner) -> list[Answer]:
        embed = self.directions if self.settings.get("normalizes", True) else self.embed
        return [{"embedding": vector} for vector in embed(rows.strings(self.inputs.columns[0]), 0, runner).tolist()]

    @staticmethod
    def show(answer: Answer) -> str:
        return " ".join(f"{value:.6g}" for value in answer["embedding"])
