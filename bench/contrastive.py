"""Tunes MiniLM on pairs of texts of the same class, in onnxfit and in PyTorch, on the same batches.

Each held-out text then takes the class of its nearest other held-out text. The folder has a train.csv and a test.csv
with a text and a class in each row, as Banking77 does.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "build/python"))

from step import BINARIES
from workloads import Batch, model_inputs, pretrained_minilm

from onnxfit.prepare import prepare

MODEL = "Xenova/all-MiniLM-L6-v2"
BATCH_SIZE, RATE, TEMPERATURE = 32, 1e-4, 0.05
ARRAYS = ["input_ids", "attention_mask", "token_type_ids", "labels"]

Encoder = Callable[[Batch], torch.Tensor]


def load(folder: Path) -> list[Batch]:
    model = hf_hub_download(MODEL, "onnx/model.onnx")
    hf_hub_download(MODEL, "tokenizer.json")
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch) / name for name in ("train.npz", "train.eval.npz")]
        prepare(model, data=folder / "train.csv", eval_data=folder / "test.csv", out=files[0], max_length=32)
        splits = [np.load(file) for file in files]
        return [{name: torch.from_numpy(split[name]) for name in ARRAYS} for split in splits]


def take(texts: Batch, rows: torch.Tensor) -> Batch:
    return {name: array[rows] for name, array in model_inputs(texts).items()}


def draw_pairs(labels: torch.Tensor, steps: int) -> torch.Tensor:
    """Row numbers [steps, batch, 2]. The pairs of a batch are of different classes, so every negative is a true one."""
    members = [torch.nonzero(labels == label).flatten() for label in labels.unique()]
    classes = torch.cat([torch.randperm(len(members))[:BATCH_SIZE] for _ in range(steps)])
    return torch.stack([members[c][torch.randperm(len(members[c]))[:2]] for c in classes]).view(steps, -1, 2)


def embed(encoder: Encoder, texts: Batch) -> torch.Tensor:
    mask = texts["attention_mask"].unsqueeze(-1)
    return functional.normalize((encoder(texts) * mask).sum(1) / mask.sum(1))


def neighbour_accuracy(encoder: Encoder, texts: Batch) -> float:
    labels = texts["labels"]
    with torch.no_grad():
        vectors = torch.cat([embed(encoder, take(texts, rows)) for rows in torch.arange(len(labels)).split(64)])
    nearest = (vectors @ vectors.T).fill_diagonal_(-1).argmax(1)
    return float((labels[nearest] == labels).float().mean())


def in_onnxruntime(model: Path, threads: int) -> Encoder:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda texts: torch.from_numpy(session.run(None, {name: x.numpy() for name, x in texts.items()})[0])


def tune_in_onnxfit(model: Path, texts: Batch, pairs: torch.Tensor, folder: Path, threads: int) -> Path:
    arrays = {
        name + suffix: array.numpy()
        for suffix, rows in zip(("", "_pair"), pairs.flatten(0, 1).T, strict=True)
        for name, array in take(texts, rows).items()
    }
    np.savez(folder / "pairs.npz", allow_pickle=False, **arrays)
    command = [str(BINARIES / "onnxfit"), "train", str(model), f"--data={folder / 'pairs.npz'}", "--no-shuffle"]
    command += ["--loss=contrastive", f"--batch-size={pairs.shape[1]}", f"--lr={RATE}", "--schedule=linear"]
    subprocess.run([*command, f"--threads={threads}", f"--out={folder / 'tuned.onnx'}"], check=True)
    return folder / "tuned.onnx"


def tune_in_torch(texts: Batch, pairs: torch.Tensor) -> Encoder:
    model = pretrained_minilm()

    def encoder(batch: Batch) -> torch.Tensor:
        return model(**batch)[0]

    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / len(pairs))
    for batch in pairs:
        first, second = (embed(encoder, take(texts, rows)) for rows in batch.T)
        functional.cross_entropy(first @ second.T / TEMPERATURE, torch.arange(len(batch))).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return encoder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    train, test = load(options.folder)
    pairs = draw_pairs(train["labels"], options.steps)
    model = Path(hf_hub_download(MODEL, "onnx/model.onnx"))

    def report(name: str, encoder: Encoder) -> None:
        print(f"| {name} | {neighbour_accuracy(encoder, test):.2%} |", flush=True)

    print("| Model | Nearest-neighbour accuracy |\n|---|---|")
    report("As published", in_onnxruntime(model, options.threads))
    with tempfile.TemporaryDirectory() as folder:
        tuned = tune_in_onnxfit(model, train, pairs, Path(folder), options.threads)
        report("Tuned by onnxfit", in_onnxruntime(tuned, options.threads))
    report("Tuned by PyTorch", tune_in_torch(train, pairs))


if __name__ == "__main__":
    main()
