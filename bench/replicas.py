"""Times MiniLM's AdamW step on two one-thread MPI ranks beside PyTorch's ways to spread it, and beside one process.

The sides take turns, a few steps each. A ratio is the median over the rounds.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from results import ratio_to
from step import HERE, Onnxfit, Peer, prepare

TWO_RANKS = ["mpirun", "-n", "2", "--use-hwthread-cpus", *(["--allow-run-as-root"] if os.geteuid() == 0 else [])]
PYTORCH = {"ddp": "DistributedDataParallel", "zero": "ZeroRedundancyOptimizer", "fsdp": "FSDP"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=3, help="timed steps per side and round")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arguments = prepare("minilm", folder)
        sharded = [*arguments, "--shard=gradients"]
        ranks = Onnxfit([*sharded, "--threads=1"], folder, launcher=TWO_RANKS)
        sides: dict[str, Onnxfit | Peer] = {
            "onnxfit, 2 MPI ranks": ranks,
            "onnxfit, 2 replicas in one process": Onnxfit([*sharded, "--replicas=2", "--threads=2"], folder),
            "onnxfit, 1 replica on 2 threads": Onnxfit([*arguments, "--threads=2"], folder),
        }
        for mode, title in PYTORCH.items():
            command = [sys.executable, str(HERE / "replicas_peer.py"), mode, f"--folder={folder}"]
            sides[f"PyTorch {title}"] = Peer(command, folder / f"{mode}.log")
        for _ in range(options.rounds):
            for side in sides.values():
                side.round(options.steps)

        print("| Trainer | Step | Its time over that of the 2 ranks (range) |\n|---|---|---|")
        for title, side in sides.items():
            if isinstance(side, Peer):
                side.finish()
            print(f"| {title} | {median(side.measured.seconds):.3f} s | {ratio_to(side.measured, ranks.measured)} |")


if __name__ == "__main__":
    main()
