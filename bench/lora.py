"""The peak memory of LoRA on every linear layer but the last: onnxfit beside PyTorch with PEFT.

Each side is a process of its own. onnxfit's peak includes merging the result and writing it.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from step import BINARIES, peak_bytes_at_exit, prepare


def train_with_peft(options: argparse.Namespace) -> None:
    # Imported here, because a child's peak starts at what its parent holds.
    import peft
    import torch
    from workloads import WORKLOADS, model_inputs

    torch.set_num_threads(options.threads)
    workload = WORKLOADS["smollm2"]
    model, batch = workload.build()
    config = peft.LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules="all-linear")
    model.model = peft.get_peft_model(model.model, config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    print(f"Training {sum(parameter.numel() for parameter in trained)} parameters with PEFT.", file=sys.stderr)
    optimizer = torch.optim.AdamW(trained, lr=1e-4, weight_decay=0, fused=True)
    for _ in range(options.steps):
        workload.loss(model(**model_inputs(batch)), batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--peft", action="store_true", help="be PyTorch's side")
    options = parser.parse_args()
    if options.peft:
        train_with_peft(options)
        return

    common = [f"--steps={options.steps}", f"--threads={options.threads}"]
    with tempfile.TemporaryDirectory() as folder:
        command = [str(BINARIES / "onnxfit"), "train", *prepare("smollm2", Path(folder)), f"--lora={options.rank}"]
        ours = peak_bytes_at_exit(subprocess.Popen([*command, *common, f"--out={folder}/tuned.onnx"], text=True))
    command = [sys.executable, __file__, "--peft", f"--rank={options.rank}", *common]
    theirs = peak_bytes_at_exit(subprocess.Popen(command, text=True))
    print("| Trainer | Peak memory | Ratio |\n|---|---|---|")
    print(f"| onnxfit | {ours / 1e9:.2f} GB | {ours / theirs:.2f}x |")
    print(f"| PyTorch with PEFT | {theirs / 1e9:.2f} GB | |")


if __name__ == "__main__":
    main()
