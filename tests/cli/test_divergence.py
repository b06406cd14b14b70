"""A run whose loss has grown vastly fails, and no other does."""

import numpy as np
import pytest
from harness import Refused, declare, make_model, mpirun, node, weights_of
from jobs import checkpoints_in
from models import classified, floats, linear

SGD = {"loss": "mse", "optimizer": "sgd", "batch_size": 8, "threads": 1}


def regression(rng, count=64):
    return {"x": floats(rng, count, 4), "labels": floats(rng, count, 3)}


@pytest.mark.parametrize(
    "spread", [{}, {"replicas": 2, "shard": "weights", "shard_min_elements": 0}, "mpirun"], ids=str
)
def test_it_fails_and_leaves_the_output_alone(onnxfit, rng, tmp_path, spread):
    (tmp_path / "tuned.onnx").write_text("earlier")
    if spread == "mpirun":
        onnxfit.launcher, spread = mpirun(2), {}
    with pytest.raises(Refused, match=r"the run has diverged: by step 8, .*Try a lower --lr.* are kept in"):
        onnxfit.train(linear(rng), regression(rng), **SGD, **spread, lr=10)
    assert (tmp_path / "tuned.onnx").read_text() == "earlier"


def test_a_loss_that_jumps_and_stays_ends_a_long_run_early(onnxfit, rng):
    with pytest.raises(Refused, match=r"diverged: by step 100\d,"):
        onnxfit.train(linear(rng), classified(rng, 64), loss="cross-entropy", lr=1e5, steps=9999, threads=1)


def test_skipping_does_not_hide_it(onnxfit, rng):
    with pytest.raises(Refused, match=r"diverged: by step 8, .* to inf"):
        onnxfit.train(linear(rng), regression(rng), **SGD, lr=1e25, skip_nonfinite=True)


def test_skipped_examples_are_no_divergence(onnxfit, rng):
    arrays = regression(rng)
    arrays["x"][8:] = np.nan
    onnxfit.train(linear(rng), arrays, **SGD, no_shuffle=True, skip_nonfinite=True)
    assert "Skipped 7 steps" in onnxfit.stderr


def test_the_checkpoint_from_before_stands_and_the_best_weights_are_written(onnxfit, rng, tmp_path):
    model, data = onnxfit.model_file(linear(rng)), onnxfit.data_file(regression(rng))
    options = SGD | {"checkpoint": tmp_path / "saved", "resume": True, "keep": 1}
    onnxfit.train(model, data, **options, lr=0.1, steps=16)
    with pytest.raises(Refused, match=r"diverged.*The weights of step 16 are in the checkpoint"):
        onnxfit.train(model, data, **options, lr=10, steps=24, checkpoint_every=8)
    assert checkpoints_in(tmp_path / "saved") == [16]

    options |= {"checkpoint": tmp_path / "best", "eval_data": data, "keep_best": True}
    best = onnxfit.train(model, data, **options, lr=0.1, steps=16)
    assert onnxfit.train(model, data, **options, lr=10, steps=24) == best
    assert "Since its best weights, the run has diverged" in onnxfit.stderr


def test_an_evaluation_of_diverged_weights_is_not_the_best(onnxfit, rng):
    data = onnxfit.data_file(regression(rng))
    with pytest.raises(Refused, match="error: the run has diverged"):
        onnxfit.train(linear(rng), data, **SGD, lr=10, eval_data=data, keep_best=True)


def test_harder_examples_are_no_divergence_and_looking_changes_nothing(onnxfit, rng):
    model, arrays = linear(rng), regression(rng)
    arrays["x"][8:] *= 1000
    tuned = weights_of(onnxfit.train(model, arrays, **SGD, lr=1e-7, no_shuffle=True))
    assert min(onnxfit.losses[1:]) > 1e4 * onnxfit.losses[0]
    w, b = (weights_of(model)[name].astype(np.float64) for name in "wb")
    for x, labels in zip(*(np.split(arrays[name], 8) for name in ("x", "labels")), strict=True):
        gradient = 2 * (x @ w + b - labels) / labels.size
        w, b = w - 1e-7 * x.T @ gradient, b - 1e-7 * gradient.sum(0)
    np.testing.assert_allclose(tuned["w"], w, rtol=1e-4)


@pytest.mark.parametrize("scale", [1, 1e4])
def test_a_converged_model_may_get_noisier(onnxfit, rng, scale):
    model, x = linear(rng), scale * floats(rng, 64, 4)
    weights = weights_of(model)
    labels = x @ weights["w"] + weights["b"] + scale * 1e-5 * floats(rng, 64, 3)
    onnxfit.train(model, {"x": x, "labels": labels}, loss="mse", lr=0.05, batch_size=8)
    assert np.median(onnxfit.losses[-5:]) > 1e5 * onnxfit.losses[0]


def test_a_negative_loss_may_rise(onnxfit, rng, tmp_path):
    nodes = [node("Sub", ["y", "labels"], ["error"]), node("ReduceMean", ["error"], ["loss"], keepdims=0)]
    loss = make_model(nodes, [declare("y", ["n", 3]), declare("labels", ["n", 3])], [declare("loss", [])])
    (tmp_path / "loss.onnx").write_bytes(loss.SerializeToString())
    arrays = regression(rng)
    arrays["labels"] += np.where(np.arange(64)[:, None] < 8, 1e4, -500).astype(np.float32)
    onnxfit.train(linear(rng), arrays, **SGD | {"loss": f"graph:{tmp_path / 'loss.onnx'}"}, no_shuffle=True)
    assert onnxfit.losses[0] < -9000 and onnxfit.losses[-1] > 400
