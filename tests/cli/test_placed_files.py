"""Files that split themselves, with ai.graphcore's AllReduce and its annotations."""

import itertools

import numpy as np
import pytest
from harness import Refused, declare, make_model, node
from replica_models import EXACT, assert_same_run
from test_collectives import DOMAINS, MAX, OPERATOR, REDUCTIONS

RNG = np.random.default_rng(0)


def all_reduce(inputs, outputs, **attributes):
    return node("AllReduce", inputs, outputs, domain="ai.graphcore", **{"ipus": range(len(inputs))} | attributes)


def three_devices(**attributes):
    """Each device's tensor is x times a weight of its own. The loss weighs the results by the array `c`."""
    weights = {f"w{i}": RNG.normal(size=4) for i in range(3)}
    nodes = [
        *(node("Mul", ["x", name], [f"x{i}"]) for i, name in enumerate(weights)),
        all_reduce(["x0", "x1", "x2"], ["y0", "y1", "y2"], **attributes),
        node("Concat", ["y0", "y1", "y2"], ["y"], axis=1),
        node("Mul", ["y", "c"], ["terms"]),
        node("ReduceSum", ["terms"], ["loss"], keepdims=0),
    ]
    inputs = [declare("x", [1, 4], np.float64), declare("c", [1, 12], np.float64)]
    outputs = [declare("y", [1, 12], np.float64), declare("loss", [], np.float64)]
    arrays = {"x": RNG.normal(size=(1, 4)), "c": RNG.normal(size=(1, 12))}
    return make_model(nodes, inputs, outputs, weights, domains=DOMAINS), arrays, np.stack(list(weights.values()))


@pytest.mark.parametrize(("same_inputs", "same_gradients"), list(itertools.product([0, 1], repeat=2)))
def test_each_flag_skips_one_sum(onnxfit, same_inputs, same_gradients):
    model, arrays, w = three_devices(identicalInputs=same_inputs, identicalGradInputs=same_gradients)
    x, dy = arrays["x"] * w, arrays["c"].reshape(3, 4)
    y = x if same_inputs else np.tile(x.sum(0), (3, 1))
    np.testing.assert_allclose(onnxfit.run(model, arrays, **EXACT)["y"].reshape(3, 4), y)
    dx = dy if same_gradients else np.tile(dy.sum(0), (3, 1))
    gradients = onnxfit.gradients(model, arrays, loss="output:loss", **EXACT)
    np.testing.assert_allclose([gradients[f"w{i}"] for i in range(3)], dx * arrays["x"])


@pytest.mark.parametrize("operator", range(1, len(REDUCTIONS)))
def test_other_operators_run_forward(onnxfit, operator):
    model, arrays, w = three_devices(**{OPERATOR: operator})
    arrays["x"][0, 0] = 0
    expected = np.tile(REDUCTIONS[operator](arrays["x"] * w, 0), 3)
    np.testing.assert_allclose(onnxfit.run(model, arrays, **EXACT)["y"][0], expected)


def test_refusals(onnxfit):
    with pytest.raises(Refused, match=r'AllReduce "y0".*"max" has no gradient'):
        onnxfit.gradients(*three_devices(**{OPERATOR: MAX})[:2], loss="output:loss", **EXACT)
    with pytest.raises(Refused, match="names 2 devices for 3 inputs"):
        onnxfit.run(*three_devices(ipus=[0, 1])[:2], **EXACT)


def annotated(attribute):
    """An MLP whose halves are on devices 0 and 1, after a layer on device 1, where no balance would put it."""
    sizes = {"first": (6, 6), "up0": (6, 5), "up1": (6, 5), "down0": (5, 3), "down1": (5, 3)}
    nodes = [
        node("MatMul", ["x", "first"], ["h"], **{attribute: 1}),
        all_reduce(["h", "h"], ["h0", "h1"], identicalInputs=1, identicalGradInputs=1),
    ]
    for i in (0, 1):
        nodes += [
            node("MatMul", [f"h{i}", f"up{i}"], [f"wide{i}"], **{attribute: i}),
            node("Tanh", [f"wide{i}"], [f"active{i}"], **{attribute: i}),
            node("MatMul", [f"active{i}", f"down{i}"], [f"part{i}"], **{attribute: i}),
        ]
    nodes.append(all_reduce(["part0", "part1"], ["y", "unused"]))
    weights = {name: RNG.normal(size=shape) for name, shape in sizes.items()}
    model = make_model(
        nodes, [declare("x", ["n", 6], np.float64)], [declare("y", ["n", 3], np.float64)], weights, domains=DOMAINS
    )
    return model, {"x": RNG.normal(size=(8, 6)), "labels": RNG.normal(size=(8, 3))}


@pytest.mark.parametrize(
    ("attribute", "flag"),
    [("__ipu_number", "tensor_parallel"), ("__ipu_number", "pipeline"), ("__pipeline_stage", "pipeline")],
)
def test_annotations_place_the_weights(onnxfit, attribute, flag):
    subject, common = annotated(attribute), EXACT | {"loss": "mse", "steps": 5, "lr": 0.02, "clip_norm": 0.1}
    assert_same_run(onnxfit, *subject, common, [{flag: 2}, {flag: 2, "replicas": 2}])
    stages = {each["tensor"]: each["stage"] for each in onnxfit.plan(*subject, **common, **{flag: 2})["placements"]}
    assert stages == {"first": 1, "up0": 0, "down0": 0, "up1": 1, "down1": 1}
    with pytest.raises(Refused, match=f"by {attribute}. Use --pipeline 2"):
        onnxfit.plan(*subject, **common, **{flag: 3})
