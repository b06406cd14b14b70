"""What a lowering does not read is refused, and what exporters write without effect is not."""

import numpy as np
import onnx
import pytest
from checks import assert_outputs
from harness import Refused
from single import ints, single

X, IMAGE = (2, 3), (1, 2, 4, 4)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (single("Relu", [X], leak=0.5), 'Relu "y": attribute "leak" is not supported'),
        (single("Softmax", [X, X]), 'Softmax "y": input 1, "x1", is not supported'),
        (single("com.microsoft.FastGelu", [X], exact=1), 'attribute "exact"'),
        (single("ConvInteger", [np.ones(IMAGE, np.uint8)] * 2, flip=1), 'attribute "flip"'),
        (single("ai.onnx.ml.LinearRegressor", [X], coefficients=[1.0] * 3, link="log"), 'attribute "link"'),
        (single("Relu", [X], opset=30), "opset 30 is newer than 29"),
    ],
)
def test_refused(onnxfit, case, message):
    with pytest.raises(Refused, match=message):
        onnxfit.run(*case)


def test_an_annotation_is_no_attribute(onnxfit):
    model, arrays = single("Neg", [X], __ipu_number=1)
    np.testing.assert_array_equal(onnxfit.run(model, arrays)["y"], -arrays["x0"])


@pytest.mark.parametrize(
    "case",
    [
        single("AveragePool", [IMAGE], kernel_shape=[2, 2]),
        single("BatchNormalization", [IMAGE, *[np.ones(2, np.float32)] * 4]),
        single("Cast", [X], to=onnx.TensorProto.INT32),
        single("Gemm", [X, (3, 2)]),
        single("LayerNormalization", [X, (3,)]),
        single("LSTM", [(2, 1, 3), (1, 8, 3), (1, 8, 2)], hidden_size=2),
        single("MaxPool", [IMAGE], kernel_shape=[2, 2]),
        single("ReduceSum", [X, ints([1], np.int64)]),
        single("Reshape", [X, ints([6], np.int64)]),
        single("Resize", [IMAGE, None, np.ones(4, np.float32)]),
    ],
    ids=lambda case: case[0].graph.node[0].op_type,
)
def test_defaults_may_be_spelt_out(onnxfit, case):
    model, arrays = case
    expected = onnxfit.run(model, arrays)
    node = model.graph.node[0]
    defaults = [item.default_value for item in onnx.defs.get_schema(node.op_type, 21).attributes.values()]
    assert any(item.name for item in defaults)
    node.attribute.extend(item for item in defaults if item.name)
    assert_outputs(onnxfit.run(model, arrays), expected)
