"""--loss graph:FILE."""

import numpy as np
import onnx
import pytest
from harness import Refused, declare, make_model, node, weights_of
from models import floats, linear
from replica_models import assert_same_run, assert_same_weights


def saved(folder, nodes, inputs, shape, weights=None):
    onnx.save(make_model(nodes, inputs, [declare("cost", shape)], weights), folder / "loss.onnx")
    return f"graph:{folder / 'loss.onnx'}"


def squared_error(folder, output="y", width=3):
    nodes = [node("Sub", [output, "labels"], ["error"]), node("Mul", ["error", "error"], ["cost"])]
    return saved(folder, nodes, [declare(name, ["n", width]) for name in (output, "labels")], ["n", width])


def test_it_reads_several_outputs_and_arrays_and_is_not_written(onnxfit, rng, tmp_path):
    model = linear(rng)
    model.graph.output.append(declare("product", ["n", 3]))
    nodes = [
        node("Mul", ["y", "importance"], ["weighted"]),
        node("Mul", ["product", "product"], ["squares"]),
        node("Mul", ["squares", "w"], ["penalty"]),
        node("Add", ["weighted", "penalty"], ["terms"]),
        node("ReduceMean", ["terms"], ["cost"], keepdims=0),
    ]
    inputs = [declare("importance", ["n", 1]), declare("product", ["n", 3]), declare("y", ["n", 3])]
    # Its "w" is its own, and does not train.
    loss = saved(tmp_path, nodes, inputs, [], {"w": np.array([1, 2, 3], np.float32)})
    data = {"x": floats(rng, 10, 4), "importance": rng.integers(5, size=(10, 1))}
    w, b = weights_of(model).values()
    product = data["x"] @ w
    expected = ((product + b) * data["importance"] + product**2 * [1, 2, 3]).mean()
    assert onnxfit.eval(model, data, loss=loss, batch_size=4)["loss"] == pytest.approx(expected, rel=1e-5)
    slopes = onnxfit.gradients(model, data, loss=loss)
    np.testing.assert_allclose(slopes["w"], data["x"].T @ (data["importance"] + product * [2, 4, 6]) / 30, atol=1e-5)
    tuned = onnx.load(tmp_path / "tuned.onnx")
    assert (tuned.graph.node, tuned.graph.input, list(slopes)) == (model.graph.node, model.graph.input, ["w", "b"])


def test_it_trains_a_head_as_the_built_in_loss_does(onnxfit, rng, tmp_path):
    model, data = linear(rng, last="Tanh"), {"x": floats(rng, 10, 4), "wanted": floats(rng, 10, 2)}
    options = {"head": "regressor:2", "labels": "wanted", "steps": 5, "batch_size": 4, "lr": 0.1}
    own = options | {"loss": squared_error(tmp_path, "logits", 2)}
    assert_same_weights(onnxfit.train(model, data, **own), onnxfit.train(model, data, **options), 1e-5)
    assert_same_run(onnxfit, model, data, own, [{"replicas": 3, "accumulate": 2}], 1e-5)


def test_refusals(onnxfit, rng, tmp_path):
    model, data = linear(rng), {"x": floats(rng, 10, 4), "labels": floats(rng, 10, 3)}
    for loss, arrays, options, message in [
        (("scores", 3), data, {}, 'reads none of the model\'s outputs, which are "y"'),
        (("y", 3), {"x": data["x"]}, {}, '"labels"'),
        (("y", 3), data | {"labels": data["x"]}, {}, r'array "labels": its shape is \[10,4\]'),
        (("y", 4), data | {"labels": data["x"]}, {}, r'output "y": it is f32\[2,3\]'),
        (("y", 3), data, {"out": tmp_path / "loss.onnx"}, "loss.onnx"),
    ]:
        with pytest.raises(Refused, match=message):
            onnxfit.train(model, arrays, loss=squared_error(tmp_path, *loss), **options)


def test_it_reads_an_inner_tensor_unless_the_data_has_that_name(onnxfit, rng, tmp_path):
    model, data = linear(rng), {"x": floats(rng, 10, 4), "labels": floats(rng, 10, 3)}
    loss = squared_error(tmp_path, "product")
    error = data["x"] @ weights_of(model)["w"] - data["labels"]
    np.testing.assert_allclose(onnxfit.gradients(model, data, loss=loss)["w"], data["x"].T @ error / 15, atol=1e-5)
    with pytest.raises(Refused, match="reads none of the model's outputs"):
        onnxfit.eval(model, data | {"product": data["labels"]}, loss=loss)
