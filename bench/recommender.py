"""Times a recommender's step beside PyTorch's, with dense and with sparse updates, and on tables ten times as large.

It has 26 tables of 100,000 x 64, skewed indices, batches of 2,048 and a small MLP. The sides take turns, as in step.py.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from results import Measurements, ratio_to
from step import HERE, Onnxfit, Peer, arguments_from

TABLES, ROWS = 26, 100_000
PARTS = ["dense", "sparse", "large"]


class Model:
    """The files of one size of recommender."""

    def __init__(self, tables: int, rows: int, threads: int, parent: Path) -> None:
        self.name = f"{tables} x {rows:,}"
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self.threads = f"--threads={threads}"
        self.script = [sys.executable, str(HERE / "recommender_peer.py"), self.threads, f"--folder={self.folder}"]
        self.script += [f"--tables={tables}", f"--rows={rows}"]
        self.arguments = arguments_from([*self.script, "prepare"], self.name)

    def in_onnxfit(self, sparse: bool) -> Onnxfit:
        return Onnxfit([*self.arguments, self.threads, *(["--sparse-updates"] if sparse else [])], self.folder)

    def in_pytorch(self, sparse: bool) -> Peer:
        return Peer([*self.script, "sparse" if sparse else "dense"], self.folder / "peer.log")


def report(model: Model, trainer: str, side: Measurements, first: Measurements) -> None:
    step, memory = f"{median(side.seconds) * 1000:.1f} ms", f"{side.peak_bytes / 1e9:.2f} GB"
    print(f"| {model.name} | {trainer} | {step} | {ratio_to(side, first)} | {memory} |", flush=True)


def against_pytorch(model: Model, sparse: bool, options: argparse.Namespace) -> None:
    ours, peer = model.in_onnxfit(sparse), model.in_pytorch(sparse)
    for _ in range(options.rounds):
        for side in (ours, peer):
            side.round(options.steps * (4 if sparse else 1))
    peer.finish()
    report(model, "onnxfit `--sparse-updates`" if sparse else "onnxfit", ours.measured, ours.measured)
    report(model, "PyTorch, SparseAdam" if sparse else "PyTorch, fused AdamW", peer.measured, ours.measured)
    if options.profile:
        print(ours.profile, file=sys.stderr)


def against_larger_tables(options: argparse.Namespace, folder: Path) -> None:
    models = [Model(options.large_tables, rows, options.threads, folder) for rows in (ROWS, 10 * ROWS)]
    sides = [model.in_onnxfit(sparse=True) for model in models]
    for _ in range(options.large_rounds):
        for side in sides:
            side.round(8 * options.steps)
    for model, side in zip(models, sides, strict=True):
        report(model, "onnxfit `--sparse-updates`", side.measured, sides[0].measured)
        if options.profile:
            print(side.profile, file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (all)")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--large-rounds", type=int, default=2, help="fewer, because each writes gigabytes")
    parser.add_argument("--steps", type=int, default=5, help="timed dense steps per side and round; more when sparse")
    parser.add_argument("--large-tables", type=int, default=8, help="each takes 1 GB of memory")
    parser.add_argument("--profile", action="store_true", help="also print onnxfit's time by kernel")
    options = parser.parse_args()
    parts = options.parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    print("| Tables x rows | Trainer | Step | Times the row above (range) | Peak memory |")
    print("|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        if modes := [part for part in parts if part != "large"]:
            model = Model(TABLES, ROWS, options.threads, Path(folder))
            for mode in modes:
                against_pytorch(model, mode == "sparse", options)
        if "large" in parts:
            against_larger_tables(options, Path(folder))


if __name__ == "__main__":
    main()
