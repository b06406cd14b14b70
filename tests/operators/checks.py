"""Checks of a model's outputs against expected ones, and of its gradients against finite differences."""

import numpy as np
import onnx
from harness import DEVICE, Refused, declare, node, run_onnxruntime
from onnx import TensorProto, numpy_helper

NARROW_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
DTYPE_ATTRIBUTES = ("to", "dtype", "output_datatype")


def is_float(array):
    return array.dtype.kind == "f" or array.dtype.name == "bfloat16"


def storable(arrays):
    """NumPy's files have no bfloat16, and float32 holds it exactly."""
    return {name: a.astype(np.float32) if a.dtype.name == "bfloat16" else a for name, a in arrays.items()}


def assert_outputs(actual, expected, rtol=1e-3, atol=1e-6):
    for name, value in storable(expected).items():
        assert (actual[name].dtype, actual[name].shape) == (value.dtype, value.shape), name
        if not is_float(value):
            np.testing.assert_array_equal(actual[name], value, err_msg=name)
            continue
        # The expected 16-bit values were rounded after every operation, and ours only at the end.
        rounding = {"bfloat16": 2**-6, "float16": 2**-9}.get(expected[name].dtype.name, 0)
        np.testing.assert_allclose(actual[name], value, rtol=max(rtol, rounding), atol=atol, err_msg=name)


def widen(graph):
    """Turns every float of a graph, or of a function, into a double."""

    def widen_tensor(tensor):
        if tensor.data_type in NARROW_FLOATS:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float64), tensor.name))

    for tensor in getattr(graph, "initializer", []):
        widen_tensor(tensor)
    for value in [*graph.input, *graph.output] if isinstance(graph, onnx.GraphProto) else []:
        if value.type.tensor_type.elem_type in NARROW_FLOATS:
            value.type.tensor_type.elem_type = TensorProto.DOUBLE
    for item in graph.node:
        if item.op_type == "ConstantOfShape" and not item.attribute:
            item.attribute.append(onnx.helper.make_attribute("value", numpy_helper.from_array(np.zeros(1))))
        for attribute in item.attribute:
            if attribute.name in ("value_float", "value_floats") and not attribute.ref_attr_name:
                value = np.array(onnx.helper.get_attribute_value(attribute), np.float64)
                attribute.CopyFrom(onnx.helper.make_attribute("value", numpy_helper.from_array(value)))
            widen_tensor(attribute.t)
            if attribute.HasField("g"):
                widen(attribute.g)
            if attribute.name in DTYPE_ATTRIBUTES and attribute.i in NARROW_FLOATS:
                attribute.i = TensorProto.DOUBLE


def with_loss(model, inputs, projections):
    """The model in float64, with its inputs stored in it, and a scalar "check_loss" over its float outputs."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    graph = model.graph
    for part in (graph, *model.functions):
        widen(part)
    del graph.input[:], graph.output[:], graph.value_info[:]
    stored = inputs | {f"check_projection_{i}": p for i, p in enumerate(projections.values())}
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in stored.items())
    for item in graph.node:
        # onnxfit takes an Identity of a stored float for a parameter of its own that an exporter merged.
        if item.op_type == "Identity" and item.input[0] in inputs and is_float(inputs[item.input[0]]):
            item.op_type = "Sum"
    graph.input.append(declare("check_zero", ["n"], np.float64))
    for i, name in enumerate(projections):
        graph.node.append(node("Cast", [name], [f"check_wide_{i}"], to=TensorProto.DOUBLE))
        graph.node.append(node("Mul", [f"check_wide_{i}", f"check_projection_{i}"], [f"check_product_{i}"]))
        graph.node.append(node("ReduceSum", [f"check_product_{i}"], [f"check_sum_{i}"], keepdims=0))
    graph.node.append(node("Sum", ["check_zero", *(f"check_sum_{i}" for i in range(len(projections)))], ["check_loss"]))
    graph.output.append(declare("check_loss", ["n"], np.float64))
    if not any(opset.domain == "" for opset in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid("", 17))
    return model


def assert_gradients(onnxfit, model, inputs, outputs, settings=()):
    """Compares the gradient of each float input, along a random direction, with a central difference in float64.

    `outputs` gives the outputs' shapes. `settings` names inputs that have no gradient; those whose values onnxfit
    needs in order to compile are found without being named. Returns the names that were checked.
    """
    rng = np.random.default_rng(0)
    projections = {name: rng.normal(size=value.shape) for name, value in outputs.items() if is_float(value)}
    inputs = {name: value.astype(np.float64) if is_float(value) else value for name, value in inputs.items()}
    names = [n for n, value in inputs.items() if is_float(value) and value.size and n not in settings]
    names = [name for name in names if np.isfinite(inputs[name]).all()]
    if not projections or not all(np.isfinite(outputs[name].astype(np.float64)).all() for name in projections):
        return []
    data = {"check_zero": np.zeros(1)}
    options = {"loss": "output:check_loss", "device": "reference"}

    def loss_at(values):
        # A step at rate 0 is in training mode, with the same random numbers, as the gradient was.
        onnxfit.train(with_loss(model, values, projections), data, lr=0, train=names, **options)
        return onnxfit.losses[0]

    gradients = None
    while names and gradients is None:
        # The suite's inputs sit on ties and kinks on purpose, where there is no slope to compare.
        nudged = inputs | {name: inputs[name] + 1e-3 * rng.uniform(0.1, 1, inputs[name].shape) for name in names}
        try:
            tested = options | {"device": DEVICE or "reference"}
            gradients = onnxfit.gradients(with_loss(model, nudged, projections), data, train=names, **tested)
        except Refused as error:
            if "depends on no weight" in str(error):
                return assert_flat(onnxfit, model, nudged, projections, names, data)
            fixed = [name for name in names if f'depends on the weight "{name}"' in str(error)]
            if not fixed:
                raise
            names.remove(fixed[0])

    step = 1e-7
    if names:
        directions = {name: rng.normal(size=inputs[name].shape) for name in names}
        moved = [nudged | {name: nudged[name] + sign * step * directions[name] for name in names} for sign in (1, -1)]
        above, below = (loss_at(values) for values in moved)
        slope = sum((gradients[name] * directions[name]).sum() for name in names)
        noise = (
            1e-14 * (abs(above) + sum(np.abs(outputs[name].astype(np.float64)).sum() for name in projections)) / step
        )
        np.testing.assert_allclose(slope, (above - below) / (2 * step), rtol=1e-5, atol=noise + 1e-7)
    return names


def assert_flat(onnxfit, model, inputs, projections, names, data):
    """onnxfit found no gradient at all, so a small move must leave the loss as it is."""
    moved = inputs | {name: inputs[name] + 1e-9 for name in names}
    losses = [onnxfit.run(with_loss(model, x, projections), data, device="reference") for x in (inputs, moved)]
    np.testing.assert_array_equal(losses[0]["check_loss"], losses[1]["check_loss"])
    return names


def assert_like_onnxruntime(onnxfit, model, inputs, settings=(), rtol=1e-4, atol=1e-5):
    """The outputs match ONNX Runtime's, and the gradients match finite differences."""
    expected = run_onnxruntime(model, inputs)
    assert_outputs(onnxfit.run(model, inputs), expected, rtol, atol)
    return assert_gradients(onnxfit, model, inputs, expected, settings)
