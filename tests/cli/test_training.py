"""Batches, optimizers, schedules, and what the command shows and writes."""

import os
import pty
import subprocess

import numpy as np
import onnx
import pytest
from harness import BINARY, declare, make_model, node, run_onnxruntime, weights_of
from models import classified, floats, linear, log_softmax


def scaler(w):
    """A model whose own loss is the mean of x . w, so that its gradient is the mean of x."""
    nodes = [node("MatMul", ["x", "w"], ["y"])]
    return make_model(nodes, [declare("x", ["n", len(w)])], [declare("y", ["n"])], {"w": np.float32(w)})


def test_lamb_scales_its_step_by_the_weights_norm(onnxfit):
    options = {"loss": "output:y", "optimizer": "lamb", "lr": 0.1, "weight_decay": 0.1}
    tuned = onnxfit.train(scaler([3, 4]), {"x": np.zeros((1, 2))}, **options)
    np.testing.assert_allclose(weights_of(tuned)["w"], [2.7, 3.6], rtol=1e-6)
    tuned = onnxfit.train(scaler([3, 4]), {"x": np.zeros((1, 2))}, max_weight_norm=1, **options)
    np.testing.assert_allclose(weights_of(tuned)["w"], [2.94, 3.92], rtol=1e-6)


def test_clipping_scales_the_gradient_to_the_norm(onnxfit):
    gradients = onnxfit.gradients(scaler([0, 0]), {"x": np.float32([[30, 40]])}, loss="output:y", clip_norm=5)
    np.testing.assert_allclose(gradients["w"], [3, 4], rtol=1e-6)
    assert onnxfit.log[0]["gradient_norm"] == 50


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_schedules_move_the_weights_without_recompiling(onnxfit, monkeypatch, schedule, after_warmup):
    monkeypatch.setenv("ONNXFIT_DUMP", str(onnxfit.folder))
    options = {"optimizer": "sgd", "lr": 1, "steps": 6, "warmup": 2, "schedule": schedule}
    tuned = onnxfit.train(scaler([0]), {"x": np.ones((1, 1))}, loss="output:y", **options)
    rates = [0.5, 1, *after_warmup]
    assert [entry["lr"] for entry in onnxfit.log] == pytest.approx(rates, rel=1e-5)
    assert weights_of(tuned)["w"] == pytest.approx(-sum(rates), rel=1e-5)
    assert len(list(onnxfit.folder.glob("*-fuse.ir"))) == 1


def test_every_example_comes_once_an_epoch_with_a_short_last_batch(onnxfit):
    def losses(**options):
        data = {"x": 2.0 ** np.arange(10)[:, None]}
        onnxfit.train(scaler([1]), data, loss="output:y", lr=0, batch_size=4, epochs=2, **options)
        return [round(entry["loss"] * entry["examples"]) for entry in onnxfit.log]

    assert losses(no_shuffle=True) == [15, 240, 768] * 2
    assert [(entry["step"], entry["examples"]) for entry in onnxfit.log] == list(enumerate([4, 4, 2] * 2, start=1))
    shuffled = losses(seed=1)
    assert sum(shuffled[:3]) == sum(shuffled[3:]) == 1023
    assert shuffled[:3] != shuffled[3:]
    assert shuffled == losses(seed=1) != losses(seed=2)


@pytest.mark.parametrize(("batch", "accumulate"), [("n", 3), ("n", 7), (1, 1), (4, 1)])
def test_micro_batches_and_fixed_batch_sizes_give_the_same_steps(onnxfit, rng, batch, accumulate):
    data = classified(rng, 16)
    data["labels"][[0, 1, 2, 9]] = -100
    options = {"loss": "cross-entropy", "batch_size": 7, "steps": 5, "no_shuffle": True, "lr": 0.1, "clip_norm": 0.5}
    whole = weights_of(onnxfit.train(linear(np.random.default_rng(1)), data, **options))
    losses = onnxfit.losses
    split = weights_of(
        onnxfit.train(linear(np.random.default_rng(1), batch=batch), data, accumulate=accumulate, **options)
    )
    assert onnxfit.losses == pytest.approx(losses, rel=1e-5)
    np.testing.assert_allclose(split["w"], whole["w"], atol=1e-5)


def test_dropout_is_on_for_training_only_and_ignores_the_split(onnxfit):
    weights = {"w": np.ones(2000, np.float32), "ratio": np.float32(0.25), "on": np.True_}
    nodes = [node("Dropout", ["x", "ratio", "on"], ["kept"]), node("MatMul", ["kept", "w"], ["y"])]
    model = make_model(nodes, [declare("x", ["n", 2000])], [declare("y", ["n"])], weights)
    data = {"x": np.ones((4, 2000), np.float32)}
    gradient = onnxfit.gradients(model, data, loss="output:y")["w"]
    assert gradient.mean() == pytest.approx(1, abs=0.03)
    assert gradient.var() == pytest.approx(0.25 / 0.75 / 4, rel=0.15)
    np.testing.assert_allclose(onnxfit.gradients(model, data, loss="output:y", accumulate=3)["w"], gradient, atol=1e-5)
    assert onnxfit.eval(model, data, loss="output:y")["loss"] == 2000
    assert (run_onnxruntime(onnxfit.train(model, data, loss="output:y", lr=0), data)["y"] == 2000).all()


@pytest.mark.parametrize(
    ("exported", "mode", "updates"),
    [(1, "exported", True), (0, "exported", False), (0, "update", True), (1, "frozen", False)],
)
def test_batch_norm_statistics(onnxfit, rng, exported, mode, updates):
    weights = {name: floats(rng, 4) ** 2 + 0.1 for name in ("scale", "bias", "mean", "variance")}
    outputs = ["y", "new_mean", "new_variance"] if exported else ["y"]
    nodes = [node("BatchNormalization", ["x", *weights], outputs, training_mode=exported)]
    model = make_model(nodes, [declare("x", ["n", 4])], [declare("y", ["n", 4])], weights)
    data = {"x": floats(rng, 8, 4) + 3}
    tuned = onnxfit.train(model, data, loss="output:y", batch_norm=mode)
    after, share = weights_of(tuned), 0.1 if updates else 0
    for name, sample in {"mean": data["x"].mean(0), "variance": data["x"].var(0, ddof=1)}.items():
        np.testing.assert_allclose(after[name], (1 - share) * weights[name] + share * sample, rtol=1e-5)
    inference = (data["x"] - after["mean"]) / np.sqrt(after["variance"] + 1e-5) * after["scale"] + after["bias"]
    np.testing.assert_allclose(run_onnxruntime(tuned, data)["y"], inference, rtol=1e-4)


def test_the_tuned_file_differs_only_in_trained_values(onnxfit, rng):
    model = linear(rng)
    model.doc_string, model.graph.node[0].doc_string = "kept", "also kept"
    onnx.helper.set_model_props(model, {"author": "someone"})
    tuned = onnxfit.train(model, classified(rng), loss="cross-entropy", freeze="b", weight_decay=0.1)
    assert onnx.load(onnxfit.folder / "model.onnx") == model
    assert tuned != model
    tuned.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data
    assert tuned == model


def test_a_leading_zero_is_not_octal(onnxfit):
    onnxfit.train(scaler([1]), {"x": np.ones((1, 1))}, loss="output:y", steps="010")
    assert len(onnxfit.log) == 10


def test_no_decay_excepts_tensors(onnxfit, rng):
    model, data = linear(rng), classified(rng) | {"labels": np.full(10, -100)}
    after = weights_of(onnxfit.train(model, data, loss="cross-entropy", lr=0.5, weight_decay=0.2, no_decay="b*"))
    np.testing.assert_allclose(after["w"], 0.9 * weights_of(model)["w"], rtol=1e-6)
    np.testing.assert_array_equal(after["b"], weights_of(model)["b"])


def test_evaluations_join_the_log_after_each_epoch_and_at_the_end(onnxfit, rng):
    held_out = classified(rng)
    path = onnxfit.data_file(held_out, "held_out.npz")
    tuned = onnxfit.train(linear(rng), classified(rng), loss="cross-entropy", batch_size=4, steps=7, eval_data=path)
    assert [entry["step"] for entry in onnxfit.log if "eval_loss" in entry] == [3, 6, 7]
    assert all(entry["seconds"] > 0 for entry in onnxfit.log)
    logs = log_softmax(run_onnxruntime(tuned, held_out)["y"])
    assert onnxfit.log[-1]["eval_loss"] == pytest.approx(-logs[np.arange(10), held_out["labels"]].mean(), rel=1e-5)
    assert onnxfit.log[-1]["eval_accuracy"] == (logs.argmax(1) == held_out["labels"]).mean()


def test_progress_is_a_bar_only_on_a_terminal(onnxfit, rng):
    onnxfit.train(linear(rng), classified(rng), loss="cross-entropy", steps=3)
    assert "step 3/3  loss " in onnxfit.stderr
    assert "examples/s" in onnxfit.stderr
    assert "\x1b" not in onnxfit.stderr
    assert onnxfit.stdout == ""

    ours, theirs = pty.openpty()
    command = [BINARY, "train", "model.onnx", "--data=data.npz", "--out=tuned.onnx", "--loss=cross-entropy"]
    subprocess.run(command, cwd=onnxfit.folder, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True)
    os.close(theirs)
    assert "\r\x1b[K[####" in os.read(ours, 4096).decode()
    os.close(ours)
