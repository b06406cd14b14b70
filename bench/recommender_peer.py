"""The recommender of recommender.py in PyTorch, in a process of its own so that its memory can be measured."""

from __future__ import annotations

import argparse
import itertools
import json
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

WIDTH, NUMBERS, BATCH, BATCHES = 64, 13, 2048, 32


class Recommender(nn.Module):
    """A row of each table and a few numbers, side by side, into an MLP."""

    def __init__(self, tables: int, rows: int, sparse: bool = False) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, WIDTH, sparse=sparse) for _ in range(tables))
        self.mlp = nn.Sequential(
            nn.Linear(tables * WIDTH + NUMBERS, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, ids: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        return self.mlp(torch.cat([*(table(ids[:, i]) for i, table in enumerate(self.tables)), numbers], dim=1))


def examples(tables: int, rows: int) -> dict[str, torch.Tensor]:
    """By Zipf's law, a table's n-th most popular row is looked up 1/n as often as its first. They lie anywhere."""
    torch.manual_seed(0)
    count, popularity = BATCH * BATCHES, 1 / torch.arange(1, rows + 1, dtype=torch.float64)
    ids = [torch.randperm(rows)[torch.multinomial(popularity, count, replacement=True)] for _ in range(tables)]
    labels = torch.randint(2, (count, 1)).float()
    return {"ids": torch.stack(ids, dim=1), "numbers": torch.randn(count, NUMBERS), "labels": labels}


def prepare(tables: int, rows: int, folder: Path) -> None:
    """Writes the data and the model for onnxfit, and prints its arguments."""
    data = examples(tables, rows)
    np.savez(folder / "data.npz", **{name: array.numpy() for name, array in data.items()})
    # The export has stand-ins for the tables, which then grow one at a time, so that they need not all fit in memory.
    inputs, path = ["ids", "numbers"], folder / "model.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Recommender(tables, rows=2),
            (data["ids"][:2] % 2, data["numbers"][:2]),
            path,
            input_names=inputs,
            dynamic_axes={name: {0: "batch"} for name in inputs},
            dynamo=False,
        )
    model = onnx.load(path)
    for table in (tensor for tensor in model.graph.initializer if tensor.name.startswith("tables.")):
        torch.empty(rows, WIDTH).uniform_(-1, 1).numpy().tofile(folder / table.name)
        onnx.external_data_helper.set_external_data(table, table.name)
        table.ClearField("raw_data")
        table.dims[0] = rows
    path.write_bytes(model.SerializeToString())
    print(json.dumps([str(path), f"--data={folder / 'data.npz'}", f"--batch-size={BATCH}", "--loss=bce"]))


def serve(tables: int, rows: int, sparse: bool) -> None:
    """Takes one step for each line of input, and prints its seconds."""
    batches = itertools.cycle(zip(*(array.split(BATCH) for array in examples(tables, rows).values()), strict=True))
    model = Recommender(tables, rows, sparse)
    dense = model.mlp if sparse else model
    optimizers = [torch.optim.AdamW(dense.parameters(), lr=1e-5, weight_decay=0.01, fused=True)]
    if sparse:
        optimizers.append(torch.optim.SparseAdam(model.tables.parameters(), lr=1e-5))
    for _ in sys.stdin:
        ids, numbers, labels = next(batches)
        start = time.perf_counter()
        nn.functional.binary_cross_entropy_with_logits(model(ids, numbers), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        print(time.perf_counter() - start, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["prepare", "dense", "sparse"])
    parser.add_argument("--tables", type=int, required=True)
    parser.add_argument("--rows", type=int, required=True)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--threads", type=int, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    if arguments.mode == "prepare":
        prepare(arguments.tables, arguments.rows, arguments.folder)
    else:
        serve(arguments.tables, arguments.rows, sparse=arguments.mode == "sparse")


if __name__ == "__main__":
    main()
