"""Distillation, against its formulas."""

import numpy as np
import onnx
import pytest
from harness import Refused, declare, make_model, node, weights_of
from models import floats, log_softmax
from replica_models import spreads


def linear(weights, ending=None, name="x"):
    nodes = [node("MatMul", [name, "w"], ["z" if ending else "y"]), *([node(ending, ["z"], ["y"])] if ending else [])]
    return make_model(nodes, [declare(name, ["n", 5])], [declare("y", ["n", weights.shape[1]])], {"w": weights})


@pytest.fixture
def pair(rng, tmp_path):
    """The data, both models' weights, and a way to save the teacher."""

    def save(model):
        onnx.save(model, tmp_path / "teacher.onnx")
        return tmp_path / "teacher.onnx"

    return {"x": floats(rng, 8, 5)}, floats(rng, 5, 4), floats(rng, 5, 4), save


def divergence(x, student, teacher, temperature):
    ours, theirs = log_softmax(x @ student / temperature), log_softmax(x @ teacher / temperature)
    gradient = temperature * x.T @ (np.exp(ours) - np.exp(theirs)) / len(x)
    return temperature**2 * (np.exp(theirs) * (theirs - ours)).sum(1).mean(), gradient


@pytest.mark.parametrize(("ending", "options"), [(None, {}), ("Softmax", {"temperature": 3, "accumulate": 3})])
def test_without_labels_the_teacher_is_the_target(onnxfit, pair, ending, options):
    data, student, teacher, save = pair
    path = save(linear(teacher, ending, name="its_own_name"))
    found = onnxfit.gradients(linear(student), data, teacher=path, **options)
    loss, gradient = divergence(data["x"], student, teacher, options.get("temperature", 2))
    assert onnxfit.losses[0] == pytest.approx(loss, 1e-5)
    np.testing.assert_allclose(found["w"], gradient, atol=1e-5)
    assert list(found) == ["w"]
    agreement = np.mean((data["x"] @ student).argmax(1) == (data["x"] @ teacher).argmax(1))
    assert onnxfit.eval(linear(student), data, teacher=path, loss="distill")["accuracy"] == agreement


@pytest.mark.parametrize("options", [{}, {"loss": "cross-entropy", **spreads([2], ["weights"])[0]}])
def test_labels_take_their_share(onnxfit, rng, pair, options):
    data, student, teacher, save = pair
    data["labels"] = rng.integers(4, size=8)
    onnxfit.train(linear(student), data, teacher=save(linear(teacher)), teacher_weight=0.25, **options)
    hard = -log_softmax(data["x"] @ student)[range(8), data["labels"]].mean()
    assert onnxfit.losses[0] == pytest.approx(0.75 * hard + 0.25 * divergence(data["x"], student, teacher, 2)[0], 1e-5)


def test_other_outputs_have_their_own_distance(onnxfit, rng, pair):
    data, student, teacher, save = pair
    ours, theirs = data["x"] @ student, data["x"] @ teacher
    onnxfit.train(linear(student, "Sigmoid"), data, teacher=save(linear(teacher, "Sigmoid")), temperature=1)
    p, q = 1 / (1 + np.exp(-theirs)), 1 / (1 + np.exp(-ours))
    assert onnxfit.losses[0] == pytest.approx(np.mean(p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))), 1e-4)
    data["labels"] = floats(rng, 8, 4)
    onnxfit.train(linear(student), data, teacher=save(linear(teacher)), loss="mse")
    assert onnxfit.losses[0] == pytest.approx(np.mean((ours - theirs) ** 2 + (ours - data["labels"]) ** 2) / 2, 1e-5)


def test_its_weights_are_held_once_and_never_written(onnxfit, pair):
    data, student, teacher, save = pair
    path = save(linear(teacher))
    memory = onnxfit.plan(linear(student), data, teacher=path, accumulate=2)["memory"]
    assert memory["weights"] == student.nbytes + teacher.nbytes
    assert list(weights_of(onnxfit.train(linear(student), data, teacher=path, train="*"))) == ["w"]


def test_what_does_not_fit_is_refused(onnxfit, rng, pair):
    data, student, teacher, save = pair
    with pytest.raises(Refused, match="needs a --teacher"):
        onnxfit.train(linear(student), data, loss="distill")
    with pytest.raises(Refused, match="same classes"):
        onnxfit.train(linear(student), data, teacher=save(linear(floats(rng, 5, 3))))
    with pytest.raises(Refused, match="Name the loss for them"):
        onnxfit.train(linear(student), data | {"labels": floats(rng, 8, 4)}, teacher=save(linear(teacher)))
    with pytest.raises(Refused, match="would overwrite"):
        onnxfit.train(linear(student), data, teacher=save(linear(teacher)), out=save(linear(teacher)))
