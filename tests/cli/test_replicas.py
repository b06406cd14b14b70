"""Replicas and shards give the result of one replica, which other tests compare with NumPy and PyTorch."""

import itertools

import numpy as np
import pytest
from harness import Refused, declare, make_model, node, run_onnxruntime
from models import classified, linear
from replica_models import (
    EXACT,
    EXAMPLES,
    LEVELS,
    OPTIMIZERS,
    TEN_STEPS,
    assert_same_run,
    convnet,
    mostly_exhaustive,
    spreads,
    tagger,
)

CASES = list(itertools.product(OPTIMIZERS, [{}, {"clip_norm": 0.05}], [1, 3]))


@pytest.mark.parametrize(("optimizer", "clipping", "accumulate"), mostly_exhaustive(CASES), ids=str)
def test_ten_steps_match_one_replica(onnxfit, optimizer, clipping, accumulate):
    common = TEN_STEPS | EXACT | OPTIMIZERS[optimizer] | clipping
    assert_same_run(onnxfit, *tagger(), common, spreads([1, 2, 3, 4, 8], accumulate=accumulate))
    assert not clipping or max(entry["gradient_norm"] for entry in onnxfit.log) > clipping["clip_norm"]


@pytest.mark.parametrize("build", [tagger, convnet])
def test_the_float32_kernels_match_one_replica(onnxfit, build):
    common = TEN_STEPS | OPTIMIZERS["sgd"] | {"steps": 4, "clip_norm": 0.05}
    assert_same_run(onnxfit, *build(np.float32), common, spreads([2, 3, 8]), tolerance=1e-5)


@pytest.mark.parametrize("optimizer", ["adamw", "lamb"])
def test_the_float32_optimizers_match_one_replica(onnxfit, optimizer):
    common = TEN_STEPS | OPTIMIZERS[optimizer] | {"steps": 2, "eps": 1e-3}
    assert_same_run(onnxfit, *tagger(np.float32), common, spreads([3], accumulate=2) + spreads([4]), tolerance=1e-5)


def test_shard_groups_and_tensors_that_stay_whole(onnxfit):
    common = TEN_STEPS | EXACT | OPTIMIZERS["lamb"] | {"clip_norm": 0.05}
    groups = [{"replicas": 4, "shard_group": 2}, {"replicas": 6, "shard_group": 3}, {"replicas": 2, "shard_group": 1}]
    mixed = [group | {"shard": level, "shard_min_elements": 20} for group in groups for level in LEVELS[1:]]
    assert_same_run(onnxfit, *tagger(), common, mixed + [spread | {"accumulate": 2} for spread in mixed])


@pytest.mark.parametrize("level", LEVELS)
def test_merging_changes_no_bit(onnxfit, level):
    common = TEN_STEPS | OPTIMIZERS["lamb"] | spreads([3], [level])[0]
    assert_same_run(onnxfit, *tagger(np.float32), common, [{"bucket_mb": 0}, {"bucket_mb": 0.0003}], tolerance=0)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_batch_norm_and_dropout_are_those_of_the_whole_batch(onnxfit, accumulate):
    common = TEN_STEPS | EXACT | {"accumulate": accumulate}
    assert_same_run(onnxfit, *convnet(), common, spreads([2, 3, 8], ["none", "weights"]))


@pytest.mark.parametrize(("build", "size"), [(tagger, 1), (convnet, 4)])
def test_a_fixed_batch_size(onnxfit, build, size):
    model, arrays = build(batch=size)
    if build is tagger:
        model.graph.node.append(node("Dropout", ["y"], ["dropped"]))
        model.graph.output[0].name = "dropped"
    assert_same_run(onnxfit, model, arrays, TEN_STEPS | EXACT, spreads([2, 3], ["none", "gradients", "weights"]))


def test_padding_rows_and_frozen_weights(onnxfit):
    common = TEN_STEPS | EXACT | OPTIMIZERS["lamb"] | {"padding_row": "table:2", "freeze": "up"}
    assert_same_run(onnxfit, *tagger(), common, spreads([3]))


MIXERS = {
    "similarities": [node("Transpose", ["h"], ["t"]), node("MatMul", ["h", "t"], ["s"]), node("Softmax", ["s"], ["y"])],
    "softmax over the batch": [node("Softmax", ["h"], ["y"], axis=0)],
    "running sum": [node("CumSum", ["h", "zero"], ["y"])],
    "largest": [node("ReduceMax", ["h"], ["top"], axes=[0]), node("Mul", ["h", "top"], ["y"])],
    "two batches": [node("Concat", ["h", "x"], ["both"], axis=0), node("Sin", ["both"], ["y"])],
    "batch on axis 1": [node("Transpose", ["h"], ["t"]), node("Flatten", ["t"], ["y"], axis=0)],
}


@pytest.mark.parametrize("mixer", MIXERS)
def test_a_loss_that_mixes_examples(onnxfit, rng, mixer):
    nodes = [node("MatMul", ["x", "w"], ["h"]), *MIXERS[mixer], node("Cos", ["y"], ["terms"])]
    nodes += [node("ReduceMean", ["terms"], ["loss"], keepdims=0)]
    weights = {"w": rng.normal(size=(4, 4)) / 3, "zero": np.array(0)}
    model = make_model(nodes, [declare("x", ["n", 4], np.float64)], [declare("loss", [], np.float64)], weights)
    common = TEN_STEPS | EXACT | {"loss": "output:loss"}
    assert_same_run(onnxfit, model, {"x": rng.normal(size=(EXAMPLES, 4))}, common, spreads([2, 4], ["none", "weights"]))


@pytest.mark.parametrize("batch", ["n", 1, 4])
def test_eval_and_run(onnxfit, batch):
    model, arrays = tagger(np.float32, batch)
    assert onnxfit.eval(model, arrays, loss="cross-entropy", replicas=3, batch_size=7) == pytest.approx(
        onnxfit.eval(model, arrays, loss="cross-entropy"), rel=1e-5
    )
    expected = onnxfit.run(tagger(np.float32)[0], arrays)["y"]
    np.testing.assert_allclose(onnxfit.run(model, arrays, replicas=3, batch_size=7)["y"], expected, atol=1e-5)


def test_a_head_and_held_out_data(onnxfit, rng):
    arrays = classified(rng, EXAMPLES)
    options = {"head": "classifier:3", "eval_data": onnxfit.data_file(arrays, "held.npz"), "batch_size": 10}
    tuned = onnxfit.train(linear(rng), arrays, **options, **spreads([3], ["weights"])[0])
    right = run_onnxruntime(tuned, arrays)["logits"].argmax(1) == arrays["labels"]
    assert onnxfit.log[-1]["eval_accuracy"] == pytest.approx(right.mean())
    assert onnxfit.stderr.count("Training") == 1


def test_a_fault_on_one_replica_stops_all_with_one_message(onnxfit):
    # The index is computed, so only the replica that gets the example can find it.
    model, arrays = tagger(np.float32)
    model.graph.node.insert(0, node("Neg", ["input_ids"], ["negated"]))
    model.graph.node[1].input[1] = "negated"
    arrays["input_ids"][19, 1] = 14
    with pytest.raises(Refused, match="index -14") as refusal:
        onnxfit.train(model, arrays, **TEN_STEPS, **spreads([3], ["weights"])[0])
    assert str(refusal.value).count("error:") == 1
    assert not (onnxfit.folder / "tuned.onnx").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": 0}, "--replicas must be from 1"),
        ({"replicas": 6, "shard_group": 4}, "--shard-group 4 does not divide the 6 replicas.*Try 6"),
        ({"shard": "all"}, "--shard must be none, optimizer, gradients or weights"),
        ({"bucket_mb": -1}, "--bucket-mb must be"),
        ({"shard_min_elements": -1}, "--shard-min-elements must"),
    ],
)
def test_impossible_options(onnxfit, options, message):
    with pytest.raises(Refused, match=message):
        onnxfit.train(*tagger(), **TEN_STEPS, **options)
