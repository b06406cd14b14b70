"""Times whole runs on real data, from the start of a process to its written file, in turns with PyTorch.

Both sides read the same file of tokens, and train with AdamW and no dropout. A ratio is the median over the
rounds.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from step import BINARIES, HERE

PEER = [sys.executable, str(HERE / "runs_peer.py")]
WORKLOADS = ["classify", "chat", "chat-labels", "frozen"]


@dataclass
class Timing:
    seconds: float
    first_step: float = 0  # From the process's start to the end of its first step, less a usual step.
    compiling: float = 0


def time_peer(workload: str, folder: Path, *flags: str) -> Timing:
    start = time.perf_counter()
    subprocess.run([*PEER, "train", workload, str(folder), *flags], check=True, capture_output=True)
    return Timing(time.perf_counter() - start)


def time_ours(folder: Path, *flags: str) -> Timing:
    log = folder / "log.jsonl"
    command = [str(BINARIES / "onnxfit"), "train", *json.loads((folder / "flags.json").read_text()), *flags]
    command += [f"--data={folder / 'train.npz'}", "--no-shuffle", f"--out={folder / 'tuned.onnx'}", f"--log={log}"]
    command.append("--profile")
    start, first_step_ends = time.perf_counter(), 0.0
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout and process.stderr
        for line in process.stderr:
            if line.startswith("step 1/"):
                first_step_ends = time.perf_counter() - start
            elif line.startswith("error"):
                sys.exit(line)
        compiling = float(process.stdout.read().split("Compiling took ")[1].split()[0])
    seconds = time.perf_counter() - start
    usual_step = median(json.loads(line)["seconds"] for line in log.read_text().splitlines())
    return Timing(seconds, first_step_ends - usual_step, compiling)


def compare(workload: str, folder: Path, options: argparse.Namespace) -> None:
    threads, precision = f"--threads={options.threads}", f"--precision={options.precision}"
    peers = {
        "classify": {"PyTorch, padded to each batch's longest": [], "PyTorch, grouped by length": ["--grouped"]},
        "frozen": {},
    }.get(workload, {"Transformers with PEFT": []})
    times: dict[str, list[Timing]] = {}
    for _ in range(options.rounds):
        times.setdefault("onnxfit", []).append(time_ours(folder, threads, precision))
        if workload == "frozen":
            times.setdefault("onnxfit, five epochs", []).append(time_ours(folder, threads, precision, "--epochs=5"))
        for name, flags in {} if options.alone else peers.items():
            times.setdefault(name, []).append(
                time_peer(workload, folder, threads, *flags, *["--autocast"] * options.autocast)
            )

    for name, own in times.items():
        ratios = [theirs.seconds / ours.seconds for theirs, ours in zip(own, times["onnxfit"], strict=True)]
        cells = [workload, name, f"{median(each.seconds for each in own):.1f} s", "", "", ""]
        if name != "onnxfit":
            cells[3] = f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        else:
            cells[4] = f"{median(each.first_step for each in own):.1f} s"
            cells[5] = f"{median(each.compiling / each.seconds for each in own):.1%}"
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path, help="a folder with train.csv")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)} (all)")
    parser.add_argument("--examples", type=int, help="take only so many (all texts, and 1,024 images)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--precision", default="auto", help="onnxfit's")
    parser.add_argument("--autocast", action="store_true", help="PyTorch's, which is faster on some processors")
    parser.add_argument("--alone", action="store_true", help="leave PyTorch out")
    options = parser.parse_args()
    print("| Workload | Trainer | Whole run | Times onnxfit's (range) | First step begins | Compiling |")
    print("|---|---|---|---|---|---|")
    for workload in options.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            limit = [f"--examples={options.examples}"] if options.examples else []
            subprocess.run([*PEER, "prepare", workload, folder, f"--banking77={options.banking77}", *limit], check=True)
            compare(workload, Path(folder), options)


if __name__ == "__main__":
    main()
