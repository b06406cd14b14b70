"""Training the files that ONNX Runtime's quantisers write, and writing them back as they were."""

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import Refused, declare, make_model, node, run_onnxruntime, weights_of
from models import log_softmax
from quantised_models import convolutional, dense, fused_transformer, normal, quantised, recurrent
from replica_models import spreads

FORMS = [(net, form) for net in (dense, convolutional) for form in ("dynamic", "qdq", "operators")]
FORMS += [(recurrent, "dynamic"), (fused_transformer, "dynamic")]
RUN = {"loss": "cross-entropy", "lr": 0.01, "steps": 30, "threads": 1}


def loss_in_onnxruntime(model, data):
    logits = next(iter(run_onnxruntime(model, data, optimise=False).values()))
    return -log_softmax(logits)[range(len(logits)), data["labels"]].mean()


def assert_same_but_for_values(tuned, model):
    assert list(tuned.graph.node) == list(model.graph.node)
    assert list(tuned.opset_import) == list(model.opset_import)
    before, after = weights_of(model), weights_of(tuned)
    assert {name: (x.dtype, x.shape) for name, x in after.items()} == {n: (x.dtype, x.shape) for n, x in before.items()}
    assert all(np.array_equal(after[name], x) for name, x in before.items() if name.endswith(("scale", "zero_point")))


@pytest.mark.parametrize(("net", "form"), FORMS)
@pytest.mark.parametrize("per_channel", [False, True])
def test_every_weight_trains_and_the_file_computes_what_trained(onnxfit, rng, tmp_path, net, form, per_channel):
    model, data = net(rng)
    model = quantised(model, data, form, tmp_path, per_channel=per_channel)
    expected = run_onnxruntime(model, data, optimise=False)["y"]
    # An element that rounds the other way moves a few results by a level.
    assert np.mean(np.abs(onnxfit.run(model, data)["y"] - expected) < 1e-4) > 0.85

    tuned = onnxfit.train(model, data, **RUN, eval_data=onnxfit.data_file(data, "held.npz"), profile=True)
    assert onnxfit.oracle_calls() == 0
    assert_same_but_for_values(tuned, model)
    assert onnxfit.losses[0] == pytest.approx(loss_in_onnxruntime(model, data), 5e-3)
    assert onnxfit.log[-1]["eval_loss"] == pytest.approx(loss_in_onnxruntime(tuned, data), 0.02)
    assert onnxfit.losses[-1] < 0.9 * onnxfit.losses[0]
    for name, levels in weights_of(model).items():
        if name.endswith("_quantized"):
            assert not np.array_equal(weights_of(tuned)[name], levels), name
            assert levels.dtype != np.int8 or np.abs(weights_of(tuned)[name].astype(int)).max() <= 64


@pytest.mark.parametrize(("net", "form"), [(dense, "dynamic"), (convolutional, "operators")])
def test_what_the_runtimes_optimiser_saves_trains_too(onnxfit, rng, tmp_path, net, form):
    model, data = net(rng)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(quantised(model, data, form, tmp_path).SerializeToString(), options)
    fused = onnx.load(tmp_path / "fused.onnx")
    assert any(each.domain == "com.microsoft" for each in fused.graph.node)
    tuned = onnxfit.train(fused, data, **RUN)
    assert onnxfit.losses[0] == pytest.approx(loss_in_onnxruntime(fused, data), 5e-3)
    for each in fused.graph.node:
        if not each.name:
            each.ClearField("name")
    assert list(tuned.graph.node) == list(fused.graph.node)
    assert loss_in_onnxruntime(tuned, data) < 0.9 * onnxfit.losses[0]


@pytest.mark.parametrize(("net", "form"), [*FORMS[:3], FORMS[-1]])
def test_lora_and_a_head_leave_the_levels_alone(onnxfit, rng, tmp_path, net, form):
    model, data = net(rng)
    model = quantised(model, data, form, tmp_path, per_channel=True)
    data["labels"] %= 3
    held = onnxfit.data_file(data, "held.npz")
    tuned = onnxfit.train(model, data, **RUN, lora=2, head="classifier:3", eval_data=held)
    assert "replaces the model's last layer" in onnxfit.stderr
    onnx.checker.check_model(tuned)
    before, after = weights_of(model), weights_of(tuned)
    assert all(np.array_equal(before[name], after[name]) for name in before.keys() & after.keys())
    assert all(np.any(x != 0) for name, x in after.items() if name.endswith("lora_B"))
    assert loss_in_onnxruntime(tuned, data) == pytest.approx(onnxfit.log[-1]["eval_loss"], 0.02)
    if (net, form) == (dense, "dynamic"):
        assert [each.op_type for each in tuned.graph.node].count("MatMulInteger") == 2


@pytest.mark.parametrize("form", ["dynamic", "qdq"])
def test_replicas_round_as_one_does(onnxfit, rng, tmp_path, form):
    model, data = dense(rng)
    model = quantised(model, data, form, tmp_path)
    run = RUN | {"steps": 3}
    onnxfit.train(model, data, **run)
    losses = onnxfit.losses
    onnxfit.train(model, data, **run, **spreads([2], ["weights"], recompute="all")[0])
    np.testing.assert_allclose(onnxfit.losses, losses, rtol=1e-4)


def test_a_dynamic_range_couples_the_examples(onnxfit, rng, tmp_path):
    model, data = dense(rng)
    assert onnxfit.inspect(quantised(model, data, "dynamic", tmp_path))["signature"]["scores"]["independent"] is False
    assert onnxfit.inspect(quantised(model, data, "qdq", tmp_path))["signature"]["scores"]["independent"] is True


def test_rounded_probabilities_are_read_as_their_logits(onnxfit, rng, tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["z"]), node("Softmax", ["z"], ["y"])]
    model = make_model(nodes, [declare("x", ["n", 6])], [declare("y", ["n", 4])], {"w": normal(rng, 6, 4, scale=4)})
    data = {"x": normal(rng, 16, 6, scale=1), "labels": rng.integers(4, size=16)}
    expected = -log_softmax(data["x"] @ weights_of(model)["w"])[range(16), data["labels"]].mean()
    for form in ("qdq", "operators"):
        onnxfit.train(quantised(model, data, form, tmp_path), data, **RUN)
        assert onnxfit.losses[0] == pytest.approx(expected, 0.03)


def test_scales_never_train_and_pruned_levels_stay_zero(onnxfit, rng, tmp_path):
    model, data = dense(rng)
    pruned = weights_of(model)["w2"] * (rng.random((24, 16)) < 0.5).astype(np.float32)
    next(each for each in model.graph.initializer if each.name == "w2").CopyFrom(
        onnx.numpy_helper.from_array(pruned, "w2")
    )
    model = quantised(model, data, "qdq", tmp_path, per_channel=True)
    tuned = onnxfit.train(model, data, **RUN, train="*")
    assert_same_but_for_values(tuned, model)
    assert not weights_of(tuned)["w2_quantized"][pruned == 0].any()


def test_levels_without_a_known_scale_are_not_left_out_silently(onnxfit, rng):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("DynamicQuantizeLinear", ["h"], ["q", "s", "z"])]
    nodes += [
        node("MatMulInteger", ["q", "k", "z"], ["i"]),
        node("Cast", ["i"], ["f"], to=1),
        node("Mul", ["f", "s"], ["y"]),
    ]
    weights = {"w": normal(rng, 4, 5), "k": rng.integers(-3, 4, (5, 2), np.int8)}
    model = make_model(nodes, [declare("x", ["n", 4])], [declare("y", ["n", 2])], weights)
    data = {"x": normal(rng, 8, 4, scale=1), "labels": normal(rng, 8, 2)}
    with pytest.raises(Refused, match=r'"k" cannot train.*--freeze'):
        onnxfit.train(model, data, loss="mse")
    errors = 2 * (run_onnxruntime(model, data)["y"] - data["labels"]) / 16
    found = onnxfit.gradients(model, data, loss="mse", freeze="k")["w"]
    np.testing.assert_allclose(found, data["x"].T @ errors @ weights["k"].T, rtol=1e-4, atol=1e-5)
