"""Layers as their initialisers leave them, when exporters merge ones and zeros and make up others."""

import warnings

import numpy as np
import pytest
import torch
from harness import run_onnxruntime
from torch import nn


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            *(nn.Conv2d(3, 8, 1), nn.GroupNorm(2, 8), nn.Tanh(), nn.InstanceNorm2d(8), nn.Tanh()),
            *(nn.BatchNorm2d(8, affine=False), nn.Conv2d(8, 8, 1), nn.GroupNorm(4, 8)),
        )
        self.plain, self.once = nn.LayerNorm(4, elementwise_affine=False), nn.LayerNorm(4)
        self.norm, self.linear = nn.LayerNorm(4), nn.Linear(4, 4)
        nn.init.zeros_(self.linear.bias)

    def forward(self, x):
        x = self.once(self.plain(self.image(x)).tanh())
        for _ in range(2):
            x = self.linear(self.norm(x).tanh())
        return x


@pytest.mark.parametrize("dynamo", [False, True])
def test_exactly_pytorchs_parameters_train(onnxfit, tmp_path, dynamo):
    torch.manual_seed(0)
    model, x, labels = Layers().eval(), torch.randn(2, 3, 4, 4), torch.randn(2, 8, 4, 4)
    path = tmp_path / "layers.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (x,), path, input_names=["x"], output_names=["y"], dynamo=dynamo)
    assert onnxfit.inspect(path)["trainable_parameters"] == sum(p.numel() for p in model.parameters())

    nn.functional.mse_loss(model(x), labels).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    data = {"x": x.numpy(), "labels": labels.numpy()}
    tuned = onnxfit.train(path, data, loss="mse", optimizer="sgd", lr=0.5)
    np.testing.assert_allclose(run_onnxruntime(tuned, data)["y"], model(x).detach(), atol=2e-4)
