"""Times steps that do little but reduce gradients, by the direct exchange and by MPI's own collectives, in turns.

The ranks are on this machine. With more ranks than cores, the times are mostly those of taking turns on a core.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from step import BINARIES

LAYERS, WARM_UP = 8, 3


def write_files(folder: Path, width: int) -> None:
    random = np.random.default_rng(0)
    names = ["x", *(f"h{i}" for i in range(LAYERS))]
    matrices = (random.normal(size=(LAYERS, width, width)) / width**0.5).astype(np.float32)
    weights = [numpy_helper.from_array(matrix, f"w{i}") for i, matrix in enumerate(matrices)]
    nodes = [helper.make_node("MatMul", [names[i], f"w{i}"], [names[i + 1]]) for i in range(LAYERS)]
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", width]) for name in (names[0], names[-1])]
    onnx.save(
        helper.make_model(helper.make_graph(nodes, "layers", ports[:1], ports[1:], weights)), folder / "model.onnx"
    )
    x = random.normal(size=(16, width)).astype(np.float32)
    np.savez(folder / "data.npz", x=x, labels=x)


def seconds_of(folder: Path, ranks: int, kind: str, transport: str, steps: int) -> float:
    launcher = ["mpirun", "--oversubscribe", "--mca", "btl", f"self,{transport}", "--mca", "btl_tcp_if_include", "lo"]
    launcher += ["--allow-run-as-root"] * (os.geteuid() == 0)
    flags = ["--data=data.npz", "--loss=mse", "--optimizer=sgd", "--shard=gradients", "--threads=1", "--log=log.jsonl"]
    flags += ["--out=tuned.onnx", f"--steps={WARM_UP + steps}", f"--collectives={kind}"]
    line = [*launcher, "-n", str(ranks), str(BINARIES / "onnxfit"), "train", "model.onnx", *flags]
    subprocess.run(line, cwd=folder, check=True, capture_output=True)
    return float(
        median(json.loads(each)["seconds"] for each in (folder / "log.jsonl").read_text().splitlines()[WARM_UP:])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--widths", type=int, nargs="+", default=[128, 512])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Gradients | Through | " + " | ".join(f"{ranks} ranks" for ranks in options.ranks) + " |")
    print("|---" * (2 + len(options.ranks)) + "|")
    with tempfile.TemporaryDirectory() as name:
        for width in options.widths:
            write_files(folder := Path(name), width)
            for transport, title in (("vader", "shared memory"), ("tcp", "TCP")):
                cells = []
                for ranks in options.ranks:
                    rounds = [
                        [seconds_of(folder, ranks, kind, transport, options.steps) for kind in ("direct", "library")]
                        for _ in range(options.rounds)
                    ]
                    cells.append(" / ".join(f"{1000 * seconds:.1f}" for seconds in np.median(rounds, axis=0)))
                print(f"| {4e-6 * LAYERS * width**2:.1f} MB | {title} | {' | '.join(cells)} |", flush=True)
    print("\nMilliseconds for a step: direct / library.")


if __name__ == "__main__":
    main()
