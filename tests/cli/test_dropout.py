"""`--dropout`. Gradients on one example reveal the mask, from which NumPy works out the rest."""

import re

import numpy as np
import onnx
import pytest
from harness import Refused, declare, make_model, node, run_onnxruntime, weights_of
from models import classified, encoder, floats, linear, log_softmax, texts
from onnx import helper

WIDTH = 400
MICROSOFT = {"domain": "com.microsoft", "num_heads": 1}


def added(onnxfit):
    """The notice's counts: on attention weights, on residual branches, and before the head."""
    counts = re.search(r"(\d+) on attention weights, (\d+) on residual branches, (\d+) before", onnxfit.stderr)
    return tuple(map(int, counts.groups()))


def mask_in(gradient, ratio):
    kept = gradient != 0
    assert abs(kept.mean() - (1 - ratio)) < 4 * np.sqrt(ratio * (1 - ratio) / kept.size)
    return kept / (1 - ratio)


def transformer(rng, guard=False, dropouts=False):
    """One block on 3 tokens of width 4, and a last layer of 3 classes."""
    passing = "Dropout" if dropouts else "Identity"
    guarding = [node("IsNaN", ["soft"], ["nan"]), node("Where", ["nan", "zero", "soft"], ["guarded"])]
    nodes = [
        node("MatMul", ["x", "query"], ["q"]),
        node("Transpose", ["x"], ["k"], perm=[0, 2, 1]),
        node("MatMul", ["q", "k"], ["scores"]),
        node("Softmax", ["scores"], ["soft"]),
        *(guarding if guard else [node("Cast", ["soft"], ["guarded"], to=1)]),
        node(passing, ["guarded"], ["attention"]),
        node("MatMul", ["attention", "x"], ["mixed"]),
        node("MatMul", ["mixed", "out"], ["projected"]),
        node("Add", ["bias", "projected"], ["biased"]),
        node(passing, ["biased"], ["branch"]),
        node("Add", ["x", "branch"], ["sum"]),
        node("ReduceMean", ["sum"], ["pooled"], axes=[1], keepdims=0),
        node(passing, ["pooled"], ["features"]),
        node("Gemm", ["features", "last"], ["y"]),
    ]
    weights = {"query": floats(rng, 4, 4), "out": floats(rng, 4, 4), "bias": floats(rng, 4), "last": floats(rng, 4, 3)}
    weights["zero"] = np.float32(0)
    return make_model(nodes, [declare("x", ["n", 3, 4])], [declare("y", ["n", 3])], weights)


def sequences(rng):
    return {"x": floats(rng, 12, 3, 4), "labels": rng.integers(3, size=12)}


def test_before_the_last_layer(onnxfit, rng):
    x, w = floats(rng, 1, WIDTH), floats(rng, WIDTH, 1)
    model = make_model(
        [node("MatMul", ["x", "w"], ["y"])], [declare("x", ["n", WIDTH])], [declare("y", None)], {"w": w}
    )
    gradient = onnxfit.gradients(model, {"x": x}, loss="output:y", dropout=0.25)["w"].T
    dropped = x * mask_in(gradient, 0.25)
    np.testing.assert_allclose(gradient, dropped, rtol=1e-4)
    assert onnxfit.losses == pytest.approx([(dropped @ w).item()], rel=1e-4)
    assert added(onnxfit) == (0, 0, 1)


def test_on_attention_weights(onnxfit, rng):
    nodes = [
        node("Softmax", ["scores"], ["attention"]),
        node("Add", ["v", "shift"], ["values"]),
        node("MatMul", ["attention", "values"], ["y"]),
    ]
    inputs = [declare("scores", ["n", 1, WIDTH]), declare("v", ["n", WIDTH, 1])]
    model = make_model(nodes, inputs, [declare("y", None)], {"shift": floats(rng, WIDTH, 1)})
    data = {"scores": floats(rng, 1, 1, WIDTH), "v": floats(rng, 1, WIDTH, 1)}
    gradient = onnxfit.gradients(model, data, loss="output:y", dropout=0.5, train="shift")["shift"].ravel()
    np.testing.assert_allclose(gradient, np.exp(log_softmax(data["scores"].ravel())) * mask_in(gradient, 0.5), 1e-4)
    assert added(onnxfit) == (1, 0, 0)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("Attention", ["x", "x", "x"], {"q_num_heads": 1, "kv_num_heads": 1}),
        ("Attention", ["x", "x", "x"], {"q_num_heads": 1, "kv_num_heads": 1, "softcap": 2.0}),
        ("Attention", ["x", "qkv", "bias"], MICROSOFT),
        ("MultiHeadAttention", ["x", "x", "x"], MICROSOFT),
        ("GroupQueryAttention", ["x", "x", "x", "", "", "last", "total"], MICROSOFT | {"kv_num_heads": 1}),
    ],
)
def test_inside_fused_attention(onnxfit, rng, operator, inputs, attributes):
    """The values are an identity matrix, so the result is the attention weights."""
    size = 32
    weights = {"qkv": np.tile(np.eye(size, dtype=np.float32), 3), "bias": np.zeros(3 * size, np.float32)}
    weights |= {"last": np.int32([size - 1]), "total": np.int32(size), "probe": floats(rng, size, size)}
    outputs = ["a", "k", "v"] if operator == "GroupQueryAttention" else ["a"]
    nodes = [node(operator, inputs, outputs, **attributes), node("Mul", ["a", "probe"], ["y"])]
    declared = [declare("x", [1, size, size])], [declare("y", None), declare("a", None)]
    model, data = make_model(nodes, *declared, weights, 23, {"com.microsoft": 1}), {"x": weights["qkv"][None, :, :size]}
    plain, held_out = run_onnxruntime(model, data), onnxfit.data_file(data, "held_out.npz")
    dropped = onnxfit.gradients(model, data, loss="output:y", dropout=0.25, train="probe", eval_data=held_out)["probe"]
    assert added(onnxfit) == (1, 0, 0)
    seen = plain["a"][0] > 0
    np.testing.assert_allclose(dropped[seen] * size**2, plain["a"][0][seen] * mask_in(dropped[seen], 0.25), atol=1e-5)
    tuned = onnx.load(onnxfit.folder / "tuned.onnx")
    assert tuned.graph.node == model.graph.node
    assert onnxfit.log[-1]["eval_loss"] == pytest.approx(run_onnxruntime(tuned, data)["y"].mean(), abs=1e-6)


def test_on_a_residual_branch_after_its_bias_and_not_on_the_skip(onnxfit, rng):
    x, w, b = floats(rng, 1, WIDTH), floats(rng, WIDTH, WIDTH), floats(rng, WIDTH)
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Add", ["p", "b"], ["f"]), node("Add", ["f", "x"], ["y"])]
    model = make_model(nodes, [declare("x", ["n", WIDTH])], [declare("y", None)], {"w": w, "b": b})
    gradient = onnxfit.gradients(model, {"x": x}, loss="output:y", dropout=0.25)["b"]
    mask = mask_in(gradient, 0.25)
    np.testing.assert_allclose(gradient, mask / WIDTH, rtol=1e-4)
    assert onnxfit.losses == pytest.approx([np.mean(x + (x @ w + b) * mask)], abs=1e-4)
    assert added(onnxfit) == (0, 1, 0)


def test_on_a_branch_whose_bias_is_fused_into_the_norm(onnxfit, rng):
    x, w, b, scale = floats(rng, 1, 1, WIDTH), floats(rng, WIDTH, WIDTH), floats(rng, WIDTH), floats(rng, WIDTH)
    nodes = [
        node("MatMul", ["x", "w"], ["p"]),
        node("SkipLayerNormalization", ["p", "x", "scale", "", "b"], ["y"], domain="com.microsoft"),
    ]
    inputs, weights = [declare("x", ["n", 1, WIDTH])], {"w": w, "b": b, "scale": scale}
    model = make_model(nodes, inputs, [declare("y", None)], weights, domains={"com.microsoft": 1})
    mask = mask_in(onnxfit.gradients(model, {"x": x}, loss="output:y", dropout=0.25)["b"], 0.25)
    total = x + (x @ w + b) * mask
    assert onnxfit.losses == pytest.approx([np.mean((total - total.mean()) / total.std() * scale)], abs=1e-5)


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Conv", ["x", "filter"], ["f"]), node("Add", ["f", "x"], ["y"])],
        [node("Conv", ["x", "filter"], ["c"]), node("MatMul", ["c", "w"], ["f"]), node("Add", ["f", "x"], ["y"])],
        [node("MatMul", ["x", "w"], ["f"]), node("Tanh", ["x"], ["g"]), node("Add", ["f", "g"], ["y"])],
        [node("Softmax", ["x"], ["s"]), node("MatMul", ["s", "w"], ["f"]), node("Tanh", ["f"], ["y"])],
    ],
    ids=["convolutional block", "convolution then linear", "parallel branches", "softmax into a layer"],
)
def test_not_elsewhere(onnxfit, rng, nodes):
    weights = {"filter": floats(rng, 3, 3, 1), "w": floats(rng, 4, 4)}
    model, data = make_model(nodes, [declare("x", ["n", 3, 4])], [declare("y", None)], weights), sequences(rng)
    onnxfit.train(model, data, loss="output:y", dropout=0.5)
    assert added(onnxfit) == (0, 0, 0)
    assert onnxfit.losses == pytest.approx([run_onnxruntime(model, data)["y"].mean()], abs=1e-5)


def test_before_a_new_head(onnxfit, rng):
    onnxfit.train(encoder(rng), texts(rng), head="classifier:3", dropout=0.1)
    assert added(onnxfit) == (0, 0, 1)


@pytest.mark.parametrize("guard", [False, True])
def test_never_in_evaluation_or_in_the_written_file(onnxfit, rng, guard):
    model, data = transformer(rng, guard), sequences(rng)
    held_out = onnxfit.data_file(data, "held_out.npz")
    tuned = onnxfit.train(model, data, loss="cross-entropy", dropout=0.5, eval_data=held_out)
    assert added(onnxfit) == (1, 1, 1)
    assert tuned.graph.node == model.graph.node
    expected = -log_softmax(run_onnxruntime(tuned, data)["y"])[np.arange(12), data["labels"]].mean()
    assert onnxfit.log[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_existing_nodes_keep_their_places(onnxfit, rng):
    model, data = transformer(rng, dropouts=True), sequences(rng)
    plain = onnxfit.train(model, data, loss="cross-entropy")
    assert onnxfit.train(model, data, loss="cross-entropy", dropout=0.1) == plain
    assert added(onnxfit) == (0, 0, 0)
    assert "3 with a Dropout node already" in onnxfit.stderr


def test_inside_functions(onnxfit, rng):
    model = transformer(rng)
    names = ["x", "query", "out", "bias", "last"]
    model.functions.append(helper.make_function("local", "Net", names, ["y"], model.graph.node, model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    del model.graph.node[:]
    model.graph.node.append(node("Net", names, ["y"], domain="local"))
    tuned = onnxfit.train(model, sequences(rng), loss="cross-entropy", dropout=0.1)
    assert added(onnxfit) == (1, 1, 1)
    assert (tuned.functions, tuned.graph.node) == (model.functions, model.graph.node)


def test_masks_follow_the_seed_and_not_the_micro_batches(onnxfit, rng):
    model, data = transformer(rng), sequences(rng)
    options = {"loss": "cross-entropy", "dropout": 0.3, "optimizer": "sgd", "lr": 0.01, "steps": 3, "no_shuffle": True}
    whole = weights_of(onnxfit.train(model, data, **options))
    split = weights_of(onnxfit.train(model, data, accumulate=5, **options))
    for name, value in whole.items():
        np.testing.assert_allclose(split[name], value, atol=1e-5)
    assert not np.allclose(weights_of(onnxfit.train(model, data, seed=1, **options))["last"], whole["last"])


@pytest.mark.parametrize("ratio", [-0.1, 1, "nan"])
def test_a_ratio_out_of_range_is_refused(onnxfit, rng, ratio):
    with pytest.raises(Refused, match="--dropout must be at least 0 and below 1"):
        onnxfit.train(linear(rng), classified(rng), loss="cross-entropy", dropout=ratio)
