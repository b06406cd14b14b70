"""--label-smoothing and --class-weights."""

import numpy as np
import pytest
from harness import Refused, declare, make_model, node, run_onnxruntime
from models import classified, floats, linear, log_softmax
from replica_models import EXACT, TEN_STEPS, assert_same_run, spreads, tagger

WEIGHTS = np.array([0.5, 0.0, 3.0])
OPTIONS = {"loss": "cross-entropy", "label_smoothing": 0.2, "class_weights": "0.5,0,3"}


@pytest.mark.parametrize("batch", ["n", 4])
def test_class_numbers_are_averaged_by_weight_and_the_accuracy_is_not(onnxfit, rng, batch):
    data = classified(rng, 11)
    data["labels"][3] = -100
    counts = data["labels"] >= 0
    labels = data["labels"][counts]
    logits = run_onnxruntime(linear(np.random.default_rng(1)), data)["y"][counts]
    losses = -WEIGHTS * (0.8 * np.eye(3)[labels] + 0.2 / 3) * log_softmax(logits)
    result = onnxfit.eval(linear(np.random.default_rng(1), batch=batch), data, batch_size=3, **OPTIONS)
    assert result["loss"] == pytest.approx(losses.sum() / WEIGHTS[labels].sum(), rel=1e-5)
    assert result["accuracy"] == pytest.approx((logits.argmax(1) == labels).mean())


def test_probabilities_are_averaged_by_example(onnxfit, rng):
    model, data = linear(rng), {"x": floats(rng, 7, 4), "labels": rng.dirichlet(np.ones(3), 7).astype(np.float32)}
    losses = -WEIGHTS * (0.8 * data["labels"] + 0.2 / 3) * log_softmax(run_onnxruntime(model, data)["y"])
    assert onnxfit.eval(model, data, **OPTIONS)["loss"] == pytest.approx(losses.sum() / 7, rel=1e-5)


def test_micro_batches_and_replicas_share_one_weighted_mean(onnxfit):
    common = TEN_STEPS | EXACT | {"optimizer": "sgd", "label_smoothing": 0.1, "class_weights": "0.001,0.02"}
    assert_same_run(onnxfit, *tagger(), common, [{"accumulate": 3}, *spreads([3], ["gradients"], accumulate=2)])


def test_the_logits_still_come_in_chunks(onnxfit, rng):
    rows, classes = 4096, 1100
    w = floats(rng, 4, classes)
    model = make_model(
        [node("MatMul", ["x", "w"], ["y"])], [declare("x", ["n", 4])], [declare("y", ["n", classes])], {"w": w}
    )
    data = {"x": floats(rng, rows, 4), "labels": rng.integers(classes, size=rows)}
    weights = rng.integers(1, 4, size=classes)
    options = OPTIONS | {"class_weights": ",".join(map(str, weights)), "batch_size": rows, "threads": 1}
    assert onnxfit.plan(model, data, **options)["memory"]["activations"] < rows * classes * 4 / 2
    wanted = weights * (0.8 * np.eye(classes)[data["labels"]] + 0.2 / classes)
    slopes = wanted.sum(1, keepdims=True) * np.exp(log_softmax(data["x"] @ w)) - wanted
    expected = data["x"].T @ slopes / weights[data["labels"]].sum()
    np.testing.assert_allclose(onnxfit.gradients(model, data, **options)["w"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_weights": "1,2"}, "has 2 numbers, but the model has 3 classes"),
        ({"class_weights": "1,-2,1"}, "0 or more"),
        ({"class_weights": "0,0,0"}, "not all 0"),
        ({"label_smoothing": 1.5}, "from 0 to 1"),
        ({"label_smoothing": 0.1, "loss": "mse"}, "cross-entropy or next-token"),
    ],
)
def test_refusals(onnxfit, rng, options, message):
    with pytest.raises(Refused, match=message):
        onnxfit.eval(linear(rng), classified(rng), **{"loss": "cross-entropy"} | options)
