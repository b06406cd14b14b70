"""Gather, its grouped and zeroing forms, and their gradients, against NumPy."""

import numpy as np
import onnx
import pytest
from harness import Refused, declare, make_model, node

SHAPE = (2, 5, 3, 4)
AXES = [(rank, axis) for rank in range(1, 5) for axis in range(-rank, rank)]
STANDARD, OURS, GRAPHCORE = ("", "Gather"), ("ai.onnxfit", "Gather"), ("ai.graphcore", "GroupedGather")


def take(data, indices, axis, group_size=1, zero_out_of_range=False, **_hints):
    axis %= data.ndim
    if group_size > 1:
        return np.stack([take(*group, axis - 1, 1, zero_out_of_range) for group in zip(data, indices, strict=True)])
    if zero_out_of_range:
        indices = np.where((indices >= 0) & (indices < data.shape[axis]), indices, data.shape[axis])
        data = np.insert(data, data.shape[axis], 0, axis)
    return np.take(data, indices, axis)


def take_gradient(data, indices, slope, **attributes):
    sources = take(np.arange(1, data.size + 1).reshape(data.shape), indices, **attributes)
    return np.bincount(sources.ravel(), slope.ravel(), data.size + 1)[1:].reshape(data.shape)


def model_of(operator, data, lookups, attributes):
    """Looks each array of indices up in a copy of the data. The indices are inputs of one example, so nothing folds."""
    nodes, inputs, weights, arrays = [], [], {"first": np.array(0)}, {}
    for i, indices in enumerate(lookups):
        weights[f"table{i}"], arrays[f"given{i}"] = data + i, indices[None]
        inputs.append(declare(f"given{i}", [1, *indices.shape], indices.dtype))
        nodes.append(node("Gather", [f"given{i}", "first"], [f"indices{i}"]))
        nodes.append(node(operator[1], [f"table{i}", f"indices{i}"], [f"y{i}"], domain=operator[0], **attributes))
    outputs = [onnx.ValueInfoProto(name=f"y{i}") for i in range(len(lookups))]
    return make_model(nodes, inputs, outputs, weights, domains={"ai.onnxfit": 1, "ai.graphcore": 1}), arrays


def gradients(onnxfit, model, arrays, slopes, **options):
    """Of the sum of each output times its slope."""
    trained = onnx.ModelProto()
    trained.CopyFrom(model)
    graph = trained.graph
    for i, slope in enumerate(slopes):
        arrays = arrays | {f"slope{i}": slope[None]}
        graph.input.append(declare(f"slope{i}", [1, *slope.shape]))
        graph.node.append(node("Mul", [f"y{i}", f"slope{i}"], [f"product{i}"]))
        graph.node.append(node("ReduceSum", [f"product{i}"], [f"sum{i}"], keepdims=0))
    graph.node.append(node("Sum", [f"sum{i}" for i in range(len(slopes))], ["loss"]))
    graph.output.append(declare("loss", []))
    return onnxfit.gradients(trained, arrays, loss="output:loss", train="table*", **options)


def assert_like_numpy(onnxfit, rng, operator, shape, lookups, **attributes):
    data = rng.normal(size=shape).astype(np.float32)
    model, arrays = model_of(operator, data, lookups, attributes)
    outputs = onnxfit.run(model, arrays)
    slopes = [rng.normal(size=outputs[f"y{i}"].shape).astype(np.float32) for i in range(len(lookups))]
    actual = gradients(onnxfit, model, arrays, slopes)
    for i, indices in enumerate(lookups):
        np.testing.assert_array_equal(outputs[f"y{i}"], take(data + i, indices, **attributes), strict=True)
        expected = take_gradient(data, indices, slopes[i], **attributes)
        np.testing.assert_allclose(actual[f"table{i}"], expected, rtol=1e-5, atol=1e-5)


def kinds_of_indices(rng, low, high, groups=()):
    """Scalar, empty, all equal, and repeated in two dimensions and in int32."""
    return [
        np.full(groups, -1),
        np.zeros((*groups, 0), np.int64),
        np.ones((*groups, 3), np.int64),
        rng.integers(low, high, size=(*groups, 4, 3)),
        rng.integers(low, high, size=(*groups, 9), dtype=np.int32),
    ]


@pytest.mark.parametrize(("rank", "axis"), AXES)
def test_every_axis(onnxfit, rng, rank, axis):
    size = SHAPE[:rank][axis]
    assert_like_numpy(onnxfit, rng, STANDARD, SHAPE[:rank], kinds_of_indices(rng, -size, size), axis=axis)
    lookups = [*kinds_of_indices(rng, -3, size + 3), np.array([2**63 - 1, -(2**63), size])]
    assert_like_numpy(onnxfit, rng, OURS, SHAPE[:rank], lookups, axis=axis, zero_out_of_range=1)


@pytest.mark.parametrize(("rank", "axis"), [(rank, axis) for rank, axis in AXES if axis % rank != 0])
def test_groups(onnxfit, rng, rank, axis):
    size = SHAPE[:rank][axis]
    lookups = kinds_of_indices(rng, -size, size, groups=(2,))
    assert_like_numpy(onnxfit, rng, GRAPHCORE, SHAPE[:rank], lookups, axis=axis, group_size=2)
    lookups = kinds_of_indices(rng, -3, size + 3, groups=(2,))
    assert_like_numpy(onnxfit, rng, OURS, SHAPE[:rank], lookups, axis=axis, group_size=2, zero_out_of_range=1)


@pytest.mark.parametrize("operator", [OURS, GRAPHCORE])
def test_one_group_is_plain_gather(onnxfit, rng, operator):
    assert_like_numpy(onnxfit, rng, operator, (5, 3), kinds_of_indices(rng, -5, 5), axis=0, group_size=1)


def test_zeroing_lets_no_nan_in(onnxfit):
    attributes = {"axis": 0, "zero_out_of_range": 1}
    model, arrays = model_of(OURS, np.array([np.nan, 1, np.nan], np.float32), [np.array([-1, 1, 3])], attributes)
    np.testing.assert_array_equal(onnxfit.run(model, arrays)["y0"], [0, 1, 0])


@pytest.mark.parametrize("hints", [{}, {"__available_memory": 0.0}])
def test_equal_indices_give_the_same_bits_on_any_number_of_threads(onnxfit, rng, hints):
    data, indices = np.zeros((7, 40), np.float32), np.full(10_000, 3)
    slope = rng.normal(size=(10_000, 40)).astype(np.float32)
    model, arrays = model_of(GRAPHCORE, data, [indices], {"axis": 0, **hints})
    runs = [gradients(onnxfit, model, arrays, [slope], threads=threads)["table0"] for threads in (1, 2, 2, 2, 5)]
    assert all(np.array_equal(run, runs[0]) for run in runs)
    np.testing.assert_allclose(runs[0], take_gradient(data, indices, slope, axis=0), atol=2e-3)


@pytest.mark.parametrize(
    ("operator", "indices", "attributes", "message"),
    [
        (STANDARD, [5], {"axis": 1}, r'index 5 is outside the 5 rows of "table0" \(Gather'),
        (OURS, [-6], {"axis": 1}, "index -6 is outside the 5 rows"),
        (GRAPHCORE, [[5], [0]], {"axis": 1, "group_size": 2}, r'index 5 is outside the 5 rows of "table0" \(Grouped'),
        (GRAPHCORE, [[0], [0]], {"axis": 0, "group_size": 2}, "axis 0 holds the 2 groups"),
        (GRAPHCORE, [[0], [0]], {"axis": 1, "group_size": 3}, "must both start with the group_size, 3"),
        (GRAPHCORE, 0, {"axis": 1, "group_size": 2}, "must both start with the group_size, 2"),
        (GRAPHCORE, [0], {"axis": 1, "group_size": 0}, "group_size must be at least 1"),
        (GRAPHCORE, [0], {"axis": 1, "__available_memory": -1.0}, "__available_memory must be from 0 to 1"),
    ],
)
def test_refused(onnxfit, rng, operator, indices, attributes, message):
    data = rng.normal(size=(2, 5, 3)).astype(np.float32)
    with pytest.raises(Refused, match=message):
        onnxfit.run(*model_of(operator, data, [np.array(indices)], attributes))
