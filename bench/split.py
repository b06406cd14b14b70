"""Times a model that is split over two one-thread MPI ranks, beside one such rank that has all of it.

The sides take turns, a few steps each. A ratio is the median over the rounds.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from statistics import median

from replicas import TWO_RANKS
from results import ratio_to
from step import Onnxfit, plan, prepare

# A workload, the flags of both sides, and the flag that splits it.
CASES = {
    "tensor": ("gpt2", [], "--tensor-parallel=2"),
    "pipeline": ("bert-base", ["--accumulate=8"], "--pipeline=2"),
}


def state_bytes(arguments: list[str]) -> int:
    """The weights and the optimizer's state of the fullest rank."""
    stages = plan(*arguments)["stages"]
    return int(max(stage["weights"] + stage["optimizer"] for stage in stages))


def benchmark(case: str, options: argparse.Namespace, folder: Path) -> None:
    workload, common, flag = CASES[case]
    arguments = [*prepare(workload, folder), *common, "--threads=1"]
    whole, split = Onnxfit(arguments, folder), Onnxfit([*arguments, flag], folder, launcher=TWO_RANKS)
    for _ in range(options.rounds):
        whole.round(options.steps)
        split.round(options.steps)
    print(
        f"| {workload} | `{' '.join([*common, flag]).replace('=', ' ')}` | {median(whole.measured.seconds):.2f} s"
        f" | {median(split.measured.seconds):.2f} s | {ratio_to(whole.measured, split.measured)}"
        f" | {state_bytes([*arguments, flag]) / state_bytes(arguments):.1%}"
        f" | {split.measured.peak_bytes / 1e9:.2f} of {whole.measured.peak_bytes / 1e9:.2f} GB |",
        flush=True,
    )
    if options.profile:
        print(split.profile)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (all)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="timed steps per side and round")
    parser.add_argument("--profile", action="store_true", help="also print rank 0's time by kernel")
    options = parser.parse_args()
    print("| Workload | Flags | One rank | Two | Speed-up (range) | Weights and moments per rank | Peak memory |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for case in options.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            benchmark(case, options, Path(folder))


if __name__ == "__main__":
    main()
