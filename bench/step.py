"""Times a whole AdamW step of onnxfit beside PyTorch's, on the same model, batch and thread count.

The sides take turns, a few steps each, because a machine's speed drifts. A ratio is the median over the rounds.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
BINARIES = HERE.parent / "build/bin"
WORKLOADS = ["minilm", "distilgpt2", "resnet18", "vit", "mobilenet", "smollm2"]


@dataclass
class Measurements:
    seconds: list[float] = field(default_factory=list)  # The median step of each round.
    first_step: float = 0  # From the start of the process.
    peak_bytes: int = 0


def peak_bytes_at_exit(process: subprocess.Popen[str]) -> int:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"error: {process.args!r} ended with status {process.returncode}")
    return usage.ru_maxrss * 1024


class Peer:
    """A PyTorch process that stays alive between rounds, so that it compiles only once."""

    def __init__(self, command: list[str], errors: Path) -> None:
        self.measured = Measurements()
        self.errors = errors
        start = time.perf_counter()
        with errors.open("w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )
        self.step()
        self.measured.first_step = time.perf_counter() - start
        self.step()

    def step(self) -> float:
        assert self.process.stdin and self.process.stdout
        print(file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            sys.exit(f"error: PyTorch failed:\n{self.errors.read_text()}")
        return float(line)

    def round(self, steps: int) -> None:
        self.measured.seconds.append(median(self.step() for _ in range(steps)))

    def finish(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        self.measured.peak_bytes = peak_bytes_at_exit(self.process)


class Onnxfit:
    """The command, started afresh for each round."""

    def __init__(self, arguments: list[str], folder: Path, launcher: Sequence[str] = ()) -> None:
        self.measured = Measurements()
        self.log = folder / "log.jsonl"
        self.command = [*launcher, str(BINARIES / "onnxfit"), "train", *arguments, "--lr=1e-5", "--weight-decay=0.01"]
        self.command += ["--profile", f"--out={folder / 'tuned.onnx'}", f"--log={self.log}"]
        self.profile = ""

    def round(self, steps: int) -> None:
        start = time.perf_counter()
        command = [*self.command, f"--steps={steps + 1}"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        assert process.stdout and process.stderr
        for line in process.stderr:
            if line.startswith("step 1/"):
                self.measured.first_step = time.perf_counter() - start
            elif "so this run uses fp32" in line:
                process.kill()
                sys.exit(f"error: {line}")
            elif line.startswith("error"):
                print(line, end="", file=sys.stderr)
        self.profile = process.stdout.read()
        self.measured.peak_bytes = peak_bytes_at_exit(process)
        self.measured.seconds.append(
            median(json.loads(line)["seconds"] for line in self.log.read_text().splitlines()[1:])
        )

    def gigaflops_per_step(self) -> float:
        milliseconds, _, _, speed, _ = self.profile.splitlines()[-1].split()
        return float(milliseconds) / 1000 * float(speed)


def fma_peak(threads: int) -> float:
    return float(subprocess.check_output([BINARIES / "bench_fma_peak", str(threads)]))


def ratio_to(side: Measurements, base: Measurements) -> str:
    ratios = [theirs / ours for theirs, ours in zip(side.seconds, base.seconds, strict=True)]
    return "" if side is base else f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def peer_command(mode: str, workload: str, folder: Path, threads: int = 1) -> list[str]:
    return [sys.executable, str(HERE / "peer.py"), mode, workload, f"--folder={folder}", f"--threads={threads}"]


def arguments_from(command: list[str], name: str) -> list[str]:
    """Runs a command that writes a model's files, and returns the arguments for onnxfit that it prints."""
    prepared = subprocess.run(command, capture_output=True, text=True, check=False)
    if prepared.returncode != 0:
        sys.exit(f"error: could not prepare {name}:\n{prepared.stderr}")
    return list(json.loads(prepared.stdout.splitlines()[-1]))


def prepare(workload: str, folder: Path) -> list[str]:
    return arguments_from(peer_command("prepare", workload, folder), workload)


def benchmark(workload: str, options: argparse.Namespace, folder: Path) -> None:
    precision = f"--precision={options.precision}"
    ours = Onnxfit([*prepare(workload, folder), f"--threads={options.threads}", precision], folder)
    modes = ["eager"] if options.no_compile else ["eager", "compile"]
    peers = {
        mode: Peer([*peer_command(mode, workload, folder, options.threads), precision], folder / f"{mode}.log")
        for mode in modes
    }

    peaks = []
    for _ in range(options.rounds):
        peaks.append(fma_peak(options.threads))
        ours.round(options.steps)
        for peer in peers.values():
            peer.round(options.steps)
    for peer in peers.values():
        peer.finish()

    sides = {"onnxfit": ours.measured} | {f"PyTorch {mode}": peer.measured for mode, peer in peers.items()}
    for name, side in sides.items():
        share = median(
            ours.gigaflops_per_step() / seconds / peak for seconds, peak in zip(side.seconds, peaks, strict=True)
        )
        print(
            f"| {workload} | {name} | {median(side.seconds):.3f} s | {ratio_to(side, ours.measured)}"
            f" | {side.peak_bytes / 1e9:.2f} GB | {side.first_step:.1f} s"
            f" | {share:.0%} of {median(peaks):.0f} GFLOP/s |",
            flush=True,
        )
    if options.profile:
        print(ours.profile, file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)} (all)")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="bf16 is autocast in PyTorch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=3, help="timed steps per side and round")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--profile", action="store_true", help="also print onnxfit's time by kernel")
    options = parser.parse_args()
    print("| Workload | Trainer | Step | onnxfit's speed-up (range) | Peak memory | First step | Share of FMA peak |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for workload in options.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            benchmark(workload, options, Path(folder))


if __name__ == "__main__":
    main()
