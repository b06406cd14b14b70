"""What a step costs more from Python than from C++, on a model so small that little else takes time."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

BUILD = Path(__file__).resolve().parents[1] / "build"
sys.path.insert(0, str(BUILD / "python"))

import onnxfit  # noqa: E402

STEPS, ROUNDS = 1000, 30


def write_model(path: Path) -> None:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 4]) for name in "xy")
    weight = numpy_helper.from_array(np.random.default_rng(0).random((4, 4), np.float32), "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "linear", [x], [y], [weight])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


def time_python(path: Path, batch: onnxfit.Batch) -> float:
    model = onnxfit.Model(path, loss="cross-entropy", threads=1)
    model.step(batch)
    start = time.process_time()
    for _ in range(STEPS):
        model.step(batch)
    return 1e6 * (time.process_time() - start) / STEPS


def main() -> None:
    arrays: dict[str, Any] = {"x": np.ones((8, 4), np.float32), "labels": np.zeros(8, np.int64)}
    tensors = [torch.from_numpy(array) for array in arrays.values()]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        write_model(path)
        callers: dict[str, Callable[[], float]] = {
            "C++": lambda: float(subprocess.check_output([BUILD / "bin/bench_model_step", path, str(STEPS)])),
            "Python, a dict of NumPy arrays": lambda: time_python(path, arrays),
            "Python, a list of PyTorch tensors": lambda: time_python(path, tensors),
        }
        times = np.min([[measure() for measure in callers.values()] for _ in range(ROUNDS)], axis=0)
    print("| Caller | Microseconds a step | More than C++ |\n|---|---|---|")
    for caller, own in zip(callers, times, strict=True):
        print(f"| {caller} | {own:.1f} | {own - times[0]:.1f} |")


if __name__ == "__main__":
    main()
