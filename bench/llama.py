"""Llama-3.2's shapes with random weights, in the operators that onnxruntime-genai's builder writes."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

VOCABULARY, KEY_HEADS, BLOCK, POSITIONS = 128256, 8, 32, 2048
SHAPES = {"1B": (16, 2048, 32, 8192), "3B": (28, 3072, 24, 8192)}  # Layers, width, heads, and the MLP's width.


class Builder:
    def __init__(self, file: BinaryIO, form: str) -> None:
        self.file, self.form = file, form
        self.real = np.float16 if form == "float16" else np.float32
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []
        self.random = np.random.default_rng(0)

    def store(self, name: str, shape: list[int], sample: NDArray[Any]) -> str:
        """A tensor that repeats the sample. A step takes as long with any weights."""
        self.file.write(bytes(-self.file.tell() % 4096))
        size = math.prod(shape) * sample.itemsize
        tensor = TensorProto(name=name, dims=shape, data_type=helper.np_dtype_to_tensor_dtype(sample.dtype))
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": "weights", "offset": self.file.tell(), "length": size}.items():
            tensor.external_data.add(key=key, value=str(value))
        for done in range(0, size, sample.nbytes):
            self.file.write(sample.tobytes()[: size - done])
        self.tensors.append(tensor)
        return name

    def normal(self, dtype: type) -> NDArray[Any]:
        return (0.02 * self.random.standard_normal(100_003, np.float32)).astype(dtype)

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:  # noqa: ANN401
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def linear(self, x: str, name: str, inputs: int, outputs: int) -> str:
        if self.form != "int4":
            return self.add("MatMul", x, self.store(name, [inputs, outputs], self.normal(self.real)))
        levels = self.store(
            name, [outputs, inputs // BLOCK, BLOCK // 2], self.random.integers(256, size=100_003, dtype=np.uint8)
        )
        scales = self.store(f"{name}.scales", [outputs * inputs // BLOCK], self.normal(np.float32) / 5)
        sizes = {"K": inputs, "N": outputs, "bits": 4, "block_size": BLOCK}
        return self.add("MatMulNBits", x, levels, scales, domain="com.microsoft", **sizes)

    def norm(self, x: str, name: str, width: int) -> str:
        return self.add("SimplifiedLayerNormalization", x, self.store(name, [width], 1 + self.normal(self.real)))


def write_llama(folder: Path, size: str, form: str) -> Path:
    """`form` is int4, float16 or float32. The embedding is float16. In int4, the last layer has its own weights."""
    layers, width, heads, inner = SHAPES[size]
    depth = width // heads
    with (folder / "weights").open("wb") as file:
        b = Builder(file, form)
        real = helper.np_dtype_to_tensor_dtype(np.dtype(b.real))
        table = b.store("embedding", [VOCABULARY, width], b.normal(np.float32 if form == "float32" else np.float16))
        x = b.add("Cast", b.add("Gather", table, "input_ids"), to=real)
        angles = np.outer(np.arange(POSITIONS), 500000 ** -np.linspace(0, 1, depth // 2, endpoint=False))
        turns = [b.store(f.__name__, list(angles.shape), f(angles).astype(b.real)) for f in (np.cos, np.sin)]
        one = b.store("one", [1], np.ones(1, np.int64))
        last = b.add("Cast", b.add("Sub", b.add("ReduceSum", "attention_mask", one), one), to=TensorProto.INT32)
        total = b.add("Cast", b.add("Shape", "attention_mask", start=1), to=TensorProto.INT32)
        for i in range(layers):
            h = b.norm(x, f"layers.{i}.input_norm", width)
            sizes = {"q": width, "k": KEY_HEADS * depth, "v": KEY_HEADS * depth}
            parts = [b.linear(h, f"layers.{i}.{name}_proj", width, outputs) for name, outputs in sizes.items()]
            settings = {"num_heads": heads, "kv_num_heads": KEY_HEADS, "do_rotary": 1, "domain": "com.microsoft"}
            attended = b.add("GroupQueryAttention", *parts, "", "", last, total, *turns, **settings)
            x = b.add("Add", x, b.linear(attended, f"layers.{i}.o_proj", width, width))
            h = b.norm(x, f"layers.{i}.mlp_norm", width)
            gate, up = (b.linear(h, f"layers.{i}.{name}_proj", width, inner) for name in ("gate", "up"))
            h = b.add("Mul", b.add("Mul", gate, b.add("Sigmoid", gate)), up)
            x = b.add("Add", x, b.linear(h, f"layers.{i}.down_proj", inner, width))
        x = b.norm(x, "norm", width)
        if form == "int4":
            logits = b.linear(x, "lm_head", width, VOCABULARY)
        else:
            logits = b.add("MatMul", x, b.add("Transpose", table))
    ports = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["n", "t"]) for name in ("input_ids", "attention_mask")
    ]
    graph = helper.make_graph(
        b.nodes, size, ports, [helper.make_tensor_value_info(logits, real, ["n", "t", VOCABULARY])], b.tensors
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    (path := folder / "model.onnx").write_bytes(helper.make_model(graph, opset_imports=opsets).SerializeToString())
    return path
