"""`--padding-row`."""

import numpy as np
import pytest
from harness import Refused, declare, make_model, node, weights_of
from models import floats

TABLE = "onnx::Gather_1"
IDS = {"ids": np.array([0, 0, 1, 2, 2, 4])}


def lookup(table):
    nodes = [node("Gather", [TABLE, "ids"], ["rows"]), node("Add", ["rows", "shift"], ["y"])]
    weights = {TABLE: table, "shift": np.array([0.5, 2, 3], np.float32)}
    return make_model(nodes, [declare("ids", ["n"], np.int64)], [declare("y", ["n", 3])], weights)


def tuned_table(onnxfit, table, **options):
    return weights_of(onnxfit.train(lookup(table), IDS, loss="output:y", train=TABLE, lr=0.1, **options))[TABLE]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("options", [{"optimizer": "sgd", "momentum": 0.9}, {"optimizer": "adamw"}])
def test_only_the_rows_named_stay_fixed(onnxfit, rng, options, accumulate):
    table, options = floats(rng, 5, 3), {"steps": 3, "weight_decay": 0.1, "accumulate": accumulate, **options}
    free = tuned_table(onnxfit, table, **options)
    padded = tuned_table(onnxfit, table, padding_row=[f"{TABLE}:0", "*Gather*:-1"], **options)
    assert (free != table).all()
    np.testing.assert_array_equal(padded[[0, 4]], table[[0, 4]])
    np.testing.assert_allclose(padded[1:4], free[1:4], atol=1e-6)


def test_the_row_does_not_count_towards_clipping(onnxfit, rng):
    table = floats(rng, 5, 3)
    gradient = np.array([[0], [1], [2], [0], [1]]) * np.ones(3) / 18
    tuned = tuned_table(onnxfit, table, padding_row=f"{TABLE}:0", optimizer="sgd", clip_norm=0.1)
    np.testing.assert_allclose(tuned, table - 0.1 * gradient * 0.1 / np.linalg.norm(gradient), atol=1e-6)


def test_the_row_does_not_count_towards_lambs_step(onnxfit, rng):
    table = floats(rng, 5, 3)
    direction = np.array([[0], [1], [1], [0], [1]]) + 0.5 * table
    direction[0] = 0
    tuned = tuned_table(onnxfit, table, padding_row=f"{TABLE}:0", optimizer="lamb", weight_decay=0.5)
    trust = np.linalg.norm(table) / np.linalg.norm(direction)
    np.testing.assert_allclose(tuned, table - 0.1 * trust * direction, atol=1e-5)
    np.testing.assert_array_equal(tuned[0], table[0])


def test_a_tied_table_keeps_the_row_in_both_copies(onnxfit, rng):
    table = floats(rng, 5, 3)
    nodes = [node("Gather", ["table", "ids"], ["rows"]), node("MatMul", ["rows", "val_7"], ["y"])]
    model = make_model(
        nodes, [declare("ids", ["n"], np.int64)], [declare("y", None)], {"table": table, "val_7": table.T}
    )
    tuned = weights_of(onnxfit.train(model, IDS, loss="cross-entropy", labels="ids", lr=0.1, padding_row="table:2"))
    np.testing.assert_array_equal((tuned["table"] == table).all(axis=1), np.arange(5) == 2)
    np.testing.assert_array_equal(tuned["val_7"], tuned["table"].T)


@pytest.mark.parametrize(
    ("request_text", "message"),
    [
        ("nothing*:0", r'--padding-row "nothing\*" matches no tensor'),
        ("shift:0", r'"shift" has shape \[3\], so it is not a table'),
        ("*Gather*:5", "index 5 is outside the 5 rows"),
        ("*Gather*:-6", "index -6 is outside the 5 rows"),
        *((text, "must be GLOB:INDEX") for text in (TABLE, "table", "table:", "table:1.5", "table:" + "9" * 30)),
    ],
)
def test_refusals(onnxfit, rng, request_text, message):
    with pytest.raises(Refused, match=message):
        tuned_table(onnxfit, floats(rng, 5, 3), padding_row=request_text)
