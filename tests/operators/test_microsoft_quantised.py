"""ONNX Runtime's quantised operators and its mixture of experts, against ONNX Runtime."""

import numpy as np
import pytest
from harness import declare, make_model, node, run_onnxruntime
from onnx import TensorProto, helper

STEP, MIDDLE = np.float32(0.03), np.uint8(120)


def both(onnxfit, kind, operands, fed, dtype=np.float32, **attributes):
    """`operands` are stored, but for the one at `fed`. None is an input left out."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    stored = {name: x for name, x in zip(names, operands, strict=True) if name and name != names[fed]}
    protos = {name: stored.pop(name) for name, x in list(stored.items()) if isinstance(x, TensorProto)}
    data = {names[fed]: operands[fed]}
    inputs = [declare(names[fed], operands[fed].shape, operands[fed].dtype)]
    nodes = [node(kind, names, ["y"], domain="com.microsoft", **attributes)]
    model = make_model(nodes, inputs, [declare("y", None, dtype)], stored, 21, {"com.microsoft": 1})
    for name, proto in protos.items():
        proto.name = name
        model.graph.initializer.append(proto)
    return onnxfit.run(model, data)["y"], run_onnxruntime(model, data, optimise=False)["y"]


def levels(rng, *shape):
    return [rng.integers(256, size=shape, dtype=np.uint8), STEP, MIDDLE]


def floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


RESULT = [np.float32(0.07), np.uint8(100)]
LINEAR = {
    "QLinearAdd": lambda r: ([*levels(r, 4, 9), *levels(r, 9), *RESULT], {}),
    "QLinearMul": lambda r: ([*levels(r, 4, 9), *levels(r, 4, 9), *RESULT], {}),
    "QLinearLeakyRelu": lambda r: ([*levels(r, 4, 9), *RESULT], {"alpha": 0.2}),
    "QLinearSigmoid": lambda r: ([*levels(r, 4, 9), np.float32(1 / 256), np.uint8(0)], {}),
    "QLinearSoftmax": lambda r: ([*levels(r, 4, 9), np.float32(1 / 256), np.uint8(0)], {"opset": 13}),
    "QLinearAveragePool": lambda r: ([*levels(r, 2, 5, 5, 3), *RESULT], {"kernel_shape": [2, 3], "channels_last": 1}),
    "QLinearGlobalAveragePool": lambda r: ([*levels(r, 2, 9, 4, 4), *RESULT], {}),
    "QGemm": lambda r: (
        [
            *levels(r, 4, 6),
            r.integers(-9, 9, (5, 6), np.int8),
            STEP * (1 + r.random(5, np.float32)),
            np.zeros(5, np.int8),
            r.integers(-999, 999, 5, np.int32),
            *RESULT,
        ],
        {"transB": 1, "alpha": 2.0},
    ),
}


@pytest.mark.parametrize("kind", LINEAR)
def test_results_are_within_a_level_and_nearly_all_equal(onnxfit, rng, kind):
    operands, attributes = LINEAR[kind](rng)
    ours, theirs = both(onnxfit, kind, operands, 0, np.uint8, **attributes)
    assert ours.dtype == theirs.dtype
    assert np.abs(ours.astype(int) - theirs).max() <= 1
    assert np.mean(ours == theirs) > 0.9


def test_where_and_concat_rescale_their_operands(onnxfit, rng):
    other = [levels(rng, 4, 9)[0], np.float32(0.013), np.uint8(7)]
    cases = [("QLinearWhere", [rng.random((4, 9)) < 0.5, *levels(rng, 4, 9), *other, *RESULT], 1, {})]
    cases += [("QLinearConcat", [*RESULT, *levels(rng, 4, 9), *other], 2, {"axis": 1})]
    for kind, operands, fed, attributes in cases:
        np.testing.assert_array_equal(*both(onnxfit, kind, operands, fed, np.uint8, **attributes))


def test_products_that_end_in_floats(onnxfit, rng):
    weights, scales, bias = (
        rng.integers(-60, 60, (6, 5), np.int8),
        STEP * (1 + rng.random(5, np.float32)),
        floats(rng, 5),
    )
    operands = [levels(rng, 2, 4, 6)[0], weights, STEP, scales, MIDDLE, None, bias]
    np.testing.assert_allclose(*both(onnxfit, "MatMulIntegerToFloat", operands, 0), atol=1e-5)
    operands = [floats(rng, 2, 4, 6), weights, scales, None, bias]
    np.testing.assert_allclose(*both(onnxfit, "DynamicQuantizeMatMul", operands, 0), atol=1e-5)


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize("depth", [64, 37])
def test_bitsandbytes_codes(onnxfit, rng, quant_type, depth):
    operands = [
        floats(rng, 3, depth),
        levels(rng, (5 * depth + 1) // 2)[0],
        rng.random(-(-5 * depth // 16), np.float32),
    ]
    found = both(onnxfit, "MatMulBnb4", operands, 0, K=depth, N=5, block_size=16, quant_type=quant_type)
    np.testing.assert_allclose(*found, atol=1e-5)


@pytest.mark.parametrize("bits", [4, 8, "int4", "uint4"])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_rows_of_a_table_in_blocks(onnxfit, rng, bits, has_zeros):
    def packed(columns):
        if isinstance(bits, int):
            return levels(rng, 10, -(-columns * bits // 8))[0]
        code = TensorProto.INT4 if bits == "int4" else TensorProto.UINT4
        return helper.make_tensor("", code, (10, columns), rng.bytes(5 * columns), raw=True)

    operands = [packed(48), rng.integers(-10, 10, (2, 4)), floats(rng, 10, 3), packed(3) if has_zeros else None]
    attributes = {"block_size": 16} | ({"bits": bits} if isinstance(bits, int) else {})
    np.testing.assert_allclose(*both(onnxfit, "GatherBlockQuantized", operands, 1, **attributes), rtol=1e-6)


@pytest.mark.parametrize(
    "attributes",
    [
        {"activation_type": "relu", "k": 1},
        {"activation_type": "gelu", "k": 2, "normalize_routing_weights": 1},
        {"activation_type": "silu", "k": 2},
        {
            "activation_type": "swiglu",
            "k": 2,
            "swiglu_fusion": 1,
            "swiglu_limit": 2.0,
            "activation_alpha": 1.7,
            "activation_beta": 1.0,
        },
    ],
)
def test_a_mixture_of_experts(onnxfit, rng, attributes):
    wide = 16 if "swiglu_fusion" in attributes else 8
    operands = [
        floats(rng, 6, 5),
        floats(rng, 6, 4),
        floats(rng, 4, wide, 5),
        floats(rng, 4, wide),
        floats(rng, 4, 5, 8),
        floats(rng, 4, 5),
    ]
    np.testing.assert_allclose(*both(onnxfit, "MoE", operands, 0, **attributes), atol=2e-5)
