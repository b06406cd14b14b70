"""Buffers and scalar parameters, which PyTorch's newer exporter tells apart in its notes."""

import warnings

import numpy as np
import torch
from harness import run_onnxruntime
from torch import nn


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        for name, shape in {"basis": (8, 8), "frozen": (8, 8), "table": (20, 8), "spread": (8,)}.items():
            self.register_buffer(name, torch.randn(shape) / 2)
        self.register_buffer("ones", torch.ones(8), persistent=False)  # Stored as one tensor with the norm's weight.
        self.plain = torch.randn(8)
        self.half_learned, self.gain = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor([1.7]))
        self.last = nn.Parameter(torch.randn(8))
        self.linear, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        x = nn.functional.linear((x @ self.basis).sin(), self.frozen) * self.plain
        x = (x.tanh() * self.half_learned).tanh() + 0.5
        x = (x * self.gain + self.table[:3]).tanh() * self.spread.view(1, 1, 8).exp()
        return self.linear(self.norm(x).tanh() * self.ones) * self.last


def test_exactly_pytorchs_parameters_train(onnxfit, tmp_path):
    torch.manual_seed(0)
    model, x, labels = Mixed().eval(), torch.randn(4, 3, 8), torch.randn(4, 3, 8)
    path = tmp_path / "mixed.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (x,), path, input_names=["x"], output_names=["y"], dynamo=True)
    report = onnxfit.inspect(path)
    assert report["trainable_parameters"] == sum(p.numel() for p in model.parameters())
    assert {t["name"]: t["reason"] for t in report["tensors"]}["basis"] == "buffer in the model's source"

    nn.functional.mse_loss(model(x), labels).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    data = {"x": x.numpy(), "labels": labels.numpy()}
    tuned = onnxfit.train(path, data, loss="mse", optimizer="sgd", lr=0.5)
    np.testing.assert_allclose(run_onnxruntime(tuned, data)["y"], model(x).detach(), atol=2e-5)
