"""`inspect` tries the model, and approves only what `train` takes."""

import numpy as np
import onnx
import pytest
from harness import Refused

APPROVAL = "Every operator is supported."


def parsed(text, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {text}')
    arrays = {name: np.random.default_rng(0).normal(size=shape).astype(np.float32) for name, shape in weights.items()}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


def after_layer(nodes, opset=17):
    return parsed(f"(float[n,4] x) => (float[n,4] y) {{ h = MatMul(x, w) {nodes} }}", opset, w=(4, 4))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (after_layer("r = RandomNormalLike(h) i = NonZero(r) y = Gather(h, i)"), "depends on random numbers"),
        (after_layer("i = NonZero(h) y = Gather(h, i)"), 'depends on the weight "w"'),
        (after_layer("y = Relu<leak=0.1>(h)"), 'attribute "leak" is not supported'),
        (after_layer("y = Relu(h)", opset=99), "opset 99 is newer"),
        (after_layer("y = Dropout(h)", opset=6), "opset 6 is too old"),
        (after_layer('y = Gelu<approximate="cubic">(h)', opset=20), '"cubic" is not none or tanh'),
        (after_layer("t = Cast<to=17>(h) y = Cast<to=1>(t)"), "element type 17"),
        (parsed("(string[n,4] x) => (float[n,4] y) { y = Cast<to=1>(x) }"), '"x" holds strings'),
        (after_layer("y = Floor(h)"), "weight that trains"),
    ],
)
def test_what_train_refuses_is_not_approved(onnxfit, model, reason):
    x = np.ones((2, 4), np.float32)
    with pytest.raises(Refused, match=reason):
        onnxfit.train(model, {"x": x.astype(str) if "strings" in reason else x, "labels": x}, loss="mse")
    report = onnxfit("inspect", onnxfit.model_file(model))
    assert reason in report
    assert APPROVAL not in report


def test_each_unread_attribute_is_listed_once(onnxfit):
    model = after_layer("a = Relu<leak=0.1>(h) b = Relu<leak=0.1>(a) y = Tanh<gain=2.0>(b)")
    obstacles = onnxfit.inspect(model)["obstacles"]
    assert [text.partition(" is not")[0] for text in obstacles] == [
        'Relu "a": attribute "leak"',
        'Tanh "y": attribute "gain"',
    ]


@pytest.mark.parametrize(
    "model",
    [
        parsed("(float[n,1,h,w] x) => (float[n,2,?,?] y) { y = Conv(x, k) }", k=(2, 1, 40, 40)),
        parsed("(float[n,f] x) => (float[n,2] y) { y = MatMul(x, w) }", w=(7, 2)),
        parsed("(float[n,4] x, float[2,n,4] s) => (float[2,n,4] y) { h = MatMul(x, w) y = Add(h, s) }", w=(4, 4)),
        parsed("(float[?,4] x, float[2,?,4] s) => (float[2,?,4] y) { h = MatMul(x, w) y = Add(h, s) }", w=(4, 4)),
    ],
)
def test_open_axes_get_sizes_that_fit(onnxfit, model):
    assert onnxfit("inspect", onnxfit.model_file(model)).endswith(APPROVAL + "\n")


def test_a_failure_that_may_be_due_to_the_guess_says_so(onnxfit):
    model = parsed("(float[n,1,t] x) => (float[n,1,?] y) { y = Conv<dilations=[20000]>(x, k) }", k=(1, 1, 2))
    failure, caveat = onnxfit.inspect(model)["obstacles"]
    assert "smaller than the window" in failure
    assert "made-up inputs x[2,1,32]" in caveat
