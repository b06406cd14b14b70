"""Runs each task with onnxfit's defaults, and then its usual trainer with the options that onnxfit chose.

Neither is scored by onnxfit: Optimum loads its folder, and Transformers the peer's. DATA has banking77/, wnut17/,
xquad/ and e2e/. The models are those that `./dev test wild` exports.
"""

from __future__ import annotations

import argparse
import csv
import json
import os
import random
import re
import shlex
import string
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import sacrebleu
from seqeval.metrics import f1_score

HERE = Path(__file__).resolve().parent
BUILD = HERE.parent / "build"
MINILM = ("hf://Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2")

Rows = list[dict[str, Any]]


@dataclass
class Trial:
    kind: str  # As tasks_peer.py and tasks_answers.py know it.
    model: str  # Ours.
    source: str  # The peer's.
    training: Rows
    test: Rows
    metric: str
    score: Callable[[Rows, list[Any]], float]


def shuffled(rows: list[Any]) -> list[Any]:
    return random.Random(0).sample(rows, len(rows))


def read_csv(path: Path) -> Rows:
    with path.open(newline="") as file:
        return shuffled(list(csv.DictReader(file)))


def read_conll(path: Path) -> Rows:
    sentences = [[line.split() for line in each.splitlines()] for each in re.split(r"\n\s*\n", path.read_text())]
    return shuffled([{"tokens": [w for w, _ in each], "tags": [tag for _, tag in each]} for each in sentences if each])


def read_squad(path: Path) -> list[Rows]:
    """The questions on each paragraph."""
    paragraphs = [each for article in json.loads(path.read_text())["data"] for each in article["paragraphs"]]
    return [
        [{"question": qa["question"], "context": each["context"], "answers": qa["answers"]} for qa in each["qas"]]
        for each in shuffled(paragraphs)
    ]


def joined(groups: list[Rows]) -> Rows:
    return [row for group in groups for row in group]


def accuracy_on(column: str) -> Callable[[Rows, list[Any]], float]:
    return lambda rows, answers: 100 * mean(row[column] == answer for row, answer in zip(rows, answers, strict=True))


def word_f1(rows: Rows, answers: list[str]) -> float:
    """SQuAD's: without case, punctuation and articles."""

    def words(text: str) -> Counter[str]:
        plain = text.lower().translate(str.maketrans("", "", string.punctuation))
        return Counter(word for word in plain.split() if word not in ("a", "an", "the"))

    pairs = [(words(row["answers"][0]["text"]), words(answer)) for row, answer in zip(rows, answers, strict=True)]
    return 100 * mean(2 * (a & b).total() / max(1, a.total() + b.total()) for a, b in pairs)


def classification(data: Path) -> Trial:
    training, test = (read_csv(data / f"banking77/{name}.csv") for name in ("train", "test"))
    return Trial("classification", *MINILM, training, test, "accuracy", accuracy_on("category"))


def few_examples(data: Path) -> Trial:
    trial = classification(data)
    classes = sorted({row["category"] for row in trial.training})
    trial.training = shuffled(joined([[r for r in trial.training if r["category"] == name][:10] for name in classes]))
    return trial


def tagging(data: Path) -> Trial:
    training, test = (read_conll(data / f"wnut17/{name}.conll") for name in ("train", "dev"))
    models = (str(BUILD / "wild/distilbert"), "distilbert/distilbert-base-uncased")

    def entity_f1(rows: Rows, tags: list[Any]) -> float:
        return 100 * float(f1_score([row["tags"] for row in rows], tags))

    return Trial("tagging", *models, training[:1500], test, "entity F1", entity_f1)


def question_answering(data: Path) -> Trial:
    paragraphs = read_squad(data / "xquad/xquad.en.json")
    models = (str(BUILD / "wild/squad"), "distilbert/distilbert-base-cased-distilled-squad")
    return Trial("spans", *models, joined(paragraphs[:30]), joined(paragraphs[160:]), "F1", word_f1)


def retrieval(data: Path) -> Trial:
    paragraphs = read_squad(data / "xquad/xquad.en.json")
    training, test = (
        [{"question": row["question"], "context": row["context"]} for row in joined(part)]
        for part in (paragraphs[:100], paragraphs[100:])
    )
    return Trial("embedding", *MINILM, training, test, "top-1", accuracy_on("context"))


def chat(data: Path) -> Trial:
    trial = classification(data)
    training, test = (
        [{"prompt": row["text"], "completion": row["category"]} for row in rows]
        for rows in (trial.training[:700], trial.test[:500])
    )
    models = (str(BUILD / "wild/smol"), "HuggingFaceTB/SmolLM2-135M-Instruct")
    return Trial("chat", *models, training, test, "exact match", accuracy_on("completion"))


def seq2seq(data: Path) -> Trial:
    references: dict[str, list[str]] = {}
    for row in read_csv(data / "e2e/devset.csv"):
        references.setdefault(row["mr"], []).append(row["ref"])
    meanings = shuffled(list(references))
    training = shuffled([{"mr": mr, "ref": ref} for mr in meanings[:300] for ref in references[mr]])[:500]
    test = [{"mr": mr, "refs": references[mr]} for mr in meanings[300:]]

    def bleu(rows: Rows, texts: list[Any]) -> float:
        most = max(len(row["refs"]) for row in rows)
        streams = [[row["refs"][i] if row["refs"][i:] else None for row in rows] for i in range(most)]
        return float(sacrebleu.corpus_bleu(texts, streams).score)

    return Trial("seq2seq", str(BUILD / "wild/t5_cached"), "google-t5/t5-small", training, test, "BLEU", bleu)


TRIALS = {
    make.__name__.replace("_", "-"): make
    for make in (classification, few_examples, tagging, question_answering, retrieval, chat, seq2seq)
}


def execute(environment: str, *words: object) -> tuple[str, float]:
    """What it has printed, and its seconds."""
    # conda-forge's PyTorch needs its own C++ library, also if another package has loaded the system's first.
    library = BUILD / "peer/lib/libstdc++.so.6"
    variables = {"PYTHONPATH": str(BUILD / "python")} | ({"LD_PRELOAD": str(library)} if library.exists() else {})
    line, start = [str(BUILD / environment / "bin/python"), *map(str, words)], time.perf_counter()
    done = subprocess.run(
        line, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(done.stdout)
    return done.stdout, time.perf_counter() - start


def compare(trial: Trial, folder: Path, *, seed: int, alone: bool) -> list[str]:
    data, test, answers = folder / "train.jsonl", folder / "test.jsonl", folder / "answers.json"
    for path, rows in ((data, trial.training), (test, trial.test)):
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def score(environment: str, tuned: Path) -> str:
        execute(environment, HERE / "tasks_answers.py", trial.kind, tuned, test, answers)
        return f"{trial.score(trial.test, json.loads(answers.read_text())):.1f}"

    flags = [f"--data={data}", f"--out={folder / 'ours'}/", *([f"--seed={seed}"] if seed else [])]
    printed, seconds = execute("venv", "-m", "onnxfit", "train", trial.model, *flags)
    (folder / "printed.txt").write_text(printed)
    cells = [score("wild_optimum", folder / "ours"), f"{seconds:.0f} s"]
    if alone:
        return cells
    chosen = shlex.split(printed.split("Chosen: ")[1].splitlines()[0])
    chosen += [f"--held-out={count}" for count in re.findall(r"(\d+) examples are held out", printed)]
    peer = [HERE / "tasks_peer.py", trial.kind, trial.source, data, folder / "peer", f"--seed={seed}"]
    seconds = execute("task_peers", *peer, *chosen)[1]
    return [*cells, score("task_peers", folder / "peer"), f"{seconds:.0f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TRIALS)} (all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--alone", action="store_true", help="leave the peer out")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the data and the tuned models")
    options = parser.parse_args()
    print("| Task | Examples, test | Metric | onnxfit | Time | Peer | Time |\n|---|---|---|---|---|---|---|")
    for name in options.tasks or TRIALS:
        trial = TRIALS[name](options.data)
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(options.keep or scratch, name)).mkdir(parents=True, exist_ok=True)
            cells = compare(trial, folder, seed=options.seed, alone=options.alone)
        sizes = f"{len(trial.training):,}, {len(trial.test):,}"
        print(f"| {' | '.join([name, sizes, trial.metric, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
