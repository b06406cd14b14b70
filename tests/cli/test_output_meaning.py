"""What an output means decides what a loss and a head read."""

import numpy as np
import pytest
from harness import Refused, run_onnxruntime, weights_of
from models import floats
from sketches import cross_entropies, sketch

NUMBERS = {"one": np.float32(1), "half": np.float32(0.5), "low": np.float32(1e-7), "high": np.float32(1 - 1e-7)}
NUMBERS |= {"last": np.array([1]), "first": np.array([0]), "second": np.array([2])}

DISTRIBUTIONS = {
    "softmax": "y = Softmax(z)",
    "in pieces": "m = ReduceMax<axes=[1]>(z) s = Sub(z, m) e = Exp(s) t = ReduceSum(e, last) y = Div(e, t)",
    "by a reciprocal": "e = Exp(z) t = ReduceSum(e, last) r = Reciprocal(t) y = Mul(e, r)",
    "clipped": "p = Softmax(z) y = Clip(p, low, high)",
    "through logarithms": "l = LogSoftmax(z) y = Exp(l)",
    "an ensemble": "p = Softmax(z) n = Neg(z) q = Softmax(n) y = Mean(p, q)",
    "normalised squares": "s = Mul(z, z) t = ReduceSum(s, last) y = Div(s, t)",
    "1 - p and p": "u = Slice(z, first, last, last) p = Sigmoid(u) q = Sub(one, p) y = Concat<axis=1>(q, p)",
}
PROBABILITIES = {
    "sigmoid": "y = Sigmoid(z)",
    "in pieces": "n = Neg(z) e = Exp(n) d = Add(one, e) y = Div(one, d)",
    "as a quotient": "e = Exp(z) d = Add(e, one) y = Div(e, d)",
    "by tanh": "t = Tanh(z) u = Add(t, one) y = Mul(u, half)",
    "a mean": "p = Sigmoid(z) y = ReduceMean<axes=[1]>(p)",
    "the opposite": "p = Sigmoid(z) y = Sub(one, p)",
    "a softmax": "y = Softmax(z)",
    "one class of a softmax": "p = Softmax(z) y = Slice(p, last, second, last)",
    "a branch": """p = Sigmoid(z) m = ReduceMean<keepdims=0>(x) c = Greater(m, half) y = If(c) <
      then_branch = a () => (float u) { n = Neg(z) u = Sigmoid(n) },
      else_branch = b () => (float v) { v = Identity(p) }>""",
}


def ending_in(tail, w):
    return sketch(f"(float[n,4] x) => (float[n,?] y) {{ z = MatMul(x, w) {tail} }}", w=w, **NUMBERS)


@pytest.mark.parametrize("tail", DISTRIBUTIONS)
def test_cross_entropy_of_probabilities_in_any_spelling(onnxfit, rng, tail):
    model, x = ending_in(DISTRIBUTIONS[tail], floats(rng, 4, 3)), floats(rng, 9, 4)
    p = run_onnxruntime(model, {"x": x})["y"]
    labels = rng.integers(p.shape[1], size=9)
    result = onnxfit.eval(model, {"x": x, "labels": labels}, loss="cross-entropy")
    assert result["loss"] == pytest.approx(-np.log(p[np.arange(9), labels]).mean(), rel=1e-4)
    assert onnxfit.inspect(model)["signature"]["scores"]["role"] == "probabilities"


@pytest.mark.parametrize("tail", PROBABILITIES)
def test_bce_of_probabilities_in_any_spelling(onnxfit, rng, tail):
    model, x = ending_in(PROBABILITIES[tail], floats(rng, 4, 3) / 2), floats(rng, 9, 4)
    p = run_onnxruntime(model, {"x": x})["y"].astype(np.float64)
    labels = rng.random(p.shape)
    expected = -np.mean(labels * np.log(p) + (1 - labels) * np.log1p(-p))
    assert onnxfit.eval(model, {"x": x, "labels": labels}, loss="bce")["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("loss", "tail", "labels"),
    [("cross-entropy", DISTRIBUTIONS[name], [1]) for name in ("softmax", "in pieces", "clipped")]
    + [("bce", PROBABILITIES[name], [[0, 1]]) for name in ("sigmoid", "a softmax", "a branch")],
)
def test_a_sure_mistake_keeps_its_loss_and_its_gradient(onnxfit, loss, tail, labels):
    w = np.float32([[20, -20], [0, 0], [0, 0], [0, 0]])
    gradient = onnxfit.gradients(ending_in(tail, w), {"x": np.eye(1, 4), "labels": labels}, loss=loss)["w"][0]
    is_softmax = "Sigmoid" not in tail
    assert onnxfit.losses[0] == pytest.approx(40 if is_softmax else 20)
    np.testing.assert_allclose(gradient, np.array([1, -1]) * (1 if is_softmax else 0.5), rtol=1e-4)


@pytest.mark.parametrize("tail", ["y = Tanh(z)", "y = Relu(z)", "p = Sigmoid(z) y = Mul(z, p)", "y = Div(z, half)"])
def test_other_activations_are_no_probabilities(onnxfit, rng, tail):
    model, arrays = ending_in(tail, floats(rng, 4, 3)), {"x": floats(rng, 9, 4), "labels": rng.integers(3, size=9)}
    expected = cross_entropies(run_onnxruntime(model, arrays)["y"], arrays["labels"]).mean()
    assert onnxfit.eval(model, arrays, loss="cross-entropy")["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_decision_leads_to_its_scores(onnxfit, rng):
    w, arrays = floats(rng, 4, 3), {"x": floats(rng, 9, 4), "labels": rng.integers(3, size=9)}
    text = "(float[n,4] x) => (int64[n] y) { z = MatMul(x, w) p = Softmax(z) y = ArgMax<axis=1, keepdims=0>(p) }"
    expected = cross_entropies(arrays["x"] @ w, arrays["labels"]).mean()
    assert onnxfit.eval(sketch(text, w=w), arrays, loss="cross-entropy")["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_classes_are_the_channels_even_if_every_axis_fits(onnxfit, rng, one_hot, channels_last):
    tail = "Transpose<perm=[0,2,3,1]>" if channels_last else "Identity"
    model = sketch(
        f"(float[n,2,3,3] x) => (float[n,3,3,3] y) {{ z = Conv(x, w) y = {tail}(z) }}", w=floats(rng, 3, 2, 1, 1)
    )
    x, classes, axis = floats(rng, 4, 2, 3, 3), rng.integers(3, size=(4, 3, 3)), 3 if channels_last else 1
    expected = cross_entropies(np.moveaxis(run_onnxruntime(model, {"x": x})["y"], axis, -1), classes).mean()
    labels = np.moveaxis(np.eye(3)[classes], -1, axis) if one_hot else classes
    assert onnxfit.eval(model, {"x": x, "labels": labels}, loss="cross-entropy")["loss"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("tail", "shape", "head"),
    [
        ("z = ConvTranspose<strides=[2,2]>(f, w) y = Sigmoid(z)", (5, 1, 2, 2), (5, 3, 2, 2)),
        ("z = Conv<pads=[3,3,3,3]>(f, w) y = Identity(z)", (2, 5, 3, 3), (3, 5, 3, 3)),
        ('z = Conv(f, w) y = Resize<mode="linear">(z, , scales)', (2, 5, 1, 1), (3, 5, 1, 1)),
        (
            "z = Conv(f, w) s = Shape<end=2>(z) t = Concat<axis=0>(s, size) y = Resize(z, , , t)",
            (2, 5, 1, 1),
            (3, 5, 1, 1),
        ),
    ],
)
def test_a_head_for_each_pixel_takes_the_old_layers_place(onnxfit, rng, tail, shape, head):
    weights = {
        "v": floats(rng, 5, 2, 1, 1),
        "w": floats(rng, *shape),
        "scales": np.float32([1, 1, 2, 2]),
        "size": [8, 8],
    }
    model = sketch(f"(float[n,2,4,4] x) => (float[n,?,8,8] y) {{ c = Conv(x, v) f = Tanh(c) {tail} }}", **weights)
    arrays = {"x": floats(rng, 3, 2, 4, 4), "labels": rng.integers(3, size=(3, 8, 8))}
    tuned = onnxfit.train(model, arrays, head="classifier:3", lr=0)
    assert weights_of(tuned)["head.weight"].shape == head
    expected = cross_entropies(np.moveaxis(run_onnxruntime(tuned, arrays)["logits"], 1, -1), arrays["labels"]).mean()
    assert onnxfit.losses[0] == pytest.approx(expected, rel=1e-5)


def test_an_adapter_puts_its_head_where_it_was(onnxfit, rng, tmp_path):
    text = """(int64[n,t] ids, bool[n,t] gaps) => (float[n,t,4] y) { e = Gather(table, ids) h = MatMul(e, w) t = Tanh(h)
      g = Unsqueeze(gaps, second) zero = Sub(one, one) y = Where(g, zero, t) }"""
    model = sketch(text, table=floats(rng, 9, 4), w=floats(rng, 4, 4), **NUMBERS)
    arrays = {"ids": rng.integers(9, size=(5, 6)), "gaps": np.arange(6) >= rng.integers(1, 6, (5, 1))}
    adapter = tmp_path / "adapter.safetensors"
    tuned = onnxfit.train(
        model, arrays | {"labels": np.arange(5) % 3}, head="classifier:3", lora=2, adapter_out=adapter
    )
    outputs, head = run_onnxruntime(tuned, arrays), weights_of(tuned)
    pooled = outputs["y"].sum(1) / (~arrays["gaps"]).sum(1, keepdims=True)
    np.testing.assert_allclose(outputs["logits"], pooled @ head["head.weight"].T + head["head.bias"], atol=1e-5)
    np.testing.assert_allclose(onnxfit.run(model, arrays, adapter=adapter)["logits"], outputs["logits"], atol=1e-5)


@pytest.mark.parametrize(
    ("tail", "width"),
    [
        ("y = Reshape(c, shape)", 6),
        ("f = Flatten(c) z = MatMul(f, w) e = Exp(z) t = ReduceSum(e, last) y = Div(e, t)", 6),
    ],
)
def test_a_head_reads_all_the_features(onnxfit, rng, tail, width):
    weights = {"v": floats(rng, 6, 2, 3, 1), "w": floats(rng, 6, 2), "shape": [-1, 1, 1, 6], **NUMBERS}
    model = sketch(f"(float[n,2,3,1] x) => (float y) {{ c = Conv(x, v) {tail} }}", **weights)
    tuned = onnxfit.train(model, {"x": floats(rng, 4, 2, 3, 1), "labels": np.arange(4) % 3}, head="classifier:3")
    assert weights_of(tuned)["head.weight"].shape == (3, width)


def test_a_head_keeps_the_outputs_dtype(onnxfit, rng):
    text = "(int64[n,t] ids) => (float[n,t,6] y) { e = Gather(table, ids) h = Tanh(e) y = Cast<to=1>(h) }"
    arrays = {"ids": rng.integers(8, size=(4, 5)), "labels": np.arange(4) % 3}
    tuned = onnxfit.train(sketch(text, table=floats(rng, 8, 6).astype(np.float16)), arrays, head="classifier:3")
    assert run_onnxruntime(tuned, arrays)["logits"].dtype == np.float32


def test_what_cannot_learn_is_refused(onnxfit, rng):
    ids, table = rng.integers(8, size=(4, 5)), floats(rng, 8, 6)
    causal = sketch("(int64[n,t] ids) => (float y) { e = Gather(table, ids) y = CumSum(e, i) }", table=table, i=1)
    with pytest.raises(Refused, match="--pool first cannot learn"):
        onnxfit.train(causal, {"ids": ids, "labels": np.arange(4) % 3}, head="classifier:3", pool="first")
    scorer = sketch("(int64[n,t] ids) => (float y) { y = Gather(table, ids) }", table=table[:, :1])
    with pytest.raises(Refused, match="a loss on embeddings cannot learn on one number"):
        onnxfit.train(scorer, {"ids": ids, "ids_pair": ids}, loss="contrastive")
    with pytest.raises(Refused, match="one averaged channel"):
        onnxfit.train(scorer, {"ids": ids, "labels": np.arange(4) % 3}, head="classifier:3")
