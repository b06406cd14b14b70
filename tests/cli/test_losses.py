"""Each loss's value, accuracy and gradient, against NumPy."""

import numpy as np
import pytest
from harness import Refused, declare, make_model, node, weights_of
from models import classified, encoder, floats, linear, log_softmax, texts


def logits_of(model, data):
    weights = weights_of(model)
    return data["x"].astype(np.float64) @ weights["w"] + weights["b"]


@pytest.mark.parametrize("label_form", [lambda y: y, lambda y: y[:, None].astype(np.int32), np.float32])
@pytest.mark.parametrize("last", [None, "Softmax"])
def test_cross_entropy_is_the_mean_over_labels_that_count(onnxfit, rng, last, label_form):
    model, data = linear(rng, last=last), classified(rng)
    data["labels"][[0, 1, 2, 7]] = -100
    counts = data["labels"] >= 0
    logs, labels = log_softmax(logits_of(model, data))[counts], data["labels"][counts]
    data["labels"] = label_form(data["labels"])

    result = onnxfit.eval(model, data, loss="cross-entropy", batch_size=3)
    assert result["loss"] == pytest.approx(-logs[np.arange(6), labels].mean(), rel=1e-5)
    assert result["accuracy"] == (logs.argmax(1) == labels).mean()
    assert ("comes from Softmax" in onnxfit.stderr) == bool(last)
    slope = (np.exp(logs) - np.eye(3)[labels]) / 6
    gradients = onnxfit.gradients(model, data, loss="cross-entropy")
    np.testing.assert_allclose(gradients["w"], data["x"][counts].T @ slope, atol=1e-6)


def test_cross_entropy_takes_probabilities(onnxfit, rng):
    model, data = linear(rng), classified(rng)
    data["labels"] = rng.dirichlet(np.ones(3), 10)
    expected = -(data["labels"] * log_softmax(logits_of(model, data))).sum(1).mean()
    assert onnxfit.eval(model, data, loss="cross-entropy")["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("shape", "options"), [((3, 4, 5), {}), ((3, 3, 3), {"class_axis": 1})])
def test_classes_on_axis_one(onnxfit, rng, shape, options):
    model = make_model([node("Neg", ["x"], ["y"])], [declare("x", ["n", *shape])], [declare("y", ["n", *shape])])
    data = {"x": floats(rng, 2, *shape), "labels": rng.integers(3, size=(2, *shape[1:]))}
    expected = -np.take_along_axis(log_softmax(-data["x"], 1), data["labels"][:, None], 1).mean()
    assert onnxfit.eval(model, data, loss="cross-entropy", **options)["loss"] == pytest.approx(expected, rel=1e-5)


def test_next_token_shifts_input_ids(onnxfit, rng):
    model, data = encoder(rng), {"input_ids": texts(rng)["input_ids"] % 5}
    logs = log_softmax(np.tanh(weights_of(model)["table"][data["input_ids"]]))
    expected = -np.take_along_axis(logs[:, :-1], data["input_ids"][:, 1:, None], 2).mean()
    assert onnxfit.eval(model, data, loss="next-token")["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize(
    ("loss", "value", "slope"),
    [
        ("mse", lambda z, y: (z - y) ** 2, lambda z, y: 2 * (z - y)),
        ("l1", lambda z, y: abs(z - y), lambda z, y: np.sign(z - y)),
        ("bce", lambda z, y: np.logaddexp(0, z) - z * y, lambda z, y: np.exp(-np.logaddexp(0, -z)) - y),
    ],
)
def test_elementwise_losses(onnxfit, rng, loss, value, slope, outputs):
    model = linear(rng, outputs, last="Sigmoid" if loss == "bce" else None)
    targets = rng.uniform(size=(10, outputs))
    data = {"x": floats(rng, 10, 4) * np.logspace(-1, 2, 10, dtype=np.float32)[:, None], "target": targets.squeeze()}
    z = logits_of(model, data)
    gradients = onnxfit.gradients(model, data, loss=loss, labels="target")
    assert onnxfit.losses[0] == pytest.approx(value(z, targets).mean(), rel=1e-5)
    np.testing.assert_allclose(gradients["b"], slope(z, targets).sum(0) / z.size, rtol=1e-4, atol=1e-6)


def test_the_graphs_own_loss(onnxfit, rng):
    model, data = linear(rng), {"x": floats(rng, 10, 4)}
    model.graph.node.append(node("ReduceMean", ["y"], ["mine"], keepdims=0))
    result = onnxfit.eval(model, data, loss="output:mine", batch_size=4)
    assert result == {"loss": pytest.approx(logits_of(model, data).mean(), rel=1e-5), "examples": 10}
    np.testing.assert_allclose(onnxfit.gradients(model, data, loss="output:mine")["b"], 1 / 3, rtol=1e-5)


def test_a_batch_in_which_no_label_counts_changes_nothing(onnxfit, rng):
    data = classified(rng) | {"labels": np.full(10, -100)}
    gradients = onnxfit.gradients(linear(rng), data, loss="cross-entropy")
    assert onnxfit.losses == [0]
    assert not gradients["w"].any()


def test_a_squeezed_sigmoid_is_not_applied_twice(onnxfit, rng):
    x, w, labels = floats(rng, 6, 4), floats(rng, 4, 1), np.float32([0, 1, 1, 0, 1, 0])
    nodes = [node("MatMul", ["x", "w"], ["z"]), node("Sigmoid", ["z"], ["p"]), node("Squeeze", ["p"], ["y"], axes=[1])]
    model = make_model(nodes, [declare("x", ["n", 4])], [declare("y", ["n"])], {"w": w}, opset=11)
    expected = np.mean(np.logaddexp(0, x @ w[:, 0]) - labels * (x @ w[:, 0]))
    assert onnxfit.eval(model, {"x": x, "labels": labels}, loss="bce")["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_softmax_between_transposes_is_not_applied_twice(onnxfit, rng):
    x, labels, swap = floats(rng, 2, 3, 4, 5), rng.integers(3, size=(2, 4, 5)), {"perm": [0, 3, 2, 1]}
    nodes = [node("Transpose", ["x"], ["t"], **swap), node("Softmax", ["t"], ["p"], axis=3)]
    nodes.append(node("Transpose", ["p"], ["y"], **swap))
    model = make_model(nodes, [declare("x", ["n", 3, 4, 5])], [declare("y", ["n", 3, 4, 5])], opset=11)
    loss = onnxfit.eval(model, {"x": x, "labels": labels}, loss="cross-entropy")["loss"]
    assert loss == pytest.approx(-np.take_along_axis(log_softmax(x, 1), labels[:, None], 1).mean(), rel=1e-5)


def test_the_loss_cannot_read_a_weight(onnxfit, rng):
    with pytest.raises(Refused, match="depends on none of the model's inputs"):
        onnxfit.train(linear(rng), classified(rng), loss="cross-entropy", model_output="w")
