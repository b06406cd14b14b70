"""The ONNX Runtime side of the benchmark: its training API, on an export of the workload that includes the loss."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.training import api, artifacts


def prepare(name: str, folder: Path) -> None:
    """Writes the training graph, the optimizer's graph and the checkpoint."""
    from workloads import WORKLOADS, model_inputs  # Only here, to keep them out of the memory that is measured.

    workload = WORKLOADS[name]
    model, batch = workload.build()

    class WithLoss(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *arrays: torch.Tensor) -> torch.Tensor:
            named = dict(zip(batch, arrays, strict=True))
            return workload.loss(self.model(**model_inputs(named)), named)

    module = WithLoss().train(model.training)
    torch.onnx.export(
        module,
        tuple(batch.values()),
        folder / "with_loss.onnx",
        input_names=list(batch),
        opset_version=16,  # It cannot differentiate the LayerNormalization of later ones.
        dynamo=False,
        training=torch.onnx.TrainingMode.PRESERVE,
        do_constant_folding=False,
    )
    exported = onnx.load(folder / "with_loss.onnx")
    parameters = dict(module.named_parameters(remove_duplicate=False))
    stored = [tensor.name for tensor in exported.graph.initializer]
    artifacts.generate_artifacts(
        exported,
        requires_grad=[each for each in stored if each in parameters],
        frozen_params=[each for each in stored if each not in parameters],
        optimizer=artifacts.OptimType.AdamW,
        artifact_directory=folder,
    )


def serve(folder: Path, threads: int) -> None:
    """Takes one step for each line of input, and prints its seconds."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, session_options=options)
    optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(1e-5)
    batch = np.load(folder / "batch.npz")
    arrays = [batch[name] for name in module.input_names()]
    for _ in sys.stdin:
        start = time.perf_counter()
        module(*arrays)
        optimizer.step()
        module.lazy_reset_grad()
        print(time.perf_counter() - start, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["prepare", "serve"])
    parser.add_argument("workload")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--threads", type=int, required=True)
    arguments = parser.parse_args()
    if arguments.mode == "prepare":
        prepare(arguments.workload, arguments.folder)
    else:
        serve(arguments.folder, arguments.threads)


if __name__ == "__main__":
    main()
