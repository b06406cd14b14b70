"""The PyTorch side of the benchmark, in a process of its own so that its memory can be measured."""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from workloads import WORKLOADS, Workload, model_inputs


def prepare(workload: Workload, folder: Path) -> None:
    """Writes the batch and the model for onnxfit, and prints its arguments."""
    _, batch = workload.build()
    np.savez(folder / "batch.npz", **{name: array.numpy() for name, array in batch.items()})
    size = len(next(iter(batch.values())))
    model = workload.onnx_file(folder / "model.onnx")
    print(json.dumps([str(model), f"--data={folder / 'batch.npz'}", f"--batch-size={size}", *workload.options]))


def serve(workload: Workload, compiled: bool, autocast: bool) -> None:
    """Takes one step for each line of input, and prints its seconds."""
    model, batch = workload.build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.01, fused=True)

    def loss() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return workload.loss(model(**model_inputs(batch)), batch)

    compute_loss = torch.compile(loss) if compiled else loss
    for _ in sys.stdin:
        start = time.perf_counter()
        compute_loss().backward()
        optimizer.step()
        optimizer.zero_grad()
        print(time.perf_counter() - start, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["prepare", "eager", "compile"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    if arguments.mode == "prepare":
        prepare(WORKLOADS[arguments.workload], arguments.folder)
    else:
        serve(
            WORKLOADS[arguments.workload], compiled=arguments.mode == "compile", autocast=arguments.precision == "bf16"
        )


if __name__ == "__main__":
    main()
