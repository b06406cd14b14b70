"""PyTorch's side of replicas.py: two one-thread ranks over Gloo on loopback. Each line of input is a step."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from workloads import WORKLOADS, model_inputs

WORKLOAD = WORKLOADS["minilm"]
ADAMW = {"lr": 1e-5, "weight_decay": 0.01, "fused": True}


def spread(model: torch.nn.Module, mode: str) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    if mode == "fsdp":
        mesh = init_device_mesh("cpu", (2,))
        # Keeping the weights after the forward pass is the level of our `--shard gradients`.
        for part in [*model.encoder.encoder.layer, model]:
            fully_shard(part, mesh=mesh, reshard_after_forward=False)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if mode == "zero":
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **ADAMW)
    return model, torch.optim.AdamW(model.parameters(), **ADAMW)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["ddp", "zero", "fsdp"])
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--rank", type=int, default=0)
    arguments = parser.parse_args()
    rank = arguments.rank
    other = (
        None if rank else subprocess.Popen([sys.executable, *sys.argv, "--rank=1"], stdin=subprocess.PIPE, text=True)
    )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    meeting = (arguments.folder / f"{arguments.mode}.meeting").as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)

    model, whole = WORKLOAD.build()
    batch = {name: array.chunk(2)[rank] for name, array in whole.items()}
    model, optimizer = spread(model, arguments.mode)
    for line in sys.stdin:
        if other and other.stdin:
            print(line, end="", file=other.stdin, flush=True)
        start = time.perf_counter()
        WORKLOAD.loss(model(**model_inputs(batch)), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        if other:
            print(time.perf_counter() - start, flush=True)
    if other and other.stdin:
        other.stdin.close()
    dist.destroy_process_group()
    sys.exit(other.wait() if other else 0)


if __name__ == "__main__":
    main()
