"""A decoder layer with grouped queries, whose mask is computed in the ways that exporters write."""

import numpy as np
import pytest
from harness import declare, make_model, node, run_onnxruntime
from models import floats

VOCABULARY, HEADS, GROUPS, DEPTH = 11, 4, 2, 8
LOWEST = np.finfo(np.float32).min


def ranges():
    return [
        node("Unsqueeze", ["positions", "axis1"], ["rows"]),
        node("LessOrEqual", ["positions", "rows"], ["causal"]),
        node("And", ["causal", "unpadded"], ["visible"]),
    ]


def added(fill):
    return [*ranges(), node("Where", ["visible", "zero", fill], ["mask"]), node("Add", ["scores", "mask"], ["masked"])]


def filled():
    return [*ranges(), node("Where", ["visible", "scores", "large"], ["masked"])]


def assigned():
    """A triangle, into which the padding is written by `mask[:, :, :, :length] = ...`."""
    nodes = [
        node("Concat", ["batch", "axis1", "length", "length"], ["extent"], axis=0),
        node("Expand", ["lowest", "extent"], ["full"]),
        node("Trilu", ["full", "one"], ["triangle"]),
        node("Where", ["unpadded", "triangle", "lowest"], ["padded"]),
    ]
    for axis in range(4):
        nodes += [
            node("Constant", [], [f"at{axis}"], value_int=axis),
            node("Constant", [], [f"along{axis}"], value_ints=[-1] + [1] * (3 - axis)),
            node("Gather", ["extent", f"at{axis}"], [f"size{axis}"]),
            node("Range", ["origin", f"size{axis}", "one"], [f"range{axis}"]),
            node("Reshape", [f"range{axis}", f"along{axis}"], [f"line{axis}"]),
            node("Expand", [f"line{axis}", "extent"], [f"grid{axis}"]),
            node("Unsqueeze", [f"grid{axis}", "last"], [f"index{axis}"]),
        ]
    return [
        *nodes,
        node("Concat", [f"index{axis}" for axis in range(4)], ["indices"], axis=-1),
        node("ScatterND", ["triangle", "indices", "padded"], ["mask"]),
        node("Add", ["scores", "mask"], ["masked"]),
    ]


MASKS = {"infinite": added("infinite"), "lowest": added("lowest"), "filled": filled(), "assigned": assigned()}


def decoder(rng, masking):
    nodes = [
        node("Shape", ["input_ids"], ["batch"], end=1),
        node("Shape", ["input_ids"], ["length"], start=1),
        node("Squeeze", ["length"], ["count"]),
        node("Range", ["origin", "count", "one"], ["positions"]),
        node("Cast", ["attention_mask"], ["flags"], to=9),
        node("Unsqueeze", ["flags", "middle"], ["unpadded"]),
        node("Gather", ["table", "input_ids"], ["x"]),
    ]
    for name in "qkv":
        nodes += [
            node("MatMul", ["x", f"w{name}"], [f"{name}_flat"]),
            node("Reshape", [f"{name}_flat", "split"], [f"{name}_split"]),
            node("Transpose", [f"{name}_split"], [name], perm=[0, 2, 1, 3]),
        ]
    nodes.append(node("Concat", ["batch", "all_heads", "length", "last"], ["head_shape"], axis=0))
    for name in "kv":
        nodes += [
            node("Unsqueeze", [name, "axis2"], [f"{name}_single"]),
            node("Expand", [f"{name}_single", "repeats"], [f"{name}_repeated"]),
            node("Reshape", [f"{name}_repeated", "head_shape"], [f"{name}_heads"]),
        ]
    nodes += [
        node("Transpose", ["k_heads"], ["keys"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q", "keys"], ["scores"]),
        *masking,
        node("Softmax", ["masked"], ["soft"]),
        node("IsNaN", ["soft"], ["nan"]),
        node("Where", ["nan", "zero", "soft"], ["weights"]),
        node("MatMul", ["weights", "v_heads"], ["mixed"]),
        node("Transpose", ["mixed"], ["by_token"], perm=[0, 2, 1, 3]),
        node("Reshape", ["by_token", "merged"], ["features"]),
        node("MatMul", ["features", "out"], ["logits"]),
    ]
    shapes = {"table": (VOCABULARY, 6), "wq": (6, HEADS * DEPTH), "out": (HEADS * DEPTH, VOCABULARY)}
    shapes |= dict.fromkeys(["wk", "wv"], (6, GROUPS * DEPTH))
    stored = {name: floats(rng, *shape) / 2 for name, shape in shapes.items()}
    fills = {"zero": 0, "large": -1e9, "lowest": LOWEST, "infinite": -np.inf}
    stored |= {name: np.float32(fill) for name, fill in fills.items()}
    stored |= {"origin": 0, "one": 1, "axis1": [1], "axis2": [2], "last": [-1], "middle": [1, 2], "all_heads": [HEADS]}
    stored |= {"split": [0, 0, -1, DEPTH], "merged": [0, 0, -1], "repeats": [HEADS // GROUPS, 1, 1]}
    inputs = [declare(name, ["n", "tokens"], np.int64) for name in ("input_ids", "attention_mask")]
    return make_model(nodes, inputs, [declare("logits", ["n", "tokens", VOCABULARY])], stored)


def texts(rng, length, padding=(0, 0, 0)):
    """Padding is on the left, where it leaves the first queries nothing to see."""
    ids = rng.integers(VOCABULARY, size=(len(padding), length))
    mask = np.arange(length) >= np.array(padding)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "labels": ids}


@pytest.mark.parametrize("mask", MASKS)
def test_outputs_equal_onnx_runtimes_also_in_rows_that_see_nothing(onnxfit, rng, mask):
    model, data = decoder(rng, MASKS[mask]), texts(rng, 320, padding=(0, 7, 300))
    np.testing.assert_allclose(onnxfit.run(model, data)["logits"], run_onnxruntime(model, data)["logits"], atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"replicas": 2}, {"accumulate": 2}, {"recompute": "all"}], ids=str)
@pytest.mark.parametrize("mask", ["lowest", "filled"])
def test_dropout_draws_what_the_unfused_graph_draws(onnxfit, rng, mask, options):
    model, data = decoder(rng, MASKS[mask]), texts(rng, 21, padding=(0, 3, 9))
    expected = onnxfit.gradients(model, data, loss="next-token", dropout=0.3, device="reference")
    gradients = onnxfit.gradients(model, data, loss="next-token", dropout=0.3, **options)
    for name in ("table", "wq", "wk", "wv", "out"):
        np.testing.assert_allclose(gradients[name], expected[name], atol=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"dropout": 0.1, "replicas": 2}, {"dropout": 0.1, "recompute": "all"}], ids=str
)
@pytest.mark.parametrize("mask", MASKS)
def test_memory_grows_linearly_with_the_length(onnxfit, rng, mask, options):
    model = decoder(rng, MASKS[mask])
    short, long = (
        onnxfit.plan(model, texts(rng, length), loss="next-token", **options)["memory"]["activations"]
        for length in (1024, 8192)
    )
    assert long <= 8.1 * short
