"""What the node suite leaves out of the mathematical operators: old opsets, options, extremes and bad input."""

import numpy as np
import pytest
from checks import assert_gradients, assert_like_onnxruntime, assert_outputs
from harness import Refused, declare, make_model, node
from single import single

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def integers(dtype, *shape):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def case(op, *arguments, **options):
    return pytest.param(*single(op, arguments, **options), id=op)


def slope(onnxfit, op, x, **attributes):
    """The derivative of an elementwise operator at each of `x`, on the CPU back end."""
    nodes = [node(op, ["x"], ["y"], **attributes), node("ReduceSum", ["y"], ["sum"]), node("Add", ["sum", "z"], ["l"])]
    model = make_model(nodes, [declare("z", ["n"])], [declare("l", ["n"])], {"x": np.float32(x)})
    return onnxfit.gradients(model, {"z": np.zeros(1, np.float32)}, loss="output:l", train="x")["x"]


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        case("Hardmax", floats(2, 3, 4), opset=11),
        case("PRelu", floats(2, 3, 4), floats(3, 1), opset=7),
        case("Celu", floats(9), alpha=0.3),
        case("Shrink", np.arange(-4, 5, dtype=np.int32), lambd=1.5, bias=1.0),
        case("BitwiseNot", integers(np.uint64, 5)),
        case("ReduceLogSumExp", 300 * floats(3, 4), opset=11, axes=[-1], keepdims=0),
        case("ReduceL1", np.int32([[1, -2], [-3, 4]]), opset=13, axes=[0]),
        case("BatchNormalization", floats(2, 3, 4), *floats(3, 3, 4), 1 + floats(3, 4) ** 2, opset=7, spatial=0),
        case("InstanceNormalization", floats(2, 3, 5), floats(3), floats(3), opset=7),
        case("GroupNormalization", floats(2, 6, 5), floats(2), floats(2), opset=18, num_groups=2),
        case("SimplifiedLayerNormalization", floats(2, 3, 4), floats(4), opset=17, epsilon=0.1),
        case("MeanVarianceNormalization", floats(2, 3, 4), opset=13, axes=[1, 2]),
        case("LRN", floats(1, 6, 2, 2), size=5, alpha=2.0),
        case("Det", floats(3, 5, 5)),
        case("DFT", floats(2, 5, 2), 8, opset=17, inverse=1),
        case("DFT", floats(2, 3, 9, 1), 7, onesided=1),
        case("STFT", floats(2, 20, 1), 3, floats(6), onesided=0),
        case("MelWeightMatrix", 20, 400, 16000, np.float32(20), np.float32(7600)),
        case("QuantizeLinear", 300 * floats(2, 3), np.float32(0.7), opset=10),
        case("MatMulInteger", integers(np.uint8, 2, 3000), integers(np.uint8, 3000, 3), None, np.uint8([0, 1, 2])),
        case("ConvInteger", integers(np.uint8, 1, 80, 4, 4), integers(np.uint8, 2, 40, 3, 3), np.uint8(3), group=2),
        case(
            "QLinearConv",
            *(integers(np.uint8, 1, 2, 5), np.float32(0.01), np.uint8(120)),
            *(integers(np.uint8, 3, 2, 3), np.float32([0.01, 0.02, 0.03]), np.uint8([128] * 3)),
            *(np.float32(0.05), np.uint8(100), np.int32([-4000, 0, 4000])),
            pads=[1, 1],
        ),
    ],
)
def test_matches_onnxruntime(onnxfit, model, inputs):
    assert_like_onnxruntime(onnxfit, model, inputs)


def test_a_last_block_of_levels_may_be_short(onnxfit):
    model, inputs = single("DequantizeLinear", [integers(np.int8, 2, 5), floats(2, 3)], axis=-1, block_size=2)
    assert_like_onnxruntime(onnxfit, model, inputs, settings=["x1"])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,jk,kl,l->i", [(2, 3), (3, 4), (4, 5), (5,)]),
        ("iji,jkk->ki", [(3, 2, 3), (2, 4, 4)]),
        ("iii", [(3, 3, 3)]),
        ("b,A,", [(2,), (3,), ()]),
        ("ij,ij->j", [(1, 3), (4, 3)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_einsum_matches_numpy(onnxfit, equation, shapes):
    model, inputs = single("Einsum", [floats(*shape) for shape in shapes], equation=equation)
    expected = {"y": np.asarray(np.einsum(equation, *inputs.values()))}
    assert_outputs(onnxfit.run(model, inputs), expected, atol=1e-5)
    assert_gradients(onnxfit, model, inputs, expected)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 2e-6), (np.float64, 4e-15)])
@pytest.mark.parametrize("op", ["Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan"])
def test_trigonometry_is_accurate_everywhere(onnxfit, op, dtype, rtol):
    sizes = [0, 1e-20, 1e-5, 0.1, 0.5, 0.99999, 1, 1.00001, 3, 89, 1e8, 1e9, 3e38, np.inf, np.nan]
    x = np.array(sizes + [-size for size in sizes], dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, op.lower().replace("a", "arc", op.startswith("A")))(x.astype(np.float64)).astype(dtype)
    np.testing.assert_allclose(onnxfit.run(*single(op, [x]))["y"], expected, rtol=rtol)


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        ("Atan", [0, 1, -1, 1e30], [1, 0.5, 0.5, 0]),
        ("Asin", [0], [1]),
        ("Acos", [0], [-1]),
        ("Asinh", [0, 1e30], [1, 0]),
        ("Sinh", [0], [1]),
        ("Elu", [-200, 0, 200], [0, 1, 1]),
        ("Selu", [0], [1.7580993]),
        ("HardSigmoid", [-2.5, 0, 2.5], [0, 0.2, 0]),
        ("HardSwish", [-3, 0, 3], [0, 0.5, 1]),
        ("Mish", [-200, 0, 200], [0, 0.6, 1]),
        ("Softsign", [0], [1]),
        ("ThresholdedRelu", [1, 2], [0, 1]),
        ("LpNormalization", [0, 0], [0, 0]),
        ("ReduceLogSumExp", [1000, 1000, -1000], [0.5, 0.5, 0]),
        ("Det", [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        ("Det", [[0, 2], [0, 4]], [[4, 0], [-2, 0]]),
    ],
)
def test_slope_at_kinks_and_extremes(onnxfit, op, x, expected):
    np.testing.assert_allclose(slope(onnxfit, op, x), expected, atol=1e-6)


def test_a_product_of_integers_wraps(onnxfit):
    a, b = np.int64([[2**62 + 3, 2**62]]), np.int64([[4], [2]])
    assert onnxfit.run(*single("MatMul", [a, b]))["y"].tolist() == [[12 - 2**63]]


def test_shift_by_the_whole_width_gives_zero(onnxfit):
    x, distance = np.uint64([2**64 - 1] * 3), np.uint64([63, 64, 2**63])
    assert onnxfit.run(*single("BitShift", [x, distance], direction="LEFT"))["y"].tolist() == [2**63, 0, 0]
    assert onnxfit.run(*single("BitShift", [x, distance], direction="RIGHT"))["y"].tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("drawn", "mean", "deviation"),
    [
        (single("RandomUniformLike", [floats(20000)], low=2.0, high=5.0), 3.5, 0.75**0.5),
        (single("RandomNormalLike", [floats(20000)], mean=1.0, scale=2.0), 1, 2),
        (single("RandomUniform", [], shape=[100, 200]), 0.5, 12**-0.5),
        (single("RandomNormal", [], shape=[100, 200]), 0, 1),
        (single("Bernoulli", [np.full(20000, 0.2, np.float32)]), 0.2, 0.4),
        (single("Multinomial", [np.float32([[-np.inf, np.log(4), 0]])], sample_size=20000), 1.2, 0.4),
    ],
)
def test_distribution(onnxfit, drawn, mean, deviation):
    y = onnxfit.run(*drawn)["y"]
    np.testing.assert_allclose([y.mean(), y.std()], [mean, deviation], atol=0.03 * deviation)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (single("Einsum", [floats(2, 3)], equation="ijk"), "does not fit"),
        (single("Einsum", [floats(2, 3)], equation="ii"), "differs in size"),
        (single("Einsum", [floats(2, 3)], equation="ij->k"), "no operand has"),
        (single("Einsum", [floats(2)], equation="i,j"), "names 2 operands"),
        (single("Einsum", [floats(2)], equation="..i"), "not all letters"),
        (single("Det", [floats(2, 3)]), "square matrices"),
        (single("GroupNormalization", [floats(1, 4), floats(4), floats(4)], num_groups=0), "equal groups"),
        (single("SoftmaxCrossEntropyLoss", [floats(2, 3), [0, 3]]), "label 3 is outside"),
        (single("NegativeLogLikelihoodLoss", [floats(2, 3), [0, -1]], ignore_index=1), "label -1 is outside"),
        (single("DFT", [floats(2, 4, 3)]), "if complex"),
        (single("STFT", [floats(1, 8, 1), 0, None, 4]), "frame_step"),
        (single("HannWindow", [-1]), "not a possible shape"),
        (single("MelWeightMatrix", [8, 16, 100, np.float32(0), np.float32(4000)]), "half the sample rate"),
        (single("QuantizeLinear", [floats(2, 6), floats(2, 2)], block_size=2), r"one number or \[2,3\]"),
    ],
)
def test_bad_node_is_refused(onnxfit, bad, message):
    with pytest.raises(Refused, match=message):
        onnxfit.run(*bad)
