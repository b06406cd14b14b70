"""The Python package in one process with PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import weights_of
from models import linear
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import onnxfit as package


def test_a_data_loader_trains_as_in_pytorch(onnxfit, rng):
    source = linear(rng)
    x, labels = torch.from_numpy(rng.normal(size=(4, 22)).astype(np.float32)).T, torch.arange(22) % 3
    loader = DataLoader(TensorDataset(x, labels), batch_size=8, num_workers=1)
    model = package.Model(onnxfit.model_file(source), loss="cross-entropy", lr=0.05)
    result = model.fit(loader, eval_data=loader, epochs=2, schedule="linear")

    w, b = (torch.tensor(value, requires_grad=True) for value in weights_of(source).values())
    optimizer = torch.optim.AdamW([w, b], lr=0.05, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=6)
    for report, (inputs, targets) in zip(result.steps, [*loader] * 2, strict=True):
        loss = torch.nn.functional.cross_entropy(inputs @ w + b, targets)
        assert report.loss == pytest.approx(loss.item(), rel=1e-5)
        optimizer.zero_grad(), loss.backward(), optimizer.step(), schedule.step()

    # Not contiguous, and part of PyTorch's graph.
    loss = torch.nn.functional.cross_entropy(x.requires_grad_() @ w + b, labels)
    assert result.evaluation.loss == pytest.approx(loss.item(), rel=1e-5)
    np.testing.assert_allclose(model.gradients((x, labels), "x")["x"], torch.autograd.grad(loss, x)[0], atol=1e-6)
    narrow = x.detach().bfloat16()
    np.testing.assert_allclose(model.predict(narrow)["y"], (narrow.float() @ w + b).detach(), atol=1e-5)


def test_a_data_loader_without_a_length(onnxfit, rng):
    class Stream(IterableDataset):
        def __iter__(self):
            return ({"x": torch.ones(4), "labels": 1, "text": "ignored"} for _ in range(5))

    model = package.Model(onnxfit.model_file(linear(rng)), loss="cross-entropy")
    assert [report.examples for report in model.fit(DataLoader(Stream(), 2), epochs=2).steps] == [2, 2, 1] * 2


@pytest.mark.parametrize("imports", ["onnxfit, torch, onnxruntime", "torch, onnxruntime, onnxfit"])
def test_neither_disturbs_the_other(tmp_path, imports):
    script = f"""
import {imports}
torch.set_num_threads(2)
net, x = torch.nn.Conv2d(8, 8, 3), torch.randn(4, 8, 16, 16)
torch.onnx.export(net, x, "net.onnx", output_names=["y"], dynamo=False)
for threads in (3, 1):
    model = onnxfit.Model("net.onnx", loss="mse", threads=threads)
    assert torch.allclose(torch.from_dlpack(model.predict(x)["y"]), net(x), atol=1e-5)
    model.step((x, net(x) + 1))
    assert torch.get_num_threads() == 2
    assert (torch.full([1 << 20], 1e-37) / 100).view(torch.int32).all(), "denormals are flushed"
"""
    environment = os.environ | {"PYTHONPATH": str(Path(package.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True, timeout=600)
