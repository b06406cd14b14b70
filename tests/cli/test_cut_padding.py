"""Batches are cut to their longest sequence, but only where that cannot change the result."""

import json

import numpy as np
import pytest
from harness import declare, make_model, node, weights_of
from models import floats, log_softmax
from onnx import TensorProto

WIDTH, WORDS, TOKENS = 6, 11, 37
RUN = {"optimizer": "sgd", "lr": 0.1, "batch_size": 4, "epochs": 2, "no_shuffle": True}
KEPT = "depends on the padding"

ATTENTION = [
    node("Einsum", ["x", "x"], ["scores"], equation="nqd,nkd->nqk"),
    node("Transpose", ["is_token"], ["is_key"], perm=[0, 2, 1]),
    node("Where", ["is_key", "scores", "lowest"], ["masked_scores"]),
    node("Softmax", ["masked_scores"], ["shares"]),
    node("MatMul", ["shares", "x"], ["mixed"]),
]


def over_channels(kind, source, *weights, outputs=("filtered",), **attributes):
    return [
        node("Transpose", [source], ["channels"], perm=[0, 2, 1]),
        node(kind, ["channels", *weights], outputs, **attributes),
        node("Transpose", ["filtered"], ["change"], perm=[0, 2, 1]),
        node("Add", ["x", "change"], ["mixed"]),
    ]


SEES_PADDING = {
    "plain mean": [node("ReduceMean", ["x"], ["mean"], axes=[1]), node("Add", ["x", "mean"], ["mixed"])],
    "convolution": over_channels("Conv", "x", "kernel", pads=[2, 2]),
    "convolution that starts at zero": over_channels("Conv", "x", "zero_kernel", pads=[2, 2]),
    "masked mean over the padded length": [
        node("Where", ["is_token", "x", "zero"], ["kept"]),
        node("ReduceMean", ["kept"], ["mean"], axes=[1]),
        node("Add", ["x", "mean"], ["mixed"]),
    ],
    "bias after the mask": [
        node("Where", ["is_token", "x", "zero"], ["kept"]),
        node("Add", ["kept", "bias"], ["shifted"]),
        *over_channels("Conv", "shifted", "kernel", pads=[2, 2]),
    ],
    "batch norm": over_channels(
        "BatchNormalization", "x", "scale", "bias", "mu", "sigma", outputs=["filtered", "m", "v"], training_mode=1
    ),
    "reshape to a fixed length": [node("Reshape", ["x", "fixed_shape"], ["mixed"])],
}


def tagger(rng, mixing=ATTENTION, tokens="tokens", rows=WORDS):
    """Logits for each token, from embeddings that the nodes of `mixing` turn from "x" into "mixed"."""
    nodes = [
        node("Gather", ["table", "input_ids"], ["x"]),
        node("Unsqueeze", ["attention_mask", "last"], ["mask_column"]),
        node("Cast", ["mask_column"], ["is_token"], to=TensorProto.BOOL),
        *mixing,
        node("Tanh", ["mixed"], ["hidden"]),
        node("MatMul", ["hidden", "out"], ["y"]),
    ]
    stored = {
        "table": floats(rng, rows, WIDTH),
        "out": floats(rng, WIDTH, WORDS),
        "kernel": floats(rng, WIDTH, WIDTH, 5) / 4,
        "zero_kernel": np.zeros((WIDTH, WIDTH, 5), np.float32),
        **{name: floats(rng, WIDTH) ** 2 for name in ("scale", "mu", "sigma")},
        "bias": np.zeros(WIDTH, np.float32),
        "zero": np.float32(0),
        "lowest": np.float32(-3e38),
        "last": np.array([2]),
        "fixed_shape": np.array([-1, TOKENS, WIDTH]),
    }
    used = {name: value for name, value in stored.items() if any(name in each.input for each in nodes)}
    inputs = [declare(name, ["n", tokens], np.int64) for name in ("input_ids", "attention_mask")]
    return make_model(nodes, inputs, [declare("y", ["n", tokens, WORDS])], used)


def padded(rng):
    """Batches of four are 8, 24 and 16 tokens long."""
    mask = np.arange(TOKENS) < np.array([3, 8, 2, 5, 4, 20, 9, 1, 16, 7, 2])[:, None]
    ids = rng.integers(1, WORDS, size=mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "labels": np.where(mask, ids, -100)}


def lengths_run(onnxfit, model, data, **options):
    """Trains with and without --keep-padding, expects the same, and returns the lengths that the first computed."""
    options = RUN | {"loss": "cross-entropy"} | options
    expected = weights_of(onnxfit.train(model, data, keep_padding=True, **options))
    losses = onnxfit.losses
    actual = weights_of(onnxfit.train(model, data, trace=onnxfit.folder / "trace.json", **options))
    np.testing.assert_allclose(onnxfit.losses, losses, rtol=1e-5)
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, atol=1e-5)
    events = json.loads((onnxfit.folder / "trace.json").read_text())["traceEvents"]
    lookups = [event["args"]["shapes"] for event in events if event["name"] == "gather"]
    return {json.loads(shapes.split(" -> ")[1])[1] for shapes in lookups}


@pytest.mark.parametrize(
    "options", [{}, {"accumulate": 3}, {"replicas": 3, "shard": "weights", "shard_min_elements": 1}]
)
def test_a_masked_model_is_cut_to_each_steps_bucket(onnxfit, rng, options):
    assert lengths_run(onnxfit, tagger(rng), padded(rng), **options) == {8, 16, 24}
    assert KEPT not in onnxfit.stderr


def test_a_long_table_accumulates_the_rows_of_any_length(onnxfit, rng):
    assert lengths_run(onnxfit, tagger(rng, rows=20000), padded(rng), accumulate=2) == {8, 16, 24}


def test_a_head_that_pools_under_the_mask(onnxfit, rng):
    data = padded(rng) | {"labels": rng.integers(3, size=11)}
    options = {"loss": "cross-entropy", "head": "classifier:3", "model_output": "hidden"}
    assert lengths_run(onnxfit, tagger(rng), data, eval_data=onnxfit.folder / "data.npz", **options) == {8, 16, 24}


def test_labels_alone_show_the_lengths_to_a_model_without_a_mask(onnxfit, rng):
    assert lengths_run(onnxfit, tagger(rng, [node("Neg", ["x"], ["mixed"])]), padded(rng)) == {8, 16, 24}


@pytest.mark.parametrize("mixing", SEES_PADDING)
def test_a_model_that_sees_the_padding_keeps_it(onnxfit, rng, mixing):
    assert lengths_run(onnxfit, tagger(rng, SEES_PADDING[mixing]), padded(rng)) == {TOKENS}
    assert KEPT in onnxfit.stderr


def test_a_regression_for_each_token_leaves_out_the_padding(onnxfit, rng):
    data = padded(rng) | {"labels": floats(rng, 11, TOKENS, WORDS)}
    assert lengths_run(onnxfit, tagger(rng), data, loss="mse") == {8, 16, 24}


def test_a_fixed_axis_is_not_cut(onnxfit, rng):
    assert lengths_run(onnxfit, tagger(rng, tokens=TOKENS), padded(rng)) == {TOKENS}


def test_an_odd_example_keeps_its_batch_whole(onnxfit, rng):
    data = padded(rng)
    data["attention_mask"][0, 30] = 1
    data["attention_mask"][4] = 0
    data["labels"][4] = -100
    assert lengths_run(onnxfit, tagger(rng), data) == {16, TOKENS}


@pytest.mark.parametrize("options", [{"accumulate": 4}, {"replicas": 2}])
def test_dropout_does_not_depend_on_how_the_step_is_divided(onnxfit, rng, options):
    model, data = tagger(rng), padded(rng)
    onnxfit.train(model, data, loss="cross-entropy", dropout=0.3, **RUN)
    expected = onnxfit.losses
    assert KEPT not in onnxfit.stderr
    onnxfit.train(model, data, loss="cross-entropy", dropout=0.3, **RUN, **options)
    np.testing.assert_allclose(onnxfit.losses, expected, rtol=1e-5)


def test_plan_shows_the_padded_length(onnxfit, rng):
    model, data = tagger(rng), padded(rng)
    options = {"loss": "cross-entropy", "batch_size": 4}
    cut, kept = (onnxfit.plan(model, data, **options, **flag)["memory"] for flag in ({}, {"keep_padding": True}))
    assert cut["activations"] == kept["activations"]


@pytest.mark.parametrize("options", [{}, {"keep_padding": True}, {"replicas": 2}])
def test_a_cut_evaluation_is_the_mean_over_the_labels_that_count(onnxfit, rng, options):
    model, data = tagger(rng), padded(rng)
    logs = log_softmax(onnxfit.run(model, data)["y"])
    losses = -np.take_along_axis(logs, data["input_ids"][..., None], 2)
    expected = losses[data["attention_mask"] == 1].mean()
    actual = onnxfit.eval(model, data, loss="cross-entropy", batch_size=4, **options)["loss"]
    assert actual == pytest.approx(expected, rel=1e-5)
