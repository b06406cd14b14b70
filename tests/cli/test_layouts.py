"""Layouts change no result, and nothing outside a run sees them."""

import json

import numpy as np
import pytest
from harness import Refused, declare, make_model, node, weights_of
from models import floats
from replica_models import assert_same_run, assert_same_weights, spreads

RUN = {"loss": "mse", "steps": 3, "batch_size": 4, "lr": 0.01, "optimizer": "sgd", "momentum": 0.9}


@pytest.fixture
def subject(rng):
    """Blocked convolution weights, a table that is looked up by its columns, and a weight of two sliced parts."""
    sizes = {"first": (32, 16, 3, 3), "second": (32, 16, 1, 1), "table": (32, 7), "fused": (10, 32)}
    nodes = [
        node("Conv", ["x", "first"], ["wide"], pads=[1, 1, 1, 1], name="first"),
        node("Tanh", ["wide"], ["active"]),
        node("Conv", ["active", "second"], ["mixed"], group=2),
        node("ReduceMean", ["mixed"], ["pooled"], axes=[2, 3], keepdims=0),
        node("Gather", ["table", "ids"], ["columns"], axis=1, name="lookup"),
        node("Transpose", ["columns"], ["rows"]),
        node("Add", ["pooled", "rows"], ["hidden"]),
        node("Split", ["fused"], ["top", "bottom"]),
        node("Gemm", ["hidden", "top"], ["left"], transB=1),
        node("Gemm", ["features", "bottom"], ["right"], transB=1, name="right"),
        node("Mul", ["left", "right"], ["y"]),
    ]
    inputs = [declare("x", ["n", 16, 5, 5]), declare("ids", ["n"], np.int64), declare("features", ["n", 32])]
    model = make_model(nodes, inputs, [declare("y", ["n", 5])], {k: floats(rng, *s) / 5 for k, s in sizes.items()})
    arrays = {"x": floats(rng, 10, 16, 5, 5), "ids": rng.integers(7, size=10), "features": floats(rng, 10, 32)}
    return model, arrays | {"labels": floats(rng, 10, 5)}


def test_the_plan_names_each_winner_and_its_path(onnxfit, subject):
    plan = onnxfit.plan(*subject, **RUN)
    layouts = {each["tensor"]: each["parts"] for each in plan["layouts"]}
    assert layouts["first"][0]["creator"] == 'conv of Conv "first"'
    assert layouts["first"][0]["order"] != "0 1 2 3"
    assert [(part["order"], part["creator"]) for part in layouts["table"]] == [
        ("1 0", 'gather of "table" (Gather "lookup")')
    ]
    # Only the half that no backward product reads gains from a packing.
    assert layouts["fused"] == [
        {"region": "[5:10, 0:32]", "order": "1 0", "creator": 'matmul of Gemm "right"', "path": ["slice", "transpose"]},
        {"region": "[0:5, 0:32]", "order": "0 1", "creator": None, "path": []},
    ]
    copied = [
        sum(each["bytes"] for each in onnxfit.plan(*subject, **RUN, layouts=which)["copies"])
        for which in ("all", "activations", "none")
    ]
    assert copied[0] < copied[1] < copied[2]


@pytest.mark.parametrize(
    "optimizer", [{}, {"optimizer": "lamb", "momentum": [], "eps": 1e-3, "clip_norm": 0.1}], ids=["sgd", "lamb"]
)
def test_every_setting_matches_the_oracle_also_when_sharded(onnxfit, subject, optimizer):
    # The last batch is shorter, so a second executable shares the weights.
    each = [{"layouts": which} for which in ("all", "activations", "none")] + spreads([3]) + spreads([2], accumulate=2)
    each = [spread | {"device": "cpu"} for spread in each]
    assert_same_run(onnxfit, *subject, RUN | optimizer | {"device": "reference"}, each, tolerance=2e-5)


def test_a_checkpoint_is_in_logical_order(onnxfit, subject):
    folder = onnxfit.folder / "saved"
    unbroken = onnxfit.train(*subject, **RUN | {"steps": 6})
    tuned = weights_of(onnxfit.train(*subject, **RUN, **spreads([2], ["weights"])[0], checkpoint=folder))
    for name, value in tuned.items():
        saved = b""
        for path in sorted(folder.glob("*/*.safetensors")):
            contents = path.read_bytes()
            start = 8 + int.from_bytes(contents[:8], "little")
            piece = json.loads(contents[8:start]).get(name, {"data_offsets": [0, 0]})
            saved += contents[start:][slice(*piece["data_offsets"])]
        assert saved == value.tobytes()
    resumed = onnxfit.train(*subject, **RUN | {"steps": 6}, layouts="none", checkpoint=folder, resume=True)
    assert_same_weights(resumed, unbroken, 2e-5)


def test_an_unknown_setting(onnxfit, subject):
    with pytest.raises(Refused, match="--layouts must be all, activations or none"):
        onnxfit.train(*subject, **RUN, layouts="auto")
