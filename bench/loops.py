"""An LSTM's AdamW step beside PyTorch's, and the time that a long one takes to compile."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from shapes import best_times, export

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "build/python"))

import onnxfit

CLASSES = 10


class Classifier(torch.nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.lstm, self.head = torch.nn.LSTM(width, width, layers, batch_first=True), torch.nn.Linear(width, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[0][:, -1])


def measure(layers: int, steps: int, examples: int, path: Path, threads: int) -> str:
    torch.manual_seed(0)
    module, x, labels = Classifier(128, layers), torch.randn(examples, steps, 128), torch.randint(CLASSES, (examples,))
    export(module.eval(), x, path)
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-4, fused=True)

    def theirs(autocast: bool) -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = torch.nn.functional.cross_entropy(module(x), labels)
        loss.backward()
        optimizer.step()

    batch = {"x": x.numpy(), "labels": labels.numpy()}
    start = time.perf_counter()
    model = onnxfit.Model(path, loss="cross-entropy", lr=1e-4, threads=threads, precision="auto")
    model.step(batch)
    first = time.perf_counter() - start
    sides = [lambda: model.step(batch), lambda: theirs(autocast=False)]
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():  # Elsewhere PyTorch's LSTM fails under autocast.
        sides.append(lambda: theirs(autocast=True))
    ours, *peers = best_times(sides, turns=20)
    return f"| {layers} | {steps} | {examples} | {first:.2f} s | {1000 * ours:.2f} ms | {min(peers) / ours:.2f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    threads = parser.parse_args().threads
    torch.set_num_threads(threads)
    print("| Layers | Time steps | Batch | Opening and first step | Step | Speed over PyTorch's |" + "\n|" + "---|" * 6)
    with tempfile.TemporaryDirectory() as folder:
        for layers, steps, examples in [(1, 50, 1), (1, 50, 16), (2, 1000, 1)]:
            print(measure(layers, steps, examples, Path(folder, f"{steps}-{examples}.onnx"), threads), flush=True)


if __name__ == "__main__":
    main()
