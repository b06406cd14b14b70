"""Models of one node, described in a line, and the checks that suit them."""

import numpy as np
import onnx
from checks import assert_like_onnxruntime
from harness import declare, make_model, node, run_onnxruntime
from onnx import numpy_helper


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def ints(values, dtype=np.int32):
    return np.array(values, dtype)


def single(op, inputs, outputs="y", opset=21, **attributes):
    """Returns the model and its arrays. An input is an array, the shape of a random one, or None to leave it out.

    `outputs` has a letter for each output, where "-" leaves one out.
    """
    rng = np.random.default_rng(0)
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    arrays = {
        name: rng.normal(0, 0.7, x).astype(np.float32) if isinstance(x, tuple) else np.asarray(x)
        for name, x in zip(names, inputs, strict=True)
        if name
    }
    results = ["" if letter == "-" else letter for letter in outputs]
    domain, _, op = op.rpartition(".")
    model = make_model(
        [node(op, names, results, domain=domain, **attributes)],
        [declare(name, array.shape, array.dtype) for name, array in arrays.items()],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        opset=opset,
        domains={domain: 1} if domain else None,
    )
    return model, arrays


def assert_node(onnxfit, case):
    assert "x0" in assert_like_onnxruntime(onnxfit, *case) or case[1]["x0"].dtype.kind != "f"


def assert_devices_agree(onnxfit, case, trained=None):
    """The CPU's kernels give the oracle's gradients, without its help."""
    model, inputs = case
    projection = floats(*run_onnxruntime(model, inputs)["y"].shape)
    nodes = [
        *model.graph.node,
        node("Mul", ["y", "projection"], ["product"]),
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
