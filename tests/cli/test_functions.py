"""Weights, statistics and training-mode nodes that are hidden in model-local functions and in subgraphs."""

import numpy as np
import onnx
import pytest
from harness import run_onnxruntime, weights_of
from models import floats
from onnx import numpy_helper

HEADER = '<ir_version: 10, opset_import: ["": 17, "local": 1]>'
FUNCTION = '<domain: "local", opset_import: ["": 17, "local": 1]>'
ON = "on = Constant<value = bool {1}>()"
NORM = "BatchNormalization<training_mode = 1, momentum = 0.75>"
TRAINING_NODES = f"""
    {ON}
    ratio = Constant<value = float {{0.5}}>()
    normal, new_mean, new_variance = {NORM}(x, scale, bias, mean, variance)
    result = Dropout(normal, ratio, on)
"""
MODE_FROM_CALLER = TRAINING_NODES.replace("mode = 1", "mode: int = @training")
OPERANDS = "x, scale, bias, mean, variance"


def parse(body, weights, *functions):
    text = f"{HEADER} test (float[n, 4] x) => (float[n, 4] y) {{ {body} }}"
    model = onnx.parser.parse_model(text + "".join(FUNCTION + function for function in functions))
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def test_tensors_are_judged_by_their_uses_inside_functions(onnxfit, rng):
    weights = {name: floats(rng, 4) for name in ("scale", "bias", "mean", "variance", "spare")}
    weights |= {"w": floats(rng, 4, 4), "limit": floats(rng, 1), "mask": np.array([0, 1, 1, 0], np.float32)}
    model = parse(
        "y = local.Block(x, w, scale, bias, mean, variance, mask, limit, spare)",
        weights,
        """Block (p, a, b, c, d, e, f, g, h) => (r) {
            product = MatMul(p, a)
            normal, same = local.Norm(product, b, c, d, e, f)
            masked = Mul(normal, same)
            r = Clip(masked, g)
        }""",
        "Norm (p, a, b, c, d, e) => (r, e) { r = BatchNormalization(p, a, b, c, d) }",
    )
    tensors = {tensor["name"]: tensor for tensor in onnxfit.inspect(model)["tensors"]}
    assert {name for name, tensor in tensors.items() if tensor["trainable"]} == {"w", "scale", "bias"}
    reasons = [tensors[name]["reason"] for name in ("mean", "mask", "spare")]
    assert reasons == ["batch-norm statistic", "mask", "unused"]


def test_calls_of_one_function_are_judged_apart(onnxfit, rng):
    model = parse(
        """product = local.Pass(w)
        statistic = local.Pass(mean)
        h = MatMul(x, product)
        y = BatchNormalization(h, scale, scale, statistic, statistic)""",
        {"w": floats(rng, 4, 4), "scale": floats(rng, 4), "mean": floats(rng, 4)},
        "Pass (p) => (r) { inner = Identity(p) r = Identity(inner) }",
    )
    assert {tensor["name"] for tensor in onnxfit.inspect(model)["tensors"] if tensor["trainable"]} == {"w", "scale"}


@pytest.mark.parametrize(
    ("body", "functions"),
    [
        (f"y = local.Layer({OPERANDS})", [f"Layer ({OPERANDS}) => (result) {{ {TRAINING_NODES} }}"]),
        (
            f"y = local.Layer<training = 1>({OPERANDS})",
            [f"Layer <training> ({OPERANDS}) => (result) {{ {MODE_FROM_CALLER} }}"],
        ),
        (
            f"""always = Constant<value = bool {{1}}>()
            y = If<then_branch = a () => (float[n, 4] result) {{ {TRAINING_NODES} }},
                   else_branch = b () => (float[n, 4] other) {{ other = Identity(x) }}>(always)""",
            [],
        ),
    ],
    ids=["function", "function with an attribute", "subgraph"],
)
def test_nested_nodes_train_and_are_written_for_inference(onnxfit, rng, body, functions):
    before = {name: 1 + floats(rng, 4) ** 2 for name in ("scale", "bias", "mean", "variance")}
    x = floats(rng, 8, 4)
    tuned = onnxfit.train(parse(body, before, *functions), {"x": x}, loss="mse", labels="x", lr=0.1)
    onnx.checker.check_model(tuned)
    after = weights_of(tuned)
    assert (after["scale"] != before["scale"]).all()
    np.testing.assert_allclose(after["mean"], 0.75 * before["mean"] + 0.25 * x.mean(0), rtol=1e-5)
    np.testing.assert_allclose(after["variance"], 0.75 * before["variance"] + 0.25 * x.var(0, ddof=1), rtol=1e-5)
    expected = (x - after["mean"]) / np.sqrt(after["variance"] + 1e-5) * after["scale"] + after["bias"]
    np.testing.assert_allclose(run_onnxruntime(tuned, {"x": x})["y"], expected, atol=1e-5)
