"""Trains MiniLM in PyTorch on the train.npz and train.eval.npz that `onnxfit prepare` wrote to a folder.

The recipe is that of docs/tutorials/text.md.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from workloads import PooledClassifier, pretrained_minilm

RECIPE = {"epochs": 3, "batch-size": 32, "lr": 2e-4, "schedule": "linear", "warmup": 50, "weight-decay": 0.01}


def load(path: Path) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in np.load(path).items() if array.dtype.kind == "i"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    recipe: dict[str, Any] = RECIPE
    train, test = load(arguments.folder / "train.npz"), load(arguments.folder / "train.eval.npz")
    labels, test_labels = train.pop("labels"), test.pop("labels")
    model = PooledClassifier(pretrained_minilm(), int(labels.max()) + 1)

    warmup, total = recipe["warmup"], recipe["epochs"] * math.ceil(len(labels) / recipe["batch-size"])
    optimizer = torch.optim.AdamW(model.parameters(), recipe["lr"], weight_decay=recipe["weight-decay"], fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: (done + 1) / warmup if done < warmup else (total - done) / (total - warmup)
    )
    for epoch in range(1, recipe["epochs"] + 1):
        for batch in torch.randperm(len(labels)).split(recipe["batch-size"]):
            logits = model(**{name: array[batch] for name, array in train.items()})
            torch.nn.functional.cross_entropy(logits, labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        with torch.no_grad():
            batches = torch.arange(len(test_labels)).split(64)
            logits = torch.cat([model(**{name: array[batch] for name, array in test.items()}) for batch in batches])
        print(f"epoch {epoch}: test accuracy {(logits.argmax(-1) == test_labels).float().mean():.4f}", flush=True)


if __name__ == "__main__":
    main()
