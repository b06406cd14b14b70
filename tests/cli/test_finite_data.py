"""Infinities and NaN in the data are found before step 1, unless the graph deals with them."""

import numpy as np
import pytest
from harness import Refused, declare, make_model, node
from models import classified, floats, linear

TRAIN = {"loss": "cross-entropy", "no_shuffle": True, "batch_size": 4}


def with_flaw(arrays, value):
    arrays["x"][-1, 2] = value
    return arrays


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "-infinity")])
def test_the_example_is_named(onnxfit, rng, tmp_path, value, name):
    with pytest.raises(Refused, match=rf'data\.npz: array "x", example 999: it holds {name}\. .*--skip-nonfinite'):
        onnxfit.train(linear(rng), with_flaw(classified(rng, 1000), value), **TRAIN)
    assert not (tmp_path / "log.jsonl").exists()


def test_skipping_excuses_only_the_training_data(onnxfit, rng):
    flawed = onnxfit.data_file(with_flaw(classified(rng), np.nan), "flawed.npz")
    onnxfit.train(linear(rng), flawed, **TRAIN, skip_nonfinite=True)
    assert "example 9: it holds NaN. Every batch that has one will be skipped." in onnxfit.stderr
    assert [loss is None for loss in onnxfit.losses] == [False, False, True]
    with pytest.raises(Refused, match=r'^error: .*flawed\.npz: array "x", example 9: it holds NaN'):
        onnxfit.train(linear(rng), classified(rng), **TRAIN, skip_nonfinite=True, eval_data=flawed)


def test_an_array_that_nothing_reads_is_not_checked(onnxfit, rng):
    onnxfit.train(linear(rng), classified(rng) | {"notes": np.full(10, np.nan)}, **TRAIN)


def cleaning(rng, nodes):
    """`nodes` make "clean" of the input. The activation after the product is a Where too, but comes too late."""
    nodes = [*nodes, node("MatMul", ["clean", "w"], ["z"]), node("LeakyRelu", ["z"], ["y"])]
    weights = {"w": floats(rng, 4, 3), "zero": np.float32(0), "one": np.float32(1), "used": np.arange(4) != 2}
    return make_model(nodes, [declare("x", ["n", 4])], [declare("y", ["n", 3])], weights)


CLEANERS = {
    "IsNaN": [node("IsNaN", ["x"], ["missing"]), node("Where", ["missing", "zero", "x"], ["clean"])],
    "Where": [node("Where", ["used", "x", "zero"], ["clean"])],
    "Clip": [node("Clip", ["x", "zero", "one"], ["clean"])],
    "Softmax": [node("Softmax", ["x"], ["clean"])],
    "Mul": [node("Mul", ["x", "one"], ["clean"])],
}


@pytest.mark.parametrize(
    ("cleaner", "value"), [("IsNaN", np.nan), ("Where", np.nan), ("Clip", np.inf), ("Softmax", -np.inf)]
)
def test_what_the_graph_deals_with_trains(onnxfit, rng, cleaner, value):
    onnxfit.train(cleaning(rng, CLEANERS[cleaner]), with_flaw(classified(rng), value), **TRAIN)
    assert np.isfinite(onnxfit.losses).all()


@pytest.mark.parametrize(("cleaner", "value"), [("Mul", np.nan), ("Clip", np.nan), ("Softmax", np.inf)])
def test_what_passes_through_is_refused(onnxfit, rng, cleaner, value):
    with pytest.raises(Refused, match="example 9: it holds"):
        onnxfit.train(cleaning(rng, CLEANERS[cleaner]), with_flaw(classified(rng), value), **TRAIN)
