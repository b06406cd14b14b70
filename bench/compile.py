"""Times `onnxfit plan` on BERT-base, and on narrow BERTs of 12 and 120 layers.

That command does all that `train` does before its first step, except to load the weights.
"""

from __future__ import annotations

import argparse
import os
import resource
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BINARY = os.environ.get("ONNXFIT", str(Path(__file__).resolve().parents[1] / "build/bin/onnxfit"))
VOCABULARY, EXAMPLES, TOKENS, HEAD_SIZE = 30522, 16, 128, 64
SETTINGS = {"One replica": [], "Two, sharded": ["--replicas=2", "--shard=gradients"]}


class Bert:
    """The graph in the pieces that PyTorch's exporter writes, which itself would take minutes on 120 layers."""

    def __init__(self, layers: int, width: int) -> None:
        self.width = width
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        mask = self.op("Cast", self.op("Unsqueeze", "attention_mask", self.constant([1, 2])), to=TensorProto.FLOAT)
        bias = self.op("Mul", self.op("Sub", self.constant(1.0), mask), self.constant(-3e38))
        positions = self.op("Range", self.constant(0), self.dimension("input_ids", 1), self.constant(1))
        words = self.op("Gather", self.weight(VOCABULARY, width), "input_ids")
        self.output = self.norm(self.op("Add", words, self.op("Gather", self.weight(512, width), positions)))
        for _ in range(layers):
            x = self.norm(self.op("Add", self.attention(self.output, bias), self.output))
            self.output = self.norm(self.op("Add", self.feed_forward(x), x))

    def op(self, kind: str, *inputs: str, **attributes: object) -> str:
        name = f"/{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name + "_output_0"], name, None, None, None, **attributes))
        return name + "_output_0"

    def constant(self, value: float | list[int]) -> str:
        array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        return self.op("Constant", value=numpy_helper.from_array(array))

    def weight(self, *shape: int) -> str:
        name = f"layer.{len(self.weights)}.weight"
        self.weights.append(numpy_helper.from_array(self.rng.random(shape, np.float32) / 25 - 0.02, name))
        return name

    def dimension(self, x: str, axis: int) -> str:
        return self.op("Gather", self.op("Shape", x), self.constant(axis))

    def reshape_tokens(self, x: str, *features: int) -> str:
        leading = [self.op("Unsqueeze", self.dimension(x, axis), self.constant([0])) for axis in (0, 1)]
        return self.op("Reshape", x, self.op("Concat", *leading, *(self.constant([n]) for n in features), axis=0))

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        return self.op("Add", self.weight(outputs), self.op("MatMul", x, self.weight(inputs, outputs)))

    def norm(self, x: str) -> str:
        centred = self.op("Sub", x, self.op("ReduceMean", x, axes=[-1]))
        variance = self.op("ReduceMean", self.op("Pow", centred, self.constant(2.0)), axes=[-1])
        normal = self.op("Div", centred, self.op("Sqrt", self.op("Add", variance, self.constant(1e-12))))
        return self.op("Add", self.op("Mul", normal, self.weight(self.width)), self.weight(self.width))

    def attention(self, x: str, bias: str) -> str:
        def heads(*order: int) -> str:
            split = self.reshape_tokens(self.linear(x, self.width, self.width), self.width // HEAD_SIZE, HEAD_SIZE)
            return self.op("Transpose", split, perm=order)

        scores = self.op("Div", self.op("MatMul", heads(0, 2, 1, 3), heads(0, 2, 3, 1)), self.constant(HEAD_SIZE**0.5))
        mixed = self.op("MatMul", self.op("Softmax", self.op("Add", scores, bias)), heads(0, 2, 1, 3))
        joined = self.reshape_tokens(self.op("Transpose", mixed, perm=(0, 2, 1, 3)), self.width)
        return self.linear(joined, self.width, self.width)

    def feed_forward(self, x: str) -> str:
        x = self.linear(x, self.width, 4 * self.width)
        gate = self.op("Add", self.op("Erf", self.op("Div", x, self.constant(2**0.5))), self.constant(1.0))
        return self.linear(self.op("Mul", self.op("Mul", x, gate), self.constant(0.5)), 4 * self.width, self.width)

    def save(self, path: Path) -> None:
        names = ("input_ids", "attention_mask")
        inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "tokens"]) for name in names]
        output = helper.make_tensor_value_info(self.output, TensorProto.FLOAT, ["batch", "tokens", self.width])
        graph = helper.make_graph(self.nodes, "bert", inputs, [output], self.weights)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)]), path)


def save_batch(path: Path) -> None:
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(EXAMPLES, TOKENS))
    np.savez(path, input_ids=ids, attention_mask=np.ones_like(ids), labels=np.arange(EXAMPLES) % 2)


def processor_seconds(command: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the fastest counts")
    rounds = parser.parse_args().rounds
    print(f"| Layers | Width | ONNX nodes | {' | '.join(SETTINGS)} |\n|{'---|' * (3 + len(SETTINGS))}")
    with tempfile.TemporaryDirectory() as folder:
        model, data = Path(folder, "model.onnx"), Path(folder, "batch.npz")
        save_batch(data)
        command = [BINARY, "plan", str(model), f"--data={data}", "--head=classifier:2"]
        for layers, width in [(12, 768), (12, 128), (120, 128)]:
            bert = Bert(layers, width)
            bert.save(model)
            times = [min(processor_seconds(command + flags) for _ in range(rounds)) for flags in SETTINGS.values()]
            print(f"| {layers} | {width} | {len(bert.nodes)} | {' | '.join(f'{each:.2f} s' for each in times)} |")


if __name__ == "__main__":
    main()
