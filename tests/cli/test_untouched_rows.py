"""The rows of a large table that no batch has looked up are passed by, and the update is still the dense one."""

import numpy as np
import pytest
from harness import weights_of
from models import floats
from sketches import sketch

ROWS = 9000


@pytest.fixture
def job(rng):
    text = "(int64[n,3] x) => (float[n,3,2] y) { e = Gather(table, x) y = MatMul(e, w) }"
    # Some rows come once, and must go on moving by their moments.
    data = {
        "x": rng.choice([0, 1, 70, 4000, 4001, ROWS - 1, *rng.integers(ROWS, size=9)], (12, 3)),
        "labels": floats(rng, 12, 3, 2),
    }
    return sketch(text, table=floats(rng, ROWS, 8), w=floats(rng, 8, 2)), data


RULES = [
    {},
    {"weight_decay": 0.1},
    {"weight_decay": 0.1, "padding_row": "table:5"},
    {"optimizer": "sgd", "momentum": 0.9},
]
RULES += [{"optimizer": name} for name in ("sgd", "adagrad", "rmsprop", "adadelta", "adamax")]
RULES += [{"optimizer": "adam", "weight_decay": 0.1}, {"accumulate": 2}, {"replicas": 2}, {"clip_norm": 0.1}]


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_the_update_is_that_of_a_dense_gradient(onnxfit, job, rule):
    model, data = job
    options = {"loss": "mse", "lr": 0.01, "batch_size": 2, "eps": 1e-3} | rule
    actual = weights_of(onnxfit.train(model, data, **options))["table"]
    # A second reader makes it an ordinary weight.
    text = """(int64[n,3] x) => (float[n,3,2] y) { e = Gather(table, x) z = MatMul(e, w)
      s = ReduceSum<keepdims=0>(table)
      o = Mul(s, zero) y = Add(z, o) }"""
    dense = sketch(text, **weights_of(model), zero=np.float32(0))
    np.testing.assert_allclose(actual, weights_of(onnxfit.train(dense, data, **options))["table"], atol=2e-6)


def test_a_resumed_run_knows_which_rows_still_move(onnxfit, job, tmp_path):
    options = {"loss": "mse", "lr": 0.01, "batch_size": 2}
    expected = onnxfit.train(*job, steps=6, **options)
    onnxfit.train(*job, steps=3, checkpoint=tmp_path / "run", **options)
    assert onnxfit.train(*job, steps=6, checkpoint=tmp_path / "run", resume=True, **options) == expected
