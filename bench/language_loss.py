"""Fine-tunes distilgpt2 on a text file in onnxfit and in PyTorch, on the same batches, and compares held-out losses."""

from __future__ import annotations

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from workloads import WORKLOADS, Batch

ONNXFIT = Path(__file__).resolve().parents[1] / "build/bin/onnxfit"
WORKLOAD = WORKLOADS["distilgpt2"]
BATCH, TOKENS, RATE = 4, 128, 1e-4


def as_batch(windows: torch.Tensor) -> Batch:
    return {"input_ids": windows, "attention_mask": torch.ones_like(windows)}


def pytorch_losses(train: torch.Tensor, held_out: torch.Tensor) -> tuple[float, float]:
    """The held-out loss before and after."""
    model, _ = WORKLOAD.build()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)

    def loss(windows: torch.Tensor) -> torch.Tensor:
        return WORKLOAD.loss(model(**as_batch(windows)), as_batch(windows))

    def evaluate() -> float:
        with torch.no_grad():
            return sum(float(loss(windows)) * len(windows) for windows in held_out.split(BATCH)) / len(held_out)

    before = evaluate()
    for windows in train.split(BATCH):
        loss(windows).backward()
        optimizer.step()
        optimizer.zero_grad()
    return before, evaluate()


def onnxfit_loss(train: torch.Tensor, held_out: torch.Tensor, folder: Path) -> tuple[float, bool]:
    """The held-out loss after, and whether the file's two copies of the embedding are still equal."""
    for name, windows in {"train": train, "held_out": held_out}.items():
        np.savez(folder / f"{name}.npz", **{key: array.numpy() for key, array in as_batch(windows).items()})
    options = f"--data=train.npz --eval-data=held_out.npz --loss=next-token --batch-size={BATCH} --lr={RATE}"
    options += " --no-shuffle --out=tuned.onnx --log=log.jsonl"
    model = WORKLOAD.onnx_file(folder / "model.onnx")
    subprocess.run([ONNXFIT, "train", model, *options.split()], cwd=folder, check=True)
    stored = sorted(onnx.load(folder / "tuned.onnx").graph.initializer, key=lambda tensor: len(tensor.raw_data))
    first, second = (onnx.numpy_helper.to_array(tensor) for tensor in stored[-2:])
    last_step = json.loads((folder / "log.jsonl").read_text().splitlines()[-1])
    return last_step["eval_loss"], np.array_equal(first, second.T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--held-out", type=int, default=16, help="windows from the last tenth of the text")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens = torch.tensor(tokenizer(arguments.text.read_text(), verbose=False)["input_ids"])
    windows = tokens[: len(tokens) // TOKENS * TOKENS].reshape(-1, TOKENS)
    torch.manual_seed(0)
    train, held_out = (part[torch.randperm(len(part))] for part in windows.tensor_split([len(windows) * 9 // 10]))
    train, held_out = train[: arguments.steps * BATCH], held_out[: arguments.held_out]

    with tempfile.TemporaryDirectory() as folder:
        ours, is_tied = onnxfit_loss(train, held_out, Path(folder))
    before, theirs = pytorch_losses(train, held_out)
    print(f"held-out loss: {before:.4f} before; after, onnxfit {ours:.4f} and PyTorch {theirs:.4f}; tied: {is_tied}")


if __name__ == "__main__":
    main()
