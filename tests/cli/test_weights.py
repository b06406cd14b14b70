"""What counts as a weight, and how weights are stored."""

import numpy as np
import onnx
import pytest
from harness import declare, make_model, node, run_onnxruntime, weights_of
from models import classified, floats, linear
from onnx import helper, numpy_helper


def chain(steps, weights, shape=("n", 4)):
    """Applies each (operator, operand) in turn. A node that is given whole is just added."""
    nodes, value = [], "x"
    for i, step in enumerate(steps):
        if isinstance(step, tuple):
            nodes.append(node(step[0], [value, step[1]], [f"v{i}"], name=f"/layer.{i}/{step[0]}"))
            value = f"v{i}"
        else:
            nodes.append(step)
    nodes.append(node("Tanh", [value], ["y"]))
    return make_model(nodes, [declare("x", list(shape))], [declare("y", list(shape))], weights)


def test_inspect_gives_a_reason_for_each_tensor(onnxfit, rng):
    weights = {
        "mean": floats(rng, 4),
        "w": floats(rng, 4, 4),
        "b": floats(rng, 4),
        "eps": np.float32([1e-5]),
        "mask": np.triu(np.full((8, 4), -1e9, np.float32), 1),
        "cosines": np.cos(np.arange(8)[:, None] * [1, 0.3, 0.1, 0.01]).astype(np.float32),
        "spare": floats(rng, 4),
    }
    steps = [("Sub", "mean"), ("MatMul", "w"), ("Add", "b"), ("Add", "eps"), ("Add", "mask"), ("Mul", "cosines")]
    steps += [node("Constant", [], ["held"], value=numpy_helper.from_array(floats(rng, 4, 4))), ("MatMul", "held")]
    model = chain(steps, weights, ("n", 8, 4))
    report = onnxfit.inspect(model)
    assert {tensor["name"]: (tensor["trainable"], tensor["reason"]) for tensor in report["tensors"]} == {
        "mean": (False, "input normalisation"),
        "w": (True, "weight of MatMul"),
        "b": (True, "bias of a layer"),
        "eps": (False, "scalar"),
        "mask": (False, "mask"),
        "cosines": (False, "rotary or sinusoidal table"),
        "spare": (False, "unused"),
        "held": (True, "weight of MatMul"),
    }
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": "[n,8,4]"}]
    assert report["trainable_parameters"] == 36
    assert "Would train: 36 parameters" in onnxfit("inspect", onnxfit.model_file(model))

    def moved(**options):
        gradients = onnxfit.gradients(model, {"x": floats(rng, 2, 8, 4)}, loss="output:y", **options)
        return {name for name, gradient in gradients.items() if gradient.any()}

    assert moved() == moved(train="*") == {"w", "b", "held"}
    assert moved(train=["mean", "b"]) == {"mean", "b"}


@pytest.mark.parametrize(("operator", "values"), [("Mul", np.linspace(-1, 1, 64)), ("MatMul", np.sin(np.arange(64)))])
def test_regular_values_alone_do_not_make_a_table(onnxfit, operator, values):
    model = chain([(operator, "w")], {"w": np.float32(values).reshape(8, 8)}, ("n", 8, 8))
    assert onnxfit.inspect(model)["trainable_parameters"] == 64


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (np.kron(1 - np.eye(2), np.full((2, 2), -100)), "mask"),  # Swin's shifted windows
        ([[0.5, 1.5, 0.5, 1.5], [0.5, 0.5, 1.5, 1.5]] * 2, "grid or progression"),  # A detector's anchors
        (0.5 ** np.arange(2, 10, 2), "grid or progression"),  # ALiBi's slopes
        (np.linspace(-1, 1, 4), "grid or progression"),
    ],
)
def test_computed_tables_do_not_train(onnxfit, values, reason):
    model = chain([("Max", "x"), ("Add", "val_3")], {"val_3": np.float32(values)}, ("n", 4, 4))
    assert [(t["trainable"], t["reason"]) for t in onnxfit.inspect(model)["tensors"]] == [(False, reason)]


def test_a_norm_in_pieces_is_not_input_normalisation(onnxfit, rng):
    root = [node("Mul", ["x", "x"], ["s"]), node("ReduceMean", ["s"], ["m"], axes=[1]), node("Sqrt", ["m"], ["r"])]
    weights = {"scale": floats(rng, 4), "w": floats(rng, 4, 4)}
    model = chain([*root, ("Div", "r"), ("Mul", "scale"), ("MatMul", "w")], weights)
    assert onnxfit.inspect(model)["trainable_parameters"] == 20


@pytest.mark.parametrize("second", ["w", "other"])
def test_weights_inside_branches_train(onnxfit, rng, second):
    w, other, x = floats(rng, 4, 4), floats(rng, 4, 4), floats(rng, 5, 4)
    result = [declare("z", ["n", 4])]
    held = [node("Constant", [], [second], value=numpy_helper.from_array(other)), node("MatMul", ["x", second], ["z"])]
    branches = {
        "then_branch": helper.make_graph(
            [node("MatMul", ["x", "w"], ["z"])], "then", [], result, [numpy_helper.from_array(w, "w")]
        ),
        "else_branch": helper.make_graph(held, "else", [], result),
    }
    nodes = [node("ReduceSum", ["x"], ["sum"], keepdims=0), node("Greater", ["sum", "zero"], ["positive"])]
    nodes.append(node("If", ["positive"], ["y"], **branches))
    model = make_model(nodes, [declare("x", ["n", 4])], [declare("y", ["n", 4])], {"zero": np.float32(0)})
    assert onnxfit.inspect(model)["trainable_parameters"] == 32
    for data, weight in ((abs(x), w), (-abs(x), other)):
        tuned = onnxfit.train(model, {"x": data}, loss="output:y", optimizer="sgd", lr=1)
        onnx.checker.check_model(tuned, full_check=True)
        expected = data @ (weight - data.mean(0)[:, None] / 4)
        np.testing.assert_allclose(run_onnxruntime(tuned, {"x": data})["y"], expected, atol=1e-5)


def test_a_weight_that_a_branch_returns_trains(onnxfit, rng):
    branches = {
        f"{name}_branch": helper.make_graph([node("Identity", [name], ["z"])], name, [], [declare("z", [4, 4])])
        for name in ("then", "else")
    }
    weights = {"then": floats(rng, 4, 4), "else": floats(rng, 4, 4), "which": np.array(True)}
    model = chain([node("If", ["which"], ["w"], **branches), ("MatMul", "w")], weights)
    assert onnxfit.inspect(model)["trainable_parameters"] == 32


def test_a_transposed_copy_stays_tied(onnxfit, rng):
    table = floats(rng, 7, 4)
    inputs, outputs = [declare("input_ids", ["n", 5], np.int64)], [declare("y", ["n", 5, 7])]
    lookup = node("Gather", ["table", "input_ids"], ["h"])
    nodes = [lookup, node("MatMul", ["h", "onnx::MatMul_9"], ["y"])]
    twice = make_model(nodes, inputs, outputs, {"table": table, "onnx::MatMul_9": table.T})
    nodes = [lookup, node("Transpose", ["table"], ["t"]), node("MatMul", ["h", "t"], ["y"])]
    once = make_model(nodes, inputs, outputs, {"table": table})
    data = {"input_ids": rng.integers(7, size=(6, 5))}
    tuned, expected = (weights_of(onnxfit.train(m, data, loss="next-token", lr=0.1, steps=3)) for m in (twice, once))
    np.testing.assert_allclose(tuned["table"], expected["table"], atol=1e-6)
    np.testing.assert_array_equal(tuned["onnx::MatMul_9"], tuned["table"].T)


@pytest.mark.parametrize(
    ("second", "is_trivial", "trains_apart"),
    [
        ("b.bias", False, True),
        ("onnx::Add_7", True, True),
        ("onnx::Add_7", False, False),
        ("a.bias", True, True),
        ("a.bias", False, False),
    ],
)
def test_merged_parameters_train_apart_and_shared_ones_do_not(onnxfit, rng, second, is_trivial, trains_apart):
    weights = {"w": floats(rng, 4, 4), "a.bias": np.zeros(4, np.float32) if is_trivial else floats(rng, 4)}
    steps = [] if second == "a.bias" else [node("Identity", ["a.bias"], [second])]
    model = chain([*steps, ("MatMul", "w"), ("Add", "a.bias"), ("MatMul", "w"), ("Add", second)], weights)
    tuned = onnxfit.train(model, classified(rng), loss="output:y", optimizer="sgd", lr=0.1)
    onnx.checker.check_model(tuned, full_check=True)
    biases = {tuple(value) for value in weights_of(tuned).values() if value.ndim == 1}
    assert len(biases) == (2 if trains_apart else 1)
    assert tuple(weights["a.bias"]) not in biases


def test_globs_reach_an_anonymous_weight_by_its_nodes_path(onnxfit, rng):
    weights = {"onnx::MatMul_1": floats(rng, 4, 4), "onnx::MatMul_2": floats(rng, 4, 4)}
    model = chain([("MatMul", name) for name in weights], weights)
    gradients = onnxfit.gradients(model, classified(rng), loss="output:y", freeze="*layer.0*")
    assert [gradients[name].any() for name in weights] == [False, True]


def test_float16_trains_in_float32(onnxfit):
    inputs, outputs = [declare("x", ["n", 2], np.float16)], [declare("y", ["n"], np.float16)]
    model = make_model([node("MatMul", ["x", "w"], ["y"])], inputs, outputs, {"w": np.float16([1, 2])})
    # One step alone would be rounded away.
    tuned = onnxfit.train(model, {"x": np.ones((1, 2))}, loss="output:y", optimizer="sgd", lr=2**-14, steps=256)
    assert weights_of(tuned)["w"].dtype == np.float16
    assert weights_of(tuned)["w"].tolist() == [1 - 2**-6, 2 - 2**-6]


def test_external_data_is_read_and_written(onnxfit, rng, tmp_path):
    model, data = linear(rng), classified(rng)
    expected = onnxfit.train(model, data, loss="cross-entropy", freeze="b")
    onnx.save(model, tmp_path / "split.onnx", save_as_external_data=True, size_threshold=0, location="split.bin")
    (tmp_path / "elsewhere").mkdir()
    out = tmp_path / "elsewhere/tuned.onnx"
    tuned = onnxfit.train(tmp_path / "split.onnx", data, loss="cross-entropy", freeze="b", out=out)
    assert sorted(path.name for path in out.parent.iterdir()) == ["tuned.onnx", "tuned.onnx.data"]
    np.testing.assert_array_equal(run_onnxruntime(tuned, data)["y"], run_onnxruntime(expected, data)["y"])
