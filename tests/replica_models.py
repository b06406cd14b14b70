"""Models that are awkward to spread over replicas, in float64 unless asked otherwise, and a way to compare runs."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import declare, make_model, mpirun, node, weights_of

EXAMPLES = 23
EXACT = {"device": "reference"}
LEVELS = ["none", "optimizer", "gradients", "weights"]
# 23 examples make batches of 10, 10 and 3, so some replicas have fewer examples than others, or none.
TEN_STEPS = {"loss": "cross-entropy", "steps": 10, "batch_size": 10, "no_shuffle": True, "lr": 0.02}
OPTIMIZERS = {
    "sgd": {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.01},
    "adamw": {"optimizer": "adamw", "weight_decay": 0.1},
    "lamb": {"optimizer": "lamb", "weight_decay": 0.1},
}


def spreads(counts, levels=LEVELS, **options):
    return [{"replicas": n, "shard": level, "shard_min_elements": 0, **options} for n in counts for level in levels]


def launch_for(spread):
    return mpirun(spread.get("replicas", 1) * spread.get("tensor_parallel", 1) * spread.get("pipeline", 1))


def tagger(dtype=np.float64, batch="n"):
    """Tokens to tags. Its tensors have 0, 1, 2 and prime numbers of elements, and norms a hundred times apart."""
    rng = np.random.default_rng(1)
    sizes = {"table": (13, 7), "scale": (7,), "shift": (7,), "up": (7, 11), "down": (11, 2), "bias": (2,)}
    sizes |= {"gain": (1, 1), "into_nothing": (7, 0), "from_nothing": (0, 2)}
    weights = {name: rng.normal(size=shape).astype(dtype) for name, shape in sizes.items()}
    weights["up"] *= 10
    weights["down"] /= 10
    nodes = [
        node("Gather", ["table", "input_ids"], ["embedded"]),
        node("LayerNormalization", ["embedded", "scale", "shift"], ["normal"]),
        node("MatMul", ["normal", "up"], ["wide"]),
        node("Softsign", ["wide"], ["active"]),
        node("MatMul", ["active", "down"], ["narrow"]),
        node("MatMul", ["normal", "into_nothing"], ["nothing"]),
        node("MatMul", ["nothing", "from_nothing"], ["zeros"]),
        node("Sum", ["narrow", "zeros", "bias"], ["shifted"]),
        node("Reshape", ["shifted", "column"], ["tall"]),
        node("MatMul", ["tall", "gain"], ["scaled"]),
        node("Reshape", ["scaled", "tags"], ["y"]),
    ]
    weights |= {"column": np.array([-1, 1]), "tags": np.array([-1, 3, 2])}
    inputs, outputs = [declare("input_ids", [batch, 3], np.int64)], [declare("y", [batch, 3, 2], dtype)]
    labels = rng.integers(2, size=(EXAMPLES, 3))
    # Without shuffling, whole replicas get no label that counts.
    labels[rng.random(labels.shape) < 0.2] = labels[:4] = -100
    arrays = {"input_ids": rng.integers(13, size=(EXAMPLES, 3)), "labels": labels}
    return make_model(nodes, inputs, outputs, weights), arrays


def convnet(dtype=np.float64, batch="n"):
    """With batch norm in training mode, and dropout."""
    rng = np.random.default_rng(2)
    sizes = {"filters": (5, 2, 3, 3), "scale": (5,), "shift": (5,), "mean": (5,), "dense": (20, 3)}
    weights = {name: rng.normal(size=shape).astype(dtype) for name, shape in sizes.items()}
    weights |= {"variance": np.ones(5, dtype), "ratio": np.array(0.3, np.float32), "yes": np.array(True)}
    statistics = ["mean", "variance"]
    nodes = [
        node("Conv", ["x", "filters"], ["features"]),
        node("BatchNormalization", ["features", "scale", "shift", *statistics], ["normal", "m", "v"], training_mode=1),
        node("Relu", ["normal"], ["active"]),
        node("MaxPool", ["active"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Flatten", ["pooled"], ["flat"]),
        node("Dropout", ["flat", "ratio", "yes"], ["dropped"]),
        node("MatMul", ["dropped", "dense"], ["y"]),
    ]
    model = make_model(nodes, [declare("x", [batch, 2, 6, 6], dtype)], [declare("y", [batch, 3], dtype)], weights)
    return model, {"x": rng.normal(size=(EXAMPLES, 2, 6, 6)).astype(dtype), "labels": rng.integers(3, size=EXAMPLES)}


def assert_same_weights(actual, expected, tolerance=1e-9):
    expected = weights_of(expected)
    for name, value in weights_of(actual).items():
        np.testing.assert_allclose(value, expected[name], rtol=tolerance, atol=tolerance, err_msg=name)


def assert_same_run(onnxfit, model, arrays, common, spreads, tolerance=1e-9, launcher=None):
    """Each of `spreads`, added to the `common` options, gives the losses and the weights of the run without it."""
    expected = onnxfit.train(model, arrays, **common)
    losses = onnxfit.losses
    before = weights_of(onnx.load(model) if isinstance(model, Path) else model)
    assert any(not np.array_equal(value, before.get(name)) for name, value in weights_of(expected).items())
    for spread in spreads:
        onnxfit.launcher = launcher(spread) if launcher else []
        try:
            assert_same_weights(onnxfit.train(model, arrays, **common | spread), expected, tolerance)
            np.testing.assert_allclose(onnxfit.losses, losses, rtol=tolerance, atol=tolerance)
        except AssertionError as error:
            raise AssertionError(f"with {spread}") from error
    onnxfit.launcher = []


def mostly_exhaustive(cases):
    """Leaves every fifth case in the default tests."""
    return [pytest.param(*case, marks=[pytest.mark.exhaustive] if i % 5 else []) for i, case in enumerate(cases)]
