"""The operators of ai.onnx.ml, against ONNX Runtime, and pipelines in the forms that skl2onnx writes."""

import numpy as np
import onnx
import pytest
from checks import assert_like_onnxruntime
from harness import Refused, declare, make_model, node, run_onnxruntime, weights_of
from single import floats, ints, single

X = floats(16, 3)
CODES = ints([[4, 0], [2, 7]], np.int64)
GAPS = np.float32([[1, np.nan, 0], [np.nan, -4, 2]])
W, B = floats(3, 3), floats(3)
THREE = {"coefficients": W.ravel().tolist(), "intercepts": B.tolist()}
ONE = {"coefficients": W[0].tolist(), "intercepts": B[:1].tolist()}
MIRRORED = {name: [-number for number in numbers] + numbers for name, numbers in ONE.items()}
LINEAR = [
    ("LinearClassifier", {**THREE, "classlabels_ints": [3, 5, 9], "post_transform": "SOFTMAX", "multi_class": 1}),
    ("LinearClassifier", {**THREE, "classlabels_ints": [3, 5, 9], "post_transform": "LOGISTIC"}),
    ("LinearClassifier", {**THREE, "classlabels_strings": ["b", "a", "c"]}),
    ("LinearClassifier", {**MIRRORED, "classlabels_ints": [0, 1], "post_transform": "LOGISTIC"}),
    ("LinearClassifier", {**MIRRORED, "classlabels_strings": ["no", "yes"], "post_transform": "SOFTMAX"}),
    ("LinearClassifier", {**MIRRORED, "classlabels_ints": [-1, 1]}),
    ("LinearClassifier", {**ONE, "classlabels_ints": [5, 7], "post_transform": "LOGISTIC"}),
    ("LinearRegressor", ONE),
    ("LinearRegressor", {"coefficients": THREE["coefficients"], "targets": 3}),
]


def ml(op, inputs, outputs, **attributes):
    return node(op, inputs, outputs, domain="ai.onnx.ml", **attributes)


def pipeline(nodes, outputs, weights=None):
    ports = [onnx.ValueInfoProto(name=name) for name in outputs]
    return make_model(nodes, [declare("x", ["n", 3])], ports, weights, opset=9, domains={"ai.onnx.ml": 1})


def linear(op, attributes):
    outputs = ["label", "y"] if op == "LinearClassifier" else ["y"]
    return pipeline([ml(op, ["x"], outputs, **attributes)], outputs)


def assert_same_outputs(actual, expected, strings=None):
    """Labels that are strings come as class numbers."""
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose(actual["y"], expected["y"], atol=1e-5)
    if "label" in expected:
        assert list(np.array(strings)[actual["label"]] if strings else actual["label"]) == list(expected["label"])


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("ArrayFeatureExtractor", [X, ints([2, 0], np.int64)], {}),
        ("ArrayFeatureExtractor", [ints([7, 8, 9]), ints([[2], [0]], np.int64)], {}),
        ("Binarizer", [X], {"threshold": 0.3}),
        ("FeatureVectorizer", [X, X], {"inputdimensions": [2, 4]}),
        ("Imputer", [GAPS], {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": np.nan}),
        ("Imputer", [CODES], {"imputed_value_int64s": [5], "replaced_value_int64": 2}),
        ("LabelEncoder", [CODES], {"keys_int64s": [7, 4, 2], "values_floats": [0.5, 1.5, 2.5], "default_float": 9.0}),
        ("LabelEncoder", [GAPS], {"keys_floats": [-4.0, np.nan, 1.0], "values_int64s": [0, 1, 2]}),
        *(("Normalizer", [X], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        *(("Normalizer", [ints([[0, 0], [3, -4]])], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("OneHotEncoder", [CODES], {"cats_int64s": [2, 4, 7]}),
        ("OneHotEncoder", [np.float32([4, 2])], {"cats_int64s": [2, 4, 7], "zeros": 0}),
        ("Scaler", [CODES], {"offset": [1.0, 2.0], "scale": [0.5, 3.0]}),
    ],
)
def test_like_onnxruntime(onnxfit, op, inputs, attributes):
    model, arrays = single(f"ai.onnx.ml.{op}", inputs, **attributes)
    model.opset_import[1].version = 4
    # These compute in float32, which is too coarse for finite differences.
    assert_like_onnxruntime(onnxfit, model, arrays, settings=list(arrays))


@pytest.mark.parametrize(("op", "attributes"), LINEAR)
def test_a_linear_model_runs_and_is_written_unchanged_in_effect(onnxfit, op, attributes):
    model, strings = linear(op, attributes), attributes.get("classlabels_strings")
    expected = run_onnxruntime(model, {"x": X})
    assert_same_outputs(onnxfit.run(model, {"x": X}), expected, strings)
    tuned = onnxfit.train(model, {"x": X, "labels": expected["y"] + 1}, loss="mse", model_output="y", lr=0)
    assert (tuned.graph.input, tuned.graph.output) == (model.graph.input, model.graph.output)
    assert_same_outputs(run_onnxruntime(tuned, {"x": X}), expected)
    assert_same_outputs(onnxfit.run(tuned, {"x": X}), expected, strings)


@pytest.mark.parametrize("standard_opset", [9, 1, None])
def test_coefficients_and_intercepts_train_and_the_scaler_does_not(onnxfit, standard_opset):
    nodes = [
        ml("Scaler", ["x"], ["scaled"], offset=[1.0, 2.0, 3.0], scale=[0.5, 0.5, 2.0]),
        ml("LinearRegressor", ["scaled"], ["y"], targets=3, **THREE),
    ]
    model = pipeline(nodes, ["y"])
    model.opset_import[0].version = standard_opset or 0
    if standard_opset is None:
        del model.opset_import[0]
    tuned = onnxfit.train(model, {"x": X, "labels": 0 * X}, loss="mse", optimizer="sgd", lr=0.1, steps=1)
    scaled = (X - [1, 2, 3]) * [0.5, 0.5, 2]
    slope = 2 * (scaled @ W.T + B) / X.size
    expected = scaled @ (W - 0.1 * slope.T @ scaled).T + B - 0.1 * slope.sum(0)
    np.testing.assert_allclose(run_onnxruntime(tuned, {"x": X})["y"], expected, atol=1e-4)


def test_two_classes_keep_probabilities_that_add_up_to_one(onnxfit):
    model = linear(*LINEAR[3])
    tuned = onnxfit.train(model, {"x": X, "labels": np.ones((16, 2))}, loss="mse", model_output="y", lr=0.1, steps=5)
    assert not np.allclose(weights_of(tuned)["LinearClassifier.coefficients"], W[:1], atol=0.05)
    np.testing.assert_allclose(run_onnxruntime(tuned, {"x": X})["y"].sum(1), 1, atol=1e-6)


def network(last):
    nodes = [
        node("MatMul", ["x", "w"], ["z"]),
        node("Softmax", ["z"], ["p"]),
        node("ArgMax", ["p"], ["best"], axis=1),
        ml("ZipMap", ["p"], ["y"], classlabels_strings=["9", "8", "7"]),
        ml("ArrayFeatureExtractor", ["classes", "best"], ["row"]),
        node("Reshape", ["row", "flat"], ["labels"]),
        last,
    ]
    return pipeline(nodes, ["label", "y"], {"w": W, "classes": np.array(["9", "8", "7"], object), "flat": [-1]})


def test_maps_are_a_matrix_and_strings_are_class_numbers(onnxfit):
    model = network(node("Identity", ["labels"], ["label"]))
    expected = run_onnxruntime(model, {"x": X})
    expected["y"] = [[row[name] for name in "987"] for row in expected["y"]]
    assert_same_outputs(onnxfit.run(model, {"x": X}), expected, ["9", "8", "7"])


def test_nothing_is_computed_from_class_numbers_in_the_place_of_strings(onnxfit):
    with pytest.raises(Refused, match='"labels" holds strings'):
        onnxfit.run(network(node("Cast", ["labels"], ["label"], to=onnx.TensorProto.INT64)), {"x": X})


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("OneHotEncoder", [CODES], {"cats_int64s": [2, 4, 7], "zeros": 0}, "none of the 3 categories"),
        ("OneHotEncoder", [CODES], {"cats_strings": ["a"]}, "cats_int64s"),
        ("Scaler", [X], {"offset": [1.0, 2.0], "scale": [1.0]}, "offset"),
        ("LinearRegressor", [X], {**THREE, "targets": 2}, "do not make 2 scores"),
        ("LinearRegressor", [X], {**ONE, "post_transform": "PROBIT"}, "PROBIT"),
    ],
)
def test_faults(onnxfit, op, inputs, attributes, message):
    with pytest.raises(Refused, match=message):
        onnxfit.run(*single(f"ai.onnx.ml.{op}", inputs, **attributes))
