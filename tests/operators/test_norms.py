"""Norms that exporters write in pieces have PyTorch's gradient at zero, which is zero."""

import numpy as np
import onnx
import pytest

W = np.float32([[0, 0, 0], [3, 0, -4]])
CONSTANTS = {"w": W, "last": np.array([1]), "two": np.float32(2), "three": np.float32(3), "half": np.float32(0.5)}
UNIT = W[1] / 5


def gradient(onnxfit, nodes):
    """Of the sum of `n`, which `nodes` compute from `w`."""
    text = f"g (float[b] z) => (float[b] l) {{ {nodes} total = ReduceSum<keepdims=0>(n) l = Add(total, z) }}"
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18]>' + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in CONSTANTS.items())
    return onnxfit.gradients(model, {"z": np.zeros(1, np.float32)}, loss="output:l", train="w")["w"]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("q = Mul(w, w) s = ReduceSum(q, last) n = Sqrt(s)", UNIT),
        ("q = Pow(w, two) s = ReduceSum(q, last) n = Pow(s, half)", UNIT),
        ("q = Pow(w, two) s = ReduceMean(q, last) n = Sqrt(s)", UNIT / np.sqrt(3)),
        ("q = Mul(w, w) s = ReduceSum(q, last) p = Mul(s, two) n = Sqrt(p)", UNIT * 2**0.5),
        (
            "s = ReduceSumSquare(w, last) r = ReduceL1(w, last) p = Mul(s, r) n = Sqrt(p)",
            (14 * W[1] + 25 * np.sign(W[1])) / 700**0.5,
        ),
        (
            "q = Mul(w, w) g = Less(w, half) f = Cast<to=1>(g) m = Mul(f, q) s = ReduceSum(m, last) n = Sqrt(s)",
            [0, 0, -1],
        ),
        ("q = Mul(w, w) r = Pow(w, two) s = Add(q, r) n = Sqrt(s)", np.sign(W[1]) * 2**0.5),
        ("s = ReduceSumSquare(w, last) n = Sqrt(s)", UNIT),
        ('s = Einsum<equation="ij,ij->i">(w, w) n = Sqrt(s)', UNIT),
        (
            "a = Abs(w) q = Pow(a, three) s = ReduceSum(q, last) third = Reciprocal(three) n = Pow(s, third)",
            W[1] * abs(W[1]) / 91 ** (2 / 3),
        ),
    ],
)
def test_a_zero_vector_gets_no_gradient(onnxfit, nodes, expected):
    np.testing.assert_allclose(gradient(onnxfit, nodes), [np.zeros(3), expected], atol=1e-5)
