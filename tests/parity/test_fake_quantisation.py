"""Gradients through each quantised form, against PyTorch's with straight-through rounding."""

import numpy as np
import pytest
import torch
from harness import weights_of
from quantised_models import dense, quantised
from torch import nn

from onnxfit import Model


def dynamically_rounded(x):
    low, high = min(x.min().item(), 0), max(x.max().item(), 0)
    scale = (high - low) / 255
    return torch.fake_quantize_per_tensor_affine(x, scale, round(-low / scale), 0, 255)


@pytest.mark.parametrize("form", ["dynamic", "qdq", "operators"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_gradients_match(rng, tmp_path, form, per_channel):
    model, data = dense(rng)
    model = quantised(model, data, form, tmp_path, per_channel=per_channel)
    stored = {name: torch.tensor(np.array(x)) for name, x in weights_of(model).items()}
    leaves = {}

    def weight(name):
        if name in stored:
            return leaves.setdefault(name, stored[name].requires_grad_())
        levels = stored[f"{name}_quantized"]
        scale, zero = (stored.get(f"{name}_{part}", stored.get(f"{name}_quantized_{part}")) for part in ("scale", "zero_point"))
        shape = [-1, 1] if name == "w3" and form != "dynamic" else [-1]
        value = (levels.float() - zero.float().reshape(shape)) * scale.reshape(shape)
        return leaves.setdefault(f"{name}_quantized", value.requires_grad_())

    def rounded(x, name):
        if f"{name}_scale" not in stored:
            return x
        scale, zero = stored[f"{name}_scale"].item(), stored[f"{name}_zero_point"].item()
        return torch.fake_quantize_per_tensor_affine(x, scale, zero, 0, 255)

    factor = dynamically_rounded if form == "dynamic" else lambda x: x
    a = rounded(factor(rounded(torch.tensor(data["x"]), "x")) @ weight("w1"), "a")
    r = rounded(rounded(a + weight("b1"), "h").relu(), "r")
    s = rounded(rounded(factor(r) @ weight("w2"), "c").sigmoid(), "s")
    last = weight("w3")
    y = rounded(factor(s) @ (last if form == "dynamic" else last.T) + weight("b3"), "y")
    loss = nn.functional.cross_entropy(y, torch.tensor(data["labels"]))
    loss.backward()

    ours = Model(tmp_path / "quantised.onnx", loss="cross-entropy")
    found = ours.gradients(data)
    assert ours.step(data).loss == pytest.approx(loss.item(), 1e-4)
    assert found.keys() == leaves.keys()
    for name, leaf in leaves.items():
        assert np.linalg.norm(found[name] - leaf.grad.numpy()) < 0.01 * leaf.grad.norm().item(), name
