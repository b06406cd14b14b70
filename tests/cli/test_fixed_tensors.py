"""Tensors that stand where a weight could and must not train, and their look-alikes that must."""

import numpy as np
import pytest
from harness import declare, make_model, node
from models import floats
from onnx import helper, numpy_helper


def reasons(onnxfit, model, **options):
    """Why each tensor is fixed, or None if it trains."""
    return {t["name"]: None if t["trainable"] else t["reason"] for t in onnxfit.inspect(model, **options)["tensors"]}


def graph(nodes, weights):
    weights = {name: np.float32(value) for name, value in weights.items()}
    return make_model(nodes, [declare("x", ["n", 4])], [declare("y", None)], weights)


def reason_as(onnxfit, operator, value):
    return reasons(onnxfit, graph([node("Tanh", ["x"], ["h"]), node(operator, ["h", "w"], ["y"])], {"w": value}))["w"]


def spectrum(size, window=np.hanning):
    """[frequencies, time]"""
    return np.fft.rfft(np.eye(size), axis=0) * window(size + 1)[:-1]


def mel_bank(bands, bins):
    edges = 700 * (np.geomspace(1, 1 + 8000 / 700, bands + 2) - 1)
    hertz = np.linspace(0, 8000, bins)
    return np.array([np.interp(hertz, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0]) for i in range(bands)])


def stacked(z):
    return np.concatenate([z.real, z.imag])


def as_bfloat16(x):
    return ((np.float32(x).view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


FOURIER = {
    "cosines": lambda size: spectrum(size).real,
    "sines": lambda size: spectrum(size, np.hamming).imag,
    "no window": lambda size: spectrum(size, np.ones).imag / np.sqrt(size),
    "stacked": lambda size: stacked(spectrum(size, np.blackman)),
    "in turn": lambda size: np.stack([spectrum(size).real, spectrum(size).imag], 1).reshape(-1, size),
    "short window": lambda size: stacked(spectrum(size, lambda n: np.pad(np.hanning(n - 6), 3))),
    "inverse": lambda size: np.linalg.pinv(stacked(spectrum(size, np.ones))).T * np.hanning(size),
    "rounded": lambda size: as_bfloat16(stacked(spectrum(size))),
    "DCT": lambda size: np.cos(np.pi / size * np.outer(np.arange(13), np.arange(size) + 0.5)),
}


@pytest.mark.parametrize("form", FOURIER)
@pytest.mark.parametrize("size", [16, 64, 400])
def test_fourier_bases(onnxfit, form, size):
    basis = FOURIER[form](size)
    assert reason_as(onnxfit, "Conv", basis[:, None]) == reason_as(onnxfit, "MatMul", basis.T) == "Fourier basis"


@pytest.mark.parametrize(("bands", "bins"), [(8, 33), (80, 201), (128, 129)])
def test_mel_filter_banks(onnxfit, bands, bins):
    bank = mel_bank(bands, bins)
    assert reason_as(onnxfit, "Conv", bank[..., None]) == reason_as(onnxfit, "MatMul", bank.T) == "mel filter bank"


def test_windows_and_ramps(onnxfit):
    assert reason_as(onnxfit, "Mul", np.hanning(33)[:-1]) == "window function"
    assert reason_as(onnxfit, "Conv", np.arange(16).reshape(1, 16, 1, 1)) == "ramp"
    assert reason_as(onnxfit, "MatMul", np.linspace(-1, 1, 51)) == "ramp"
    expectation = [node("Softmax", ["x"], ["p"]), node("Mul", ["p", "bins"], ["z"]), node("ReduceSum", ["z"], ["y"])]
    assert reasons(onnxfit, graph(expectation, {"bins": [1, 2, 4, 8]})) == {"bins": "values of bins"}


def test_learned_and_new_weights_are_no_bases(onnxfit, rng):
    drifted = stacked(spectrum(64)) + 0.05 * floats(rng, 66, 64)
    smooth = floats(rng, 64, 64).cumsum(0).cumsum(0).cumsum(0)
    sparse = abs(floats(rng, 8, 33)) * (rng.random((8, 33)) < 0.1)
    for value in [drifted, smooth, sparse, np.eye(16), np.tril(np.ones((16, 16))), np.ones(16), floats(rng, 6, 6)]:
        assert reason_as(onnxfit, "MatMul", value) is None
    # RWKV's mixing weights start like this.
    assert reason_as(onnxfit, "Mul", np.arange(16) / 16) is None


def test_train_reaches_a_basis_inside_a_branch(onnxfit, rng):
    basis, x = np.float32(stacked(spectrum(16)).T), floats(rng, 5, 16)
    stored = [numpy_helper.from_array(basis, "basis")]
    branch = helper.make_graph([node("MatMul", ["x", "basis"], ["z"])], "b", [], [declare("z", None)], stored)
    nodes = [node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch)]
    model = make_model(nodes, [declare("x", ["n", 16])], [declare("y", None)], {"yes": np.array(True)})
    assert list(reasons(onnxfit, model).values()) == ["Fourier basis"]
    tuned = onnxfit.train(model, {"x": x}, loss="output:y", optimizer="sgd", lr=1, train="bas*")
    np.testing.assert_allclose(
        numpy_helper.to_array(tuned.graph.initializer[-1]), basis - x.mean(0)[:, None] / 18, atol=1e-6
    )


def test_lora_leaves_a_basis_alone(onnxfit, rng):
    nodes = [node("MatMul", [a, w], [b]) for a, w, b in [("x", "up", "a"), ("a", "mel", "b"), ("b", "last", "y")]]
    model = graph(nodes, {"up": floats(rng, 4, 33), "mel": mel_bank(8, 33).T, "last": floats(rng, 8, 2)})
    gradients = onnxfit.gradients(model, {"x": floats(rng, 3, 4)}, loss="output:y", lora=2)
    assert [name for name, gradient in gradients.items() if gradient.any()] == ["up"]


@pytest.mark.parametrize(
    ("steps", "fixed"),
    [
        ("Gemm:w,b Mul:std Add:mean", "std mean"),
        ("MatMul:w Add:b Div:std Sub:mean Identity:", "std mean"),
        ("MatMul:w Mul:std Add:mean", "std mean"),
        ("Gemm:w,b Add:mean", "mean"),
        ("Gemm:w,b Tanh: Mul:std Add:mean", "std mean"),
        ("MatMul:w Identity: Add:b", ""),
        ("MatMul:w Mul:ones Add:b", ""),
        ("MatMul:w LpNormalization: Mul:gain Add:b", ""),
        ("MatMul:w Mul:gain Add:b Softmax:", ""),
        ("MatMul:w Mul:norm.weight Add:norm.bias", ""),
        ("MatMul:w Mul:net/batchnorm/mul Add:net/batchnorm/sub", ""),
    ],
)
def test_the_scaling_of_an_output(onnxfit, rng, steps, fixed):
    nodes, weights = [], {}
    for operator, operands in (step.split(":") for step in steps.split()):
        names = operands.split(",") if operands else []
        weights |= {n: floats(rng, 4, 3) if n == "w" else np.ones(3) if n == "ones" else floats(rng, 3) for n in names}
        nodes.append(node(operator, [nodes[-1].output[0] if nodes else "x", *names], [f"v{len(nodes)}"]))
    nodes[-1].output[0] = "y"
    expected = {name: "output scaling" if name in fixed.split() else None for name in weights}
    assert reasons(onnxfit, graph(nodes, weights)) == expected


def test_a_bias_of_zeros_and_ones_trains_and_a_mask_does_not(onnxfit, rng):
    nodes = [
        node("MatMul", ["x", "kernel"], ["a"]),
        node("MatMul", ["x", "recurrent"], ["b"]),
        node("Add", ["a", "b"], ["c"]),
        node("Add", ["c", "bias"], ["d"]),
        node("Mul", ["d", "mask"], ["y"]),
    ]
    weights = {"kernel": floats(rng, 4, 4), "recurrent": floats(rng, 4, 4), "bias": [0, 1, 0, 0], "mask": [1, 1, 0, 1]}
    gradients = onnxfit.gradients(graph(nodes, weights), {"x": floats(rng, 3, 4)}, loss="output:y")
    np.testing.assert_allclose(gradients["bias"], [0.25, 0.25, 0, 0.25], atol=1e-6)
    assert not gradients["mask"].any()


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize(
    ("name", "trains"),
    [("affine_3.w_0", True), ("attention.gamma", True), ("p2o.helper.constant.1", False), ("attention.scale", False)],
)
def test_a_scalar_trains_if_it_is_named_as_a_parameter(onnxfit, rng, shape, name, trains):
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Mul", ["a", name], ["y"])]
    w, x = floats(rng, 4, 4), floats(rng, 3, 4)
    gradients = onnxfit.gradients(graph(nodes, {"w": w, name: np.full(shape, 0.7)}), {"x": x}, loss="output:y")
    assert gradients[name].item() == pytest.approx((x @ w).mean() if trains else 0, abs=1e-6)
