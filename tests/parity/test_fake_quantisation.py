"""Gradients through each quantised form, against PyTorch's with fake quantisation."""

import numpy as np
import pytest
import torch
from harness import weights_of
from onnx import helper
from quantised_models import dense, quantised

from onnxfit import Model


def levels(x, scale, zero):
    return torch.fake_quantize_per_tensor_affine(x, scale.item(), int(zero), 0, 255) / scale + zero


def dynamic_levels(x):
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = (high - low) / 255
    return levels(x, scale, (-low / scale).round()), scale, (-low / scale).round()


def real(x, scale, zero=0, axis=-1):
    """Leaves the scale on the levels, for a weight's gradient is that of its real values."""
    shape = [-1, 1] if axis == 0 and x.dim() == 2 else [-1]
    x.scale = scale.reshape(shape)
    return (x - torch.as_tensor(zero).reshape(shape)) * x.scale


def quantised_gemm(a, a_scale, a_zero, b, b_scale, b_zero, c, *result, transB, **_):
    return levels(real(a, a_scale, a_zero) @ real(b, b_scale, b_zero, 0).T + real(c, a_scale * b_scale), *result)


OPERATORS = {
    "Add": torch.add,
    "Mul": torch.mul,
    "MatMul": torch.matmul,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Cast": lambda x, to: x,
    "Gemm": lambda a, b, c, transB: a @ b.T + c,
    "QuantizeLinear": levels,
    "DequantizeLinear": real,
    "DynamicQuantizeLinear": dynamic_levels,
    "MatMulInteger": lambda a, b, a_zero, b_zero: (a - a_zero) @ (b - b_zero),
    "QLinearMatMul": lambda *x: levels(real(*x[:3]) @ real(*x[3:6]), *x[6:]),
    "QLinearAdd": lambda *x: levels(real(*x[:3]) + real(*x[3:6]), *x[6:]),
    "QLinearSigmoid": lambda *x: levels(real(*x[:3]).sigmoid(), *x[3:]),
    "QGemm": quantised_gemm,
}


@pytest.mark.parametrize("form", ["dynamic", "qdq", "operators"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_gradients_match(rng, tmp_path, form, per_channel):
    model, data = dense(rng)
    model = quantised(model, data, form, tmp_path, per_channel=per_channel)
    values = {name: torch.tensor(x.astype(np.float32)) for name, x in (weights_of(model) | data).items()}
    weights = {
        name: values[name].requires_grad_() for name in weights_of(model) if not name.endswith(("scale", "point"))
    }
    for node in model.graph.node:
        settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        results = OPERATORS[node.op_type](*(values[name] for name in node.input), **settings)
        values.update(zip(node.output, results if isinstance(results, tuple) else [results], strict=True))
    loss = torch.nn.functional.cross_entropy(values["y"], values["labels"].long())
    loss.backward()

    ours = Model(tmp_path / "quantised.onnx", loss="cross-entropy")
    found = ours.gradients(data)
    assert ours.step(data).loss == pytest.approx(loss.item(), 1e-4)
    assert found.keys() == weights.keys()
    for name, weight in weights.items():
        scale = getattr(weight, "scale", values.get(name.replace("_quantized", "") + "_scale", 1))
        expected = (weight.grad / scale).numpy()
        assert np.linalg.norm(found[name] - expected) < 1e-3 * np.linalg.norm(expected), name
