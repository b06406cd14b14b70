"""Small models in each form that ONNX Runtime's quantisers write."""

import logging

import numpy as np
import onnx
from harness import declare, make_model, node
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

logging.getLogger().setLevel(logging.ERROR)


def normal(rng, *shape, scale=0.4):
    return (scale * rng.normal(size=shape)).astype(np.float32)


def dense(rng):
    nodes = [node("MatMul", ["x", "w1"], ["a"]), node("Add", ["a", "b1"], ["h"]), node("Relu", ["h"], ["r"])]
    nodes += [node("MatMul", ["r", "w2"], ["c"]), node("Sigmoid", ["c"], ["s"])]
    nodes += [node("Gemm", ["s", "w3", "b3"], ["y"], transB=1)]
    weights = {"w1": normal(rng, 12, 24), "b1": normal(rng, 24), "w2": normal(rng, 24, 16)}
    weights |= {"w3": normal(rng, 4, 16), "b3": normal(rng, 4)}
    model = make_model(nodes, [declare("x", ["n", 12])], [declare("y", ["n", 4])], weights)
    return model, {"x": normal(rng, 16, 12, scale=1), "labels": rng.integers(4, size=16)}


def convolutional(rng):
    nodes = [node("Conv", ["x", "w1", "b1"], ["a"], pads=[1] * 4), node("Relu", ["a"], ["r"])]
    nodes += [node("MaxPool", ["r"], ["p"], kernel_shape=[2, 2], strides=[2, 2])]
    nodes += [node("Conv", ["p", "w2", "b2"], ["c"]), node("LeakyRelu", ["c"], ["l"]), node("Add", ["l", "p"], ["s"])]
    nodes += [node("Mul", ["s", "p"], ["m"]), node("Concat", ["m", "s"], ["j"], axis=1)]
    nodes += [node("AveragePool", ["j"], ["v"], kernel_shape=[2, 2]), node("GlobalAveragePool", ["v"], ["g"])]
    nodes += [node("Flatten", ["g"], ["f"]), node("Gemm", ["f", "w3", "b3"], ["y"])]
    weights = {"w1": normal(rng, 6, 3, 3, 3), "b1": normal(rng, 6), "w2": normal(rng, 6, 6, 1, 1), "b2": normal(rng, 6)}
    weights |= {"w3": normal(rng, 12, 4, scale=0.1), "b3": normal(rng, 4)}
    model = make_model(nodes, [declare("x", ["n", 3, 8, 8])], [declare("y", ["n", 4])], weights)
    return model, {"x": normal(rng, 16, 3, 8, 8, scale=1), "labels": rng.integers(4, size=16)}


def recurrent(rng):
    nodes = [node("Transpose", ["x"], ["t"], perm=[1, 0, 2])]
    nodes += [node("LSTM", ["t", "w", "r", "b"], ["all", "h"], hidden_size=8, direction="bidirectional", name="lstm")]
    nodes += [node("ReduceMean", ["h"], ["m"], axes=[0], keepdims=0), node("MatMul", ["m", "v"], ["y"])]
    weights = {"w": normal(rng, 2, 32, 5), "r": normal(rng, 2, 32, 8), "b": normal(rng, 2, 64), "v": normal(rng, 8, 4)}
    model = make_model(nodes, [declare("x", ["n", 6, 5])], [declare("y", ["n", 4])], weights)
    return model, {"x": normal(rng, 16, 6, 5, scale=1), "labels": rng.integers(4, size=16)}


def fused_transformer(rng):
    """As the transformer optimiser leaves one."""
    own = {"domain": "com.microsoft"}
    tables = ["ids", "types", "words", "places", "kinds", "gamma", "beta", "mask"]
    nodes = [node("EmbedLayerNormalization", tables, ["e", "ends"], name="embed", **own)]
    nodes += [node("Attention", ["e", "qkv", "bias", "ends"], ["a"], num_heads=2, name="attend", **own)]
    nodes += [node("ReduceMean", ["a"], ["m"], axes=[1], keepdims=0), node("MatMul", ["m", "v"], ["y"])]
    weights = {"words": normal(rng, 30, 8), "places": normal(rng, 9, 8), "kinds": normal(rng, 2, 8)}
    weights |= {"gamma": 1 + normal(rng, 8), "beta": normal(rng, 8), "qkv": normal(rng, 8, 24), "bias": normal(rng, 24)}
    inputs = [declare(name, ["n", 7], np.int32) for name in ("ids", "types", "mask")]
    model = make_model(
        nodes, inputs, [declare("y", ["n", 4])], weights | {"v": normal(rng, 8, 4)}, 17, {"com.microsoft": 1}
    )
    model.graph.value_info.extend(declare(name, ["n", 7, 8]) for name in "ea")
    model.graph.value_info.append(declare("m", ["n", 8]))
    data = {"ids": rng.integers(30, size=(16, 7)), "types": rng.integers(2, size=(16, 7))}
    data["mask"] = np.arange(7) < rng.integers(3, 8, size=(16, 1))
    return model, {name: array.astype(np.int32) for name, array in data.items()} | {"labels": rng.integers(4, size=16)}


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self, data):
        self.batches = iter([{name: array for name, array in data.items() if name != "labels"}])

    def get_next(self):
        return next(self.batches, None)


def quantised(model, data, form, folder, **options):
    """Seven bits for the weights, since eight can overflow ONNX Runtime's sums on AVX2."""
    source, target = folder / "float.onnx", folder / "quantised.onnx"
    onnx.save(model, source)
    options = {"reduce_range": True} | options
    if form == "dynamic":
        has_conv = any(each.op_type == "Conv" for each in model.graph.node)
        quantization.quantize_dynamic(
            source, target, weight_type=QuantType.QUInt8 if has_conv else QuantType.QInt8, **options
        )
    else:
        layout = {"qdq": QuantFormat.QDQ, "operators": QuantFormat.QOperator}[form]
        quantization.quantize_static(
            source, target, OneBatch(data), layout, activation_type=QuantType.QUInt8, **options
        )
    return onnx.load(target)
