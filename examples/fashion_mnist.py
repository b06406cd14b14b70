"""Trains a small convolutional net on Fashion-MNIST (Zalando Research, MIT licence), from an untrained ONNX file."""

from __future__ import annotations

import argparse
import gzip
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

ROOT = Path(__file__).resolve().parents[1]


def read_idx(path: Path) -> NDArray[np.uint8]:
    try:
        raw = gzip.decompress(path.read_bytes())
    except OSError as error:
        sys.exit(f"error: {path}: {error}. Install dataset-fashion-mnist, or give its folder with --data.")
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def write_split(source: Path, prefix: str, path: Path) -> None:
    images = read_idx(source / f"{prefix}-images-idx3-ubyte.gz")
    np.savez(path, image=images[:, None], labels=read_idx(source / f"{prefix}-labels-idx1-ubyte.gz"))


def untrained_model() -> onnx.ModelProto:
    """Two convolutions and two dense layers, on 8-bit pixels."""
    random = np.random.default_rng(0)
    weights = {"mean": np.array(73, np.float32), "deviation": np.array(90, np.float32)}

    def layer(name: str, *shape: int) -> list[str]:
        spread = np.sqrt(1 / np.prod(shape[1:]))
        weights[f"{name}.weight"] = random.normal(0, spread, shape).astype(np.float32)
        weights[f"{name}.bias"] = np.zeros(shape[0], np.float32)
        return [f"{name}.weight", f"{name}.bias"]

    node = helper.make_node
    nodes = [
        node("Cast", ["image"], ["pixels"], to=TensorProto.FLOAT),
        node("Sub", ["pixels", "mean"], ["centred"]),
        node("Div", ["centred", "deviation"], ["features0"]),
    ]
    for i, (before, after) in enumerate([(1, 16), (16, 32)], start=1):
        nodes += [
            node("Conv", [f"features{i - 1}", *layer(f"conv{i}", after, before, 3, 3)], [f"conv{i}"], pads=[1] * 4),
            node("MaxPool", [f"conv{i}"], [f"pooled{i}"], kernel_shape=[2, 2], strides=[2, 2]),
            node("Relu", [f"pooled{i}"], [f"features{i}"]),
        ]
    nodes += [
        node("Flatten", ["features2"], ["flat"]),
        node("Gemm", ["flat", *layer("dense1", 128, 32 * 7 * 7)], ["dense1"], transB=1),
        node("Relu", ["dense1"], ["hidden"]),
        node("Gemm", ["hidden", *layer("dense2", 10, 128)], ["logits"], transB=1),
    ]
    graph = helper.make_graph(
        nodes,
        "fashion_mnist",
        [helper.make_tensor_value_info("image", TensorProto.UINT8, ["batch", 1, 28, 28])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 10])],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def accuracy_in_onnxruntime(model: Path, data: Path) -> float:
    test = np.load(data)
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    logits = np.concatenate([session.run(None, {"image": part})[0] for part in np.array_split(test["image"], 20)])
    return float((logits.argmax(1) == test["labels"]).mean())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--folder", type=Path, default=ROOT / "build/demo", help="where the files go")
    arguments = parser.parse_args()
    folder: Path = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    write_split(arguments.data, "train", folder / "train.npz")
    write_split(arguments.data, "t10k", folder / "test.npz")
    onnx.save(untrained_model(), folder / "model.onnx")

    common = "train model.onnx --data train.npz --eval-data test.npz --loss cross-entropy --schedule cosine"
    runs = {
        "tuned.onnx": "--epochs 3 --batch-size 64 --lr 0.003",
        "lamb.onnx": "--epochs 1 --batch-size 256 --lr 0.02 --optimizer lamb --replicas 2 --shard gradients",
    }
    print(f"$ cd {folder}")
    for tuned, options in runs.items():
        command = shlex.split(f"{common} {options} --out {tuned}")
        print(f"$ onnxfit {shlex.join(command)}", flush=True)
        start = time.perf_counter()
        if status := subprocess.run([ROOT / "build/bin/onnxfit", *command], cwd=folder, check=False).returncode:
            return status
        seconds = time.perf_counter() - start
        accuracy = accuracy_in_onnxruntime(folder / tuned, folder / "test.npz")
        print(f"Training took {seconds:.0f} s. ONNX Runtime gets {accuracy:.1%} test accuracy from {tuned}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
