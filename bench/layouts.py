"""Times each workload's step at each setting of --layouts, and the share of it that goes to copies."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from statistics import median

from results import ratio_to
from step import WORKLOADS, Onnxfit, prepare

DEFAULTS = WORKLOADS[:3]


def share_in_copies(profile: str) -> float:
    return next(float(line.split()[1].rstrip("%")) for line in profile.splitlines() if line.endswith("in copies"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = f"any of {', '.join(WORKLOADS)} ({', '.join(DEFAULTS)})"
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=choices)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed steps per side and round")
    options = parser.parse_args()
    print("| Workload | `--layouts` | Step | Its time over that of `all` (range) | In copies |\n|---|---|---|---|---|")
    for workload in options.workloads or DEFAULTS:
        with tempfile.TemporaryDirectory() as name:
            arguments = prepare(workload, Path(name))
            sides = {
                each: Onnxfit([*arguments, f"--layouts={each}"], Path(name)) for each in ("all", "activations", "none")
            }
            shares: dict[str, list[float]] = {setting: [] for setting in sides}
            for _ in range(options.rounds):
                for setting, side in sides.items():
                    side.round(options.steps)
                    shares[setting].append(share_in_copies(side.profile))
        for setting, side in sides.items():
            print(
                f"| {workload} | `{setting}` | {median(side.measured.seconds):.3f} s"
                f" | {ratio_to(side.measured, sides['all'].measured)} | {median(shares[setting]):.1f}% |",
                flush=True,
            )


if __name__ == "__main__":
    main()
