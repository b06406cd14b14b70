"""Trains for a long time on batches of ever new shapes, and shows whether memory or a step's time creeps up."""

from __future__ import annotations

import argparse
import json
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper, parser

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "build/python"))

import onnxfit

PERIODS, CLASSES, WIDTH, WORDS = 10, 5, 16, 500
# One step in so many has any of thousands of shapes, and so compiles. The others take the usual shapes in turn.
RARE_EVERY = 10
USUAL_SHAPES = [(examples, side, side + 1, 3) for examples in (2, 4) for side in (6, 8, 10, 12)]

MODEL = f"""
<ir_version: 10, opset_import: ["": 17]>
soak (float[n, 3, height, width] image, int64[n, words] text) => (float[n, {CLASSES}] logits) {{
  wide = Conv <pads = [1, 1, 1, 1]> (image, stem)
  active = Relu (wide)
  small = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (active, reduce)
  by_channel = Constant <value_ints = [0, 0, -1]> ()
  planes = Reshape (small, by_channel)
  patches = Transpose <perm = [0, 2, 1]> (planes)
  embedded = Gather (table, text)
  tokens = Concat <axis = 1> (patches, embedded)
  queries = MatMul (tokens, query)
  keys = Transpose <perm = [0, 2, 1]> (tokens)
  scores = MatMul (queries, keys)
  shares = Softmax (scores)
  mixed = MatMul (shares, tokens)
  pooled = ReduceMean <axes = [1], keepdims = 0> (mixed)
  logits = MatMul (pooled, head)
}}"""
WEIGHTS = {
    "stem": (WIDTH, 3, 3, 3),
    "reduce": (WIDTH, WIDTH, 3, 3),
    "table": (WORDS, WIDTH),
    "query": (WIDTH, WIDTH),
    "head": (WIDTH, CLASSES),
}

rng = np.random.default_rng(0)


def write_model(path: Path) -> None:
    model = parser.parse_model(MODEL)
    for name, shape in WEIGHTS.items():
        model.graph.initializer.append(numpy_helper.from_array(0.1 * rng.standard_normal(shape, np.float32), name))
    onnx.save(model, path)


def batch(examples: int, height: int, width: int, words: int) -> dict[str, Any]:
    return {
        "image": rng.standard_normal((examples, 3, height, width), np.float32),
        "text": rng.integers(WORDS, size=(examples, words)),
        "labels": rng.integers(CLASSES, size=examples),
    }


def batches(steps: int) -> Iterator[dict[str, Any]]:
    for step in range(1, steps + 1):
        rare = rng.integers([1, 4, 4, 1], [9, 21, 21, 9])
        yield batch(*(rare if step % RARE_EVERY == 0 else USUAL_SHAPES[step % len(USUAL_SHAPES)]))


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def soak(folder: Path, steps: int) -> list[dict[str, float]]:
    """For each period: the resident size at its end, and the median CPU time of its usual and of its rare steps."""
    clock, resident = np.full(steps + 1, time.process_time()), []

    def record(report: onnxfit.StepReport) -> None:
        clock[report.step] = time.process_time()
        if report.step % (steps // PERIODS) == 0:
            resident.append(resident_bytes())

    write_model(folder / "model.onnx")
    onnxfit.Model(folder / "model.onnx", loss="cross-entropy", threads=1).fit(
        batches(steps),
        steps=steps,
        on_step=record,
        eval_data=batch(8, 9, 9, 4),
        eval_every=100,
        log=folder / "log.jsonl",
        tensorboard=folder / "events",
        report=folder / "report.html",
        checkpoint=folder / "saved",
        checkpoint_every=500,
    )
    seconds = np.diff(clock).reshape(PERIODS, -1, RARE_EVERY)
    return [
        {"resident_bytes": size, "usual_seconds": np.median(own[:, :-1]), "rare_seconds": np.median(own[:, -1])}
        for size, own in zip(resident, seconds, strict=True)
    ]


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--steps", type=int, default=20_000)
    arguments.add_argument("--json", action="store_true")
    options = arguments.parse_args()
    if options.steps <= 0 or options.steps % (PERIODS * RARE_EVERY) != 0:
        arguments.error(f"--steps must be a multiple of {PERIODS * RARE_EVERY}")
    with tempfile.TemporaryDirectory() as folder:
        periods = soak(Path(folder), options.steps)
    if options.json:
        print(json.dumps(periods))
        return
    print("| Up to step | Resident memory | A usual step | A step that compiles |\n|---|---|---|---|")
    for number, period in enumerate(periods, 1):
        print(
            f"| {number * options.steps // PERIODS:,} | {period['resident_bytes'] / 1e6:.1f} MB"
            f" | {1e3 * period['usual_seconds']:.3f} ms | {1e3 * period['rare_seconds']:.1f} ms |"
        )


if __name__ == "__main__":
    main()
