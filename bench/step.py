"""Times a whole AdamW step of onnxfit beside its peers', on the same model, batch and thread count.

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
from pathlib import Path
from statistics import median
from typing import Any

from results import HEADING, OURS, Measurements, Result, chart, load, save, summary

HERE = Path(__file__).resolve().parent
BINARIES = HERE.parent / "build/bin"
MORE_PEERS = str(HERE.parent / "build/more_peers/bin/python")
WORKLOADS = ["minilm", "distilgpt2", "resnet18", "vit", "mobilenet", "smollm2"]


def peak_bytes_at_exit(process: subprocess.Popen[str]) -> int:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"error: {process.args!r} ended with status {process.returncode}")
    return usage.ru_maxrss * 1024


class PeerError(Exception):
    pass


class Peer:
    """Another trainer's process that stays alive between rounds, so that it compiles only once."""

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
            raise PeerError(self.errors.read_text())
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
        self.arguments = arguments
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


def plan(*arguments: str) -> dict[str, Any]:
    return dict(json.loads(subprocess.check_output([BINARIES / "onnxfit", "plan", *arguments, "--json"])))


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


def more_peers(workload: str, folder: Path, threads: int) -> dict[str, Peer]:
    """JAX and ONNX Runtime, where they can run the workload."""
    common = [f"--folder={folder}", f"--threads={threads}"]
    peers = {}
    if workload == "minilm":
        peers["JAX"] = Peer([MORE_PEERS, str(HERE / "jax_peer.py"), *common], folder / "jax.log")
    script = [MORE_PEERS, str(HERE / "ort_peer.py")]
    try:
        prepared = subprocess.run([*script, "prepare", workload, *common], capture_output=True, text=True, check=False)
        if prepared.returncode != 0:
            raise PeerError(prepared.stderr)
        peers["ONNX Runtime"] = Peer([*script, "serve", workload, *common], folder / "ort.log")
    except PeerError as error:
        reason = str(error).strip().rpartition("\n")[2]
        print(f"ONNX Runtime cannot train {workload}: {reason}", file=sys.stderr)
    return peers


def has_bfloat16() -> bool:
    """Without instructions for it, autocast is twenty times slower than float32."""
    return "bf16" in Path("/proc/cpuinfo").read_text()


def benchmark(workload: str, options: argparse.Namespace, folder: Path) -> Result:
    precision = f"--precision={options.precision}"
    ours = Onnxfit([*prepare(workload, folder), f"--threads={options.threads}", precision], folder)
    modes = ["eager"] if options.no_compile else ["eager", "compile"]
    theirs = {"fp32": ["fp32"], "bf16": ["bf16"]}.get(options.precision, ["fp32", *["bf16"] * has_bfloat16()])
    peers = {
        f"PyTorch {mode}" + (", autocast" if form == "bf16" and len(theirs) > 1 else ""): Peer(
            [*peer_command(mode, workload, folder, options.threads), f"--precision={form}"],
            folder / f"{mode}-{form}.log",
        )
        for mode in modes
        for form in theirs
    }
    if not options.only_pytorch and options.precision == "fp32":
        peers |= more_peers(workload, folder, options.threads)

    peaks = []
    for _ in range(options.rounds):
        peaks.append(fma_peak(options.threads))
        ours.round(options.steps)
        for peer in peers.values():
            peer.round(options.steps)
    for peer in peers.values():
        peer.finish()

    if options.profile:
        print(ours.profile, file=sys.stderr)
    sides = {OURS: ours.measured} | {name: peer.measured for name, peer in peers.items()}
    return Result(workload, sides, ours.gigaflops_per_step(), peaks, plan(*ours.arguments)["memory"]["total"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)} (all)")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument(
        "--precision",
        choices=["fp32", "bf16", "int16", "auto"],
        default="fp32",
        help="PyTorch answers bf16 with autocast, and the last two with float32 and with native autocast",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=3, help="timed steps per side and round")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--profile", action="store_true", help="also print onnxfit's time by kernel")
    parser.add_argument("--only-pytorch", action="store_true", help="leave out ONNX Runtime and JAX")
    parser.add_argument("--save", type=Path, metavar="FILE.json", help="keep the results")
    parser.add_argument(
        "--load",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE.json",
        help="show saved results too, and measure only the workloads named. A workload's last result counts",
    )
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the speed-ups and the memory ratios")
    options = parser.parse_args()
    by_workload = {result.workload: result for path in options.load for result in load(path)}
    workloads = options.workloads or ([] if options.load else WORKLOADS)
    print(
        HEADING, *(result.rows() for name, result in by_workload.items() if name not in workloads), sep="\n", flush=True
    )
    for workload in workloads:
        with tempfile.TemporaryDirectory() as folder:
            by_workload[workload] = benchmark(workload, options, Path(folder))
        print(by_workload[workload].rows(), flush=True)
        if options.save:
            save(list(by_workload.values()), options.save)
    results = list(by_workload.values())
    print(f"\n{summary(results)}")
    if options.save:
        save(results, options.save)
    if options.chart:
        options.chart.write_text(chart(results))


if __name__ == "__main__":
    main()
