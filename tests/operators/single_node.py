"""Cases of one node: a model and its inputs."""

import numpy as np
from checks import assert_like_onnxruntime
from harness import declare, make_model, node, run_onnxruntime
from onnx import numpy_helper


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def single_node(operator, arrays, opset=19, outputs=1, **attributes):
    """None leaves an input out. The first output is float32, and any others are int64."""
    names = ["" if array is None else f"x{i}" for i, array in enumerate(arrays)]
    inputs = {name: np.asarray(array) for name, array in zip(names, arrays, strict=True) if name}
    results = [declare(f"y{i}", None, np.int64 if i else np.float32) for i in range(outputs)]
    nodes = [node(operator, names, [result.name for result in results], **attributes)]
    return make_model(nodes, [declare(n, a.shape, a.dtype) for n, a in inputs.items()], results, opset=opset), inputs


def assert_node(onnxfit, case):
    assert "x0" in assert_like_onnxruntime(onnxfit, *case) or case[1]["x0"].dtype.kind != "f"


def assert_devices_agree(onnxfit, case, trained=None):
    """The CPU's kernels give the oracle's gradients, without its help."""
    model, inputs = case
    projection = floats(*run_onnxruntime(model, inputs)["y0"].shape)
    nodes = [
        *model.graph.node,
        node("Mul", ["y0", "projection"], ["product"]),
        node("ReduceSum", ["product"], ["sum"], keepdims=0),
        node("Add", ["sum", "zero"], ["loss"]),
    ]
    stored = make_model(
        nodes, [declare("zero", ["n"])], [declare("loss", ["n"])], inputs, model.opset_import[0].version
    )
    stored.graph.initializer.append(numpy_helper.from_array(projection, "projection"))
    trained = trained or [name for name, array in inputs.items() if array.dtype.kind == "f"]
    data, options = {"zero": np.zeros(1, np.float32)}, {"loss": "output:loss", "train": trained}
    expected = onnxfit.gradients(stored, data, device="reference", **options)
    actual = onnxfit.gradients(stored, data, profile=True, **options)
    assert onnxfit.oracle_calls() == 0
    for name in trained:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4, atol=1e-4)
