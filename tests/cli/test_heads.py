import numpy as np
import onnx
import pytest
from harness import declare, make_model, node, run_onnxruntime, weights_of
from models import classified, encoder, floats, linear, texts


def apply_head(tuned, features):
    weights = weights_of(tuned)
    return features @ weights["head.weight"].squeeze().T + weights["head.bias"]


@pytest.mark.parametrize("opset", [9, 13, 18])
@pytest.mark.parametrize("pool", ["mean", "first"])
def test_pooling_over_tokens(onnxfit, rng, pool, opset):
    data = texts(rng)
    tuned = onnxfit.train(
        encoder(rng, opset, attends=pool == "first"), data, head="classifier:3", pool=pool, lr=0.05, steps=30
    )
    onnx.checker.check_model(tuned, full_check=True)
    assert onnxfit.losses[-1] < onnxfit.losses[0] / 2
    outputs = run_onnxruntime(tuned, data)
    assert list(outputs) == ["logits", "hidden"]
    mask = data["attention_mask"][..., None]
    pooled = (outputs["hidden"] * mask).sum(1) / mask.sum(1) if pool == "mean" else outputs["hidden"][:, 0]
    np.testing.assert_allclose(outputs["logits"], apply_head(tuned, pooled), atol=1e-5)
    accuracy = (outputs["logits"].argmax(1) == data["labels"]).mean()
    assert onnxfit.eval(tuned, data, loss="cross-entropy")["accuracy"] == accuracy


def test_labels_for_each_token_turn_pooling_off(onnxfit, rng):
    data = texts(rng) | {"labels": rng.integers(3, size=(8, 6))}
    tuned = onnxfit.train(encoder(rng), data, head="classifier:3")
    outputs = run_onnxruntime(tuned, data)
    np.testing.assert_allclose(outputs["logits"], apply_head(tuned, outputs["hidden"]), atol=1e-5)


@pytest.mark.parametrize("last", [None, "Softmax"])
def test_a_new_head_replaces_the_last_layer(onnxfit, rng, last):
    data = classified(rng) | {"labels": floats(rng, 10, 2)}
    tuned = onnxfit.train(linear(rng, last=last), data, head="regressor:2")
    for _ in range(2):
        onnx.checker.check_model(tuned, full_check=True)
        assert set(weights_of(tuned)) == {"head.weight", "head.bias"}
        np.testing.assert_allclose(run_onnxruntime(tuned, data)["logits"], apply_head(tuned, data["x"]), atol=1e-5)
        tuned = onnxfit.train(tuned, data, head="regressor:2")


@pytest.mark.parametrize("label_shape", [(4,), (4, 6, 6)])
def test_a_head_on_images_pools_pixels_unless_each_has_a_label(onnxfit, rng, label_shape):
    nodes = [node("Conv", ["x", "w"], ["c"], pads=[1] * 4), node("Relu", ["c"], ["logits"])]
    inputs, outputs = [declare("x", ["n", 2, 6, 6])], [declare("logits", ["n", 5, 6, 6])]
    model = make_model(nodes, inputs, outputs, {"w": floats(rng, 5, 2, 3, 3)})
    data = {"x": floats(rng, 4, 2, 6, 6), "labels": rng.integers(3, size=label_shape)}
    tuned = onnxfit.train(model, data, head="classifier:3", freeze="*")
    np.testing.assert_array_equal(weights_of(tuned)["w"], weights_of(model)["w"])
    outputs = run_onnxruntime(tuned, data)
    expected = apply_head(tuned, np.moveaxis(outputs["original_logits"], 1, -1))
    expected = expected.mean((1, 2)) if len(label_shape) == 1 else np.moveaxis(expected, -1, 1)
    np.testing.assert_allclose(outputs["logits"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "order"), [((7,), [0, 1, 2]), ((7,), [0, 2, 1]), ((6, 7), [0, 1, 2, 3]), ((6, 7), [0, 2, 3, 1])]
)
def test_convolutional_features_are_pooled_over_positions_in_either_layout(onnxfit, rng, shape, order):
    nodes = [
        node("Conv", ["x", "filter"], ["convolved"]),
        node("Transpose", ["convolved"], ["moved"], perm=order),
        node("Relu", ["moved"], ["features"]),
    ]
    weights = {"filter": floats(rng, 5, 2, *[2] * len(shape))}
    model = make_model(nodes, [declare("x", ["n", 2, *shape])], [declare("features", None)], weights)
    data = {"x": floats(rng, 4, 2, *shape), "labels": rng.integers(3, size=4)}
    tuned = onnxfit.train(model, data, head="classifier:3")
    outputs, head = run_onnxruntime(tuned, data), weights_of(tuned)
    pooled = np.moveaxis(outputs["features"], order.index(1), 1).reshape(4, 5, -1).mean(2)
    np.testing.assert_allclose(outputs["logits"], pooled @ head["head.weight"].T + head["head.bias"], atol=1e-5)


def test_a_head_has_the_dtype_of_weights_in_constant_nodes(onnxfit, rng):
    weight = onnx.numpy_helper.from_array(floats(rng, 4, 5).astype(np.float16))
    nodes = [node("Constant", [], ["w"], value=weight), node("MatMul", ["x", "w"], ["h"]), node("Tanh", ["h"], ["y"])]
    model = make_model(nodes, [declare("x", ["n", 4], np.float16)], [declare("y", ["n", 5], np.float16)])
    onnx.checker.check_model(onnxfit.train(model, classified(rng), head="classifier:3"), full_check=True)
