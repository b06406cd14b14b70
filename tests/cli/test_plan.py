import math

import numpy as np
import pytest
from harness import declare, make_model, node

WIDTH, LAYERS = 256, 12
LAYER_BYTES = 4 * WIDTH * WIDTH
PARAMETERS = LAYERS * (WIDTH * WIDTH + WIDTH)


@pytest.fixture
def plan(onnxfit, rng):
    nodes, weights = [], {}
    for i in range(LAYERS):
        nodes += [node("Gemm", [f"x{i}", f"w{i}", f"b{i}"], [f"z{i}"]), node("Tanh", [f"z{i}"], [f"x{i + 1}"])]
        weights |= {f"w{i}": rng.normal(size=(WIDTH, WIDTH)), f"b{i}": rng.normal(size=WIDTH)}
    weights = {name: value.astype(np.float32) for name, value in weights.items()}
    model = make_model(nodes, [declare("x0", ["n", WIDTH])], [declare(f"x{LAYERS}", ["n", WIDTH])], weights)
    arrays = {"x0": np.zeros((16, WIDTH), np.float32), "labels": np.zeros(16, np.int64)}
    return lambda **options: onnxfit.plan(model, arrays, loss="cross-entropy", **options)


def issued(plan, kind=None):
    return sum(each["per_step"] for each in plan["collectives"] if kind in (None, each["kind"]))


@pytest.mark.parametrize("replicas", [2, 4, 8])
@pytest.mark.parametrize(("level", "whole"), [("none", 16), ("optimizer", 8), ("gradients", 4), ("weights", 0)])
def test_state_per_rank_is_what_zero_promises(plan, replicas, level, whole):
    memory = plan(replicas=replicas, shard=level, accumulate=2)["memory"]
    expected = PARAMETERS * (whole + (16 - whole) / replicas)
    assert memory["weights"] + memory["gradients"] + memory["optimizer"] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("level", ["none", "optimizer", "gradients", "weights"])
def test_only_a_few_buckets_are_held_at_once(plan, level):
    memory = plan(replicas=4, shard=level, bucket_mb=0.26)["memory"]
    assert memory["gradients"] == 0
    assert memory["activations"] + memory["in_transit"] < 6 * LAYER_BYTES + plan()["memory"]["activations"]


@pytest.mark.parametrize("extras", [{}, {"optimizer": "lamb", "clip_norm": 1}], ids=str)
def test_two_collectives_for_each_bucket_and_at_most_four_more(plan, extras):
    planned = plan(replicas=4, shard="gradients", bucket_mb=1, **extras)
    buckets = math.ceil(LAYERS * LAYER_BYTES / 2**20)
    assert issued(planned, "reduce_scatter") == issued(planned, "all_gather") == buckets
    assert issued(planned, "all_reduce") <= 4
    assert sum(each["bytes"] for each in planned["collectives"]) == pytest.approx(8 * PARAMETERS, rel=0.01)


def test_lambs_norms_travel_together(plan):
    adamw, lamb = (plan(replicas=4, shard="gradients", optimizer=name)["collectives"] for name in ("adamw", "lamb"))
    assert [(each["tensors"], each["bytes"]) for each in lamb if each not in adamw] == [(2 * LAYERS, 8 * LAYERS)]


@pytest.mark.parametrize("level", ["none", "optimizer"])
def test_accumulation_communicates_once(plan, level):
    assert issued(plan(replicas=2, shard=level, accumulate=8)) <= issued(plan(replicas=2, shard=level))


def test_sharded_weights_are_gathered_for_each_pass(plan):
    # The first layer's input needs no gradient, so the backward pass does not read its weight.
    assert issued(plan(replicas=2, shard="weights", bucket_mb=0), "all_gather") == 2 * LAYERS - 1


def test_any_number_of_replicas_and_nothing_written(plan, onnxfit):
    assert plan(replicas=4096, shard="weights")["memory"]["weights"] == LAYERS * (LAYER_BYTES / 4096 + 4 * WIDTH)
    assert plan(out=onnxfit.folder / "out.onnx", checkpoint=onnxfit.folder / "saved")["collectives"] == []
    assert sorted(path.name for path in onnxfit.folder.iterdir()) == ["data.npz", "model.onnx"]
    text = onnxfit(
        "plan", onnxfit.folder / "model.onnx", data=onnxfit.folder / "data.npz", loss="cross-entropy", replicas=2
    )
    assert "Memory per rank" in text
    assert "all_reduce (add)" in text


@pytest.mark.parametrize(
    ("replicas", "kind", "messages"), [(4, "auto", 3), (4, "library", 2), (512, "auto", 9), (512, "direct", 511)]
)
def test_messages_are_counted(onnxfit, rng, replicas, kind, messages):
    weights = {"w": rng.normal(size=(4, 1024)).astype(np.float32)}
    model = make_model(
        [node("MatMul", ["x", "w"], ["y"])], [declare("x", ["n", 4])], [declare("y", ["n", 1024])], weights
    )
    data = {"x": np.ones((512, 4), np.float32), "labels": np.zeros(512, int)}
    options = {"loss": "cross-entropy", "batch_size": 512, "replicas": replicas, "collectives": kind}
    gradient = max(onnxfit.plan(model, data, **options)["collectives"], key=lambda each: each["bytes"])
    # An all-reduce scatters, and then gathers.
    assert (gradient["kind"], gradient["messages_sent"]) == ("all_reduce", 2 * messages)
    assert gradient["bytes_sent"] == 2 * gradient["bytes"] * (replicas - 1) // replicas
