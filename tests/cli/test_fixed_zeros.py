"""The zeros of pruned matrices, and those with which a converter pads a bias."""

import numpy as np
import pytest
import safetensors.numpy
from harness import declare, make_model, node, run_onnxruntime, weights_of
from models import floats
from onnx import numpy_helper
from replica_models import EXACT, OPTIMIZERS, TEN_STEPS, assert_same_run, spreads
from split_models import decoder

RULES = ["sgd", "adam", "adamw", "lamb", "adamax", "adagrad", "rmsprop", "adadelta"]


def two_of_four(w):
    groups = w.reshape(-1, 4)
    return np.where(abs(groups).argsort(1).argsort(1) < 2, 0, groups).reshape(w.shape)


def layer(w, operator="MatMul"):
    nodes = [node(operator, ["x", "w"] if operator != "Gather" else ["w", "x"], ["y"])]
    return make_model(
        nodes, [declare("x", ["n", w.shape[0]])], [declare("y", ["n", w.shape[-1]])], {"w": np.float32(w)}
    )


def regression(rng, w):
    return {"x": floats(rng, 8, w.shape[0]), "labels": floats(rng, 8, w.shape[1])}


def mse_gradient(w, data):
    return data["x"].T @ (data["x"] @ w - data["labels"]) * 2 / data["labels"].size


def is_pruned(onnxfit, w, operator="MatMul"):
    return "pruned" in onnxfit.inspect(layer(w, operator))["tensors"][0]["reason"]


def test_what_counts_as_pruned(onnxfit, rng):
    w = floats(rng, 64, 48)
    scattered_rows = w * (rng.random((64, 1)) < 0.7)
    step = abs(w).max(0) / 127
    for pruned in [w * (abs(w) > 0.05), w * (abs(w) > 2), two_of_four(w), np.round(two_of_four(w) / step) * step]:
        assert is_pruned(onnxfit, pruned)
    assert is_pruned(onnxfit, scattered_rows)
    assert is_pruned(onnxfit, two_of_four(floats(rng, 8, 4, 3, 3)), "Conv")
    assert not is_pruned(onnxfit, scattered_rows, "Gather")
    widened, underflowed = np.pad(w, ((0, 32), (0, 0))), w.copy()
    underflowed[::20] *= 1e-16 * np.eye(4, 48)
    for other in [
        w,
        0 * w,
        np.eye(48),
        widened,
        underflowed,
        np.round(w / step / 16) * step,
        np.sign(w) * (abs(w) > 1),
    ]:
        assert not is_pruned(onnxfit, other)


def test_the_step_and_the_clipped_norm_leave_the_zeros_out(onnxfit, rng):
    w = two_of_four(floats(rng, 32, 16))
    data, options = regression(rng, w), {"loss": "mse", "optimizer": "sgd", "lr": 0.5, "clip_norm": 0.1}
    for gradient, more in [(mse_gradient(w, data) * (w != 0), {}), (mse_gradient(w, data), {"train_zeros": "w"})]:
        tuned = weights_of(onnxfit.train(layer(w), data, **options, **more))["w"]
        norm = np.linalg.norm(gradient)
        assert onnxfit.log[0]["gradient_norm"] == pytest.approx(norm, rel=1e-5)
        np.testing.assert_allclose(tuned, w - 0.05 * gradient / norm, atol=1e-6)


@pytest.mark.parametrize("rule", RULES)
def test_every_optimizer_steps_as_with_a_mask_in_the_graph(onnxfit, rng, rule):
    w = two_of_four(floats(rng, 32, 48))
    masked = layer(w)
    masked.graph.node.insert(0, node("Where", ["kept", "w", "zero"], ["used"]))
    masked.graph.node[1].input[1] = "used"
    masked.graph.initializer.extend(
        [numpy_helper.from_array(w != 0, "kept"), numpy_helper.from_array(np.float32(0), "zero")]
    )
    data, options = regression(rng, w), {"loss": "mse", "optimizer": rule, "lr": 0.01, "weight_decay": 0.1, "steps": 4}
    tuned = weights_of(onnxfit.train(layer(w), data, **options))["w"]
    np.testing.assert_array_equal(tuned == w, w == 0)
    np.testing.assert_allclose(
        tuned, weights_of(onnxfit.train(masked, data, **options, train_zeros="*"))["w"], atol=1e-6
    )


def pruned_decoder(dtype=np.float64, **form):
    model, data = decoder(dtype, layers=1, **form)
    for tensor in model.graph.initializer:
        if len(tensor.dims) == 2 and not tensor.name.startswith("constant"):
            tensor.CopyFrom(numpy_helper.from_array(two_of_four(numpy_helper.to_array(tensor)), tensor.name))
    return model, data


def assert_same_zeros(tuned, model):
    for name, before in weights_of(model).items():
        np.testing.assert_array_equal(weights_of(tuned)[name] == 0, before == 0, err_msg=name)


@pytest.mark.parametrize(
    "more", [{}, {"lora": 2, "lora_target": ["*q_proj*", "*v_proj*", "*.up"]}], ids=["full", "lora"]
)
def test_no_plan_fills_them(onnxfit, more):
    model, data = pruned_decoder(fused=True, tied=False, groups=2)
    common = TEN_STEPS | EXACT | OPTIMIZERS["lamb"] | {"loss": "next-token", "steps": 3, "clip_norm": 0.05} | more
    plans = [*spreads([3], accumulate=2), {"tensor_parallel": 2}, {"pipeline": 2, "recompute": "all"}]
    assert_same_run(onnxfit, model, data, common, plans)
    assert_same_zeros(onnxfit.train(model, data, **common), model)


@pytest.mark.parametrize("more", [{}, {"sparse_updates": True}, {"precision": "bf16"}, {"replicas": 2}], ids=str)
def test_nor_do_lists_of_rows_or_the_cpus_layouts(onnxfit, more):
    model, data = pruned_decoder(np.float32, tied=False)
    tuned = onnxfit.train(model, data, loss="next-token", batch_size=2, steps=3, weight_decay=0.1, **more)
    assert_same_zeros(tuned, model)
    assert (weights_of(tuned)["table"] != weights_of(model)["table"]).any()


def test_lora_trains_and_merges_a_masked_change(onnxfit, rng, tmp_path):
    w, adapter = two_of_four(floats(rng, 32, 16)), tmp_path / "adapter.safetensors"
    data, options = regression(rng, w), {"loss": "mse", "optimizer": "sgd", "lr": 0.5, "lora": 2, "lora_alpha": 3}
    for name, kept, more in [("w.pruned", w != 0, {}), ("w", 1, {"train_zeros": "w"})]:
        tuned = onnxfit.train(layer(w), data, **options, **more, adapter_out=adapter)
        a, b = (safetensors.numpy.load_file(adapter)[f"{name}.lora_{factor}"] for factor in "AB")
        np.testing.assert_allclose(b, -0.5 * 1.5 * (mse_gradient(w, data) * kept).T @ a.T, atol=1e-6)
        np.testing.assert_allclose(weights_of(tuned)["w"], w + 1.5 * (b @ a).T * kept, atol=1e-6)
        assert tuned.graph.node == layer(w).graph.node
        applied = onnxfit.run(layer(w), data, adapter=adapter)["y"]
        np.testing.assert_allclose(applied, run_onnxruntime(tuned, data)["y"], atol=1e-5)


def recurrent(rng, operator, bias, **attributes):
    directions, rows = len(bias), bias.shape[1] // 2
    direction = "bidirectional" if directions == 2 else "forward"
    nodes = [
        node("Transpose", ["x"], ["t"], perm=[1, 0, 2]),
        node(operator, ["t", "W", "R", "B"], ["y"], hidden_size=2, direction=direction, **attributes),
    ]
    weights = {"W": floats(rng, directions, rows, 3), "R": floats(rng, directions, rows, 2), "B": np.float32(bias)}
    return make_model(nodes, [declare("x", ["n", 4, 3])], [declare("y", None)], weights)


@pytest.mark.parametrize(
    ("operator", "attributes", "bias", "moves"),
    [
        ("LSTM", {}, "0100 0000", "1111 0000"),  # Keras's new layer
        ("LSTM", {}, "1111 0100", "1111 1111"),
        ("RNN", {}, "0 0", "1 0"),
        ("GRU", {}, "111 000", "111 000"),
        ("GRU", {"linear_before_reset": 1}, "111 001", "111 001"),
        ("GRU", {"linear_before_reset": 1}, "000 000", "111 111"),
    ],
)
@pytest.mark.parametrize("directions", [1, 2])
def test_the_padding_of_a_bias(onnxfit, rng, operator, attributes, bias, moves, directions):
    """A digit stands for one gate's bias."""
    bias, moves = (
        np.tile(np.repeat([int(d) for d in text.replace(" ", "")], 2), (directions, 1)) for text in (bias, moves)
    )
    model, data = recurrent(rng, operator, bias, **attributes), {"x": floats(rng, 5, 4, 3)}
    whole = onnxfit.gradients(model, data, loss="output:y", train_zeros="B")["B"]
    assert whole.all()
    np.testing.assert_allclose(onnxfit.gradients(model, data, loss="output:y")["B"], whole * moves, atol=1e-7)
    model.producer_name = "pytorch"
    np.testing.assert_array_equal(onnxfit.gradients(model, data, loss="output:y")["B"], whole)


def test_a_padded_bias_in_shards(onnxfit, rng):
    model = recurrent(rng, "LSTM", np.pad(floats(rng, 2, 8), ((0, 0), (0, 8))))
    options = {"loss": "output:y", "weight_decay": 0.1, "steps": 2, "lr": 0.01}
    assert_same_run(onnxfit, model, {"x": floats(rng, 6, 4, 3)}, options, spreads([3]), tolerance=1e-5)
