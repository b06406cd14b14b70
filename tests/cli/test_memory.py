"""Recomputation, chunked logits and --memory-limit. Resident sizes are the operating system's."""

import re

import numpy as np
import pytest
from harness import SANITIZED, Refused, declare, make_model, node, resident_bytes
from models import floats
from replica_models import EXACT, TEN_STEPS, assert_same_run, convnet, spreads, tagger


@pytest.fixture
def deep(rng):
    """Its activations take about 200 MB, and all else little."""
    if SANITIZED:
        pytest.skip("it measures memory")
    nodes, weights = [], {}
    for i in range(24):
        nodes += [node("MatMul", [f"x{i}", f"w{i}"], [f"z{i}"]), node("Tanh", [f"z{i}"], [f"x{i + 1}"])]
        weights[f"w{i}"] = floats(rng, 32, 32) / 5
    nodes.append(node("ReduceMean", ["x24"], ["y"], axes=[1], keepdims=0))
    model = make_model(nodes, [declare("x0", ["n", 16384, 32])], [declare("y", ["n", 32])], weights)
    return model, {"x0": floats(rng, 4, 16384, 32), "labels": floats(rng, 4, 32)}


@pytest.mark.parametrize("build", [tagger, convnet])
def test_recomputation_changes_nothing(onnxfit, build):
    each = [{"recompute": "cheap"}, {"recompute": "all"}, *spreads([3], ["none", "weights"], recompute="all")]
    assert_same_run(onnxfit, *build(), TEN_STEPS | EXACT | {"recompute": "none"}, each)


def test_the_plan_predicts_the_resident_size(onnxfit, deep):
    planned = onnxfit.plan(*deep, loss="mse")["memory"]["total"]
    assert resident_bytes(onnxfit, *deep, loss="mse") == pytest.approx(planned, rel=0.1)


def test_a_limit_is_kept_and_changes_nothing(onnxfit, deep):
    options = {"loss": "mse", "optimizer": "sgd", "lr": 0.1}
    assert_same_run(onnxfit, *deep, options, [{"memory_limit": "0.12 GB"}], tolerance=1e-5)
    assert "this run uses --accumulate 4 --recompute cheap" in onnxfit.stderr
    assert resident_bytes(onnxfit, *deep, **options, memory_limit="120M") < 120e6


def test_a_limit_that_is_too_low_names_one_that_works(onnxfit, deep):
    with pytest.raises(Refused, match=r"least that would do is .* with --accumulate 4 --recompute all") as refusal:
        onnxfit.train(*deep, loss="mse", memory_limit="20MiB")
    least = re.search(r"is (\d+)MB", str(refusal.value))[1]
    assert resident_bytes(onnxfit, *deep, loss="mse", memory_limit=f"{least}MB") < int(least) * 1e6


def test_a_model_that_couples_its_examples_is_never_micro_batched(onnxfit, deep):
    plan = onnxfit.plan(*deep, loss="output:y", memory_limit="150MB")
    assert (plan["accumulate"], plan["recompute"]) == (1, "all")


@pytest.mark.parametrize("size", ["lots", "4 parsecs", "-1GB", "0", "nan", "GB", "1iB"])
def test_a_size_that_is_none(onnxfit, size):
    with pytest.raises(Refused, match="--memory-limit must be a size"):
        onnxfit.train(*tagger(), **TEN_STEPS, memory_limit=size)


@pytest.mark.parametrize("spread", [{}, {"replicas": 2, "shard": "weights"}], ids=str)
def test_a_language_models_logits_never_exist_whole(onnxfit, rng, spread):
    words, tokens = 8000, 2048
    nodes = [
        node("Gather", ["table", "input_ids"], ["hidden"]),
        node("Transpose", ["table"], ["projection"]),
        node("MatMul", ["hidden", "projection"], ["logits"]),
    ]
    table = floats(rng, words, 4)
    inputs, outputs = [declare("input_ids", ["n", tokens], np.int64)], [declare("logits", ["n", tokens, words])]
    model, ids = make_model(nodes, inputs, outputs, {"table": table}), rng.integers(words, size=(2, tokens))
    memory = onnxfit.plan(model, {"input_ids": ids}, loss="next-token", **spread)["memory"]
    assert memory["activations"] < 0.3 * tokens * words * 4

    gradient = onnxfit.gradients(model, {"input_ids": ids}, loss="next-token", **spread)["table"]
    read, wanted = ids[:, :-1].ravel(), ids[:, 1:].ravel()
    errors = np.exp(table[read] @ table.T)
    errors /= errors.sum(1, keepdims=True)
    assert onnxfit.losses[0] == pytest.approx(-np.log(errors[range(len(read)), wanted]).mean(), rel=1e-5)
    errors[range(len(read)), wanted] -= 1
    expected = errors.T @ table[read]
    np.add.at(expected, read, errors @ table)
    np.testing.assert_allclose(gradient, expected / len(read), atol=1e-6)
