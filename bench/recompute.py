"""Measures the memory and the time of BERT-base's step at each setting of --recompute."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from statistics import median

from results import ratio_to
from step import Onnxfit, plan, prepare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="bert-base")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="timed steps per side and round")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        arguments = prepare(options.workload, Path(name))
        runs = {setting: [*arguments, f"--recompute={setting}"] for setting in ("none", "cheap", "all")}
        activations = {setting: plan(*run)["memory"]["activations"] for setting, run in runs.items()}
        sides = {setting: Onnxfit(run, Path(name)) for setting, run in runs.items()}
        for _ in range(options.rounds):
            for side in sides.values():
                side.round(options.steps)

    print("| `--recompute` | Activations | Times less | Peak memory | Step | Its time over that of `none` (range) |")
    print("|---|---|---|---|---|---|")
    for setting, side in sides.items():
        print(
            f"| `{setting}` | {activations[setting] / 1e6:.0f} MB | {activations['none'] / activations[setting]:.1f}x"
            f" | {side.measured.peak_bytes / 1e9:.2f} GB | {median(side.measured.seconds):.3f} s"
            f" | {ratio_to(side.measured, sides['none'].measured)} |"
        )


if __name__ == "__main__":
    main()
