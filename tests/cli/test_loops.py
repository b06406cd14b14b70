"""Loops that stay loops."""

import numpy as np
import pytest
from harness import declare, make_model, node, run_onnxruntime
from models import floats
from replica_models import spreads

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def tagger(rng, op, width=24):
    nodes = [node("Transpose", ["x"], ["t"], perm=[1, 0, 2])]
    nodes += [node(op, ["t", "w", "r", "b"], ["all"], hidden_size=width, direction="bidirectional")]
    nodes += [node("ReduceMean", ["all"], ["m"], axes=[1], keepdims=0), node("Transpose", ["m"], ["y"], perm=[1, 0, 2])]
    rows = GATES[op] * width
    weights = {"w": floats(rng, 2, rows, 5), "r": floats(rng, 2, rows, width) / width, "b": floats(rng, 2, 2 * rows)}
    return make_model(nodes, [declare("x", ["n", "t", 5])], [declare("y", ["n", "t", width])], weights)


def sequences(rng, count, length, width=24):
    return {"x": floats(rng, count, length, 5), "labels": floats(rng, count, length, width)}


@pytest.mark.parametrize("op", GATES)
def test_threads_replicas_and_recomputation_give_the_oracles_gradients(onnxfit, rng, op):
    model, data = tagger(rng, op, 64), sequences(rng, 13, 9, 64)
    np.testing.assert_allclose(onnxfit.run(model, data)["y"], run_onnxruntime(model, {"x": data["x"]})["y"], atol=1e-5)
    expected = onnxfit.gradients(model, data, loss="mse", device="reference")
    for options in [{"threads": 1}, {"threads": 3, "recompute": "all"}, {"accumulate": 2}, *spreads([3], ["weights"])]:
        found = onnxfit.gradients(model, data, loss="mse", profile=True, **options)
        assert onnxfit.oracle_calls() == 0
        for name, gradient in expected.items():
            np.testing.assert_allclose(found[name], gradient, atol=1e-4 * np.abs(gradient).max(), err_msg=str(options))
    for name, gradient in onnxfit.gradients(model, data, loss="mse", precision="int16").items():
        assert np.linalg.norm(gradient - expected[name]) < 0.005 * np.linalg.norm(expected[name])


def test_the_program_does_not_grow_with_the_length(onnxfit, rng, monkeypatch):
    sizes = []
    for length in (20, 5000):
        monkeypatch.setenv("ONNXFIT_DUMP", str(folder := onnxfit.folder / str(length)))
        folder.mkdir()
        onnxfit.train(tagger(rng, "LSTM"), sequences(rng, 2, length), loss="mse", threads=1)
        sizes.append(max(path.read_text().count("\n") for path in folder.glob("*.ir")))
    assert sizes[1] < 1.1 * sizes[0]
