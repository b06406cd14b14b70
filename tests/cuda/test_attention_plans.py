"""Causal attention with dropout, through the real cuDNN's planner. Nothing is executed."""

import numpy as np
import pytest
from harness import declare, make_model, node
from machines import library_path, needs_mocks

CAP, HEADS, WIDTH = 1 << 30, 32, 64


def causal_layer(length):
    nodes = [node("MatMul", ["x", name], [f"{name}s"]) for name in "qkv"]
    nodes += [node("Attention", ["qs", "ks", "vs"], ["y"], is_causal=1)]
    shape = ["n", HEADS, length, WIDTH]
    weights = {
        name: np.random.default_rng(i).normal(size=(WIDTH, WIDTH)).astype(np.float32) for i, name in enumerate("qkv")
    }
    return make_model(nodes, [declare("x", shape)], [declare("y", shape)], weights, opset=23)


@needs_mocks
@pytest.mark.parametrize("architecture", ["80", "90"])
@pytest.mark.parametrize("length", [512, 4096])
def test_the_planner_accepts_it_within_the_cap(onnxfit, monkeypatch, architecture, length):
    settings = {"IDLE": 1, "MEMORY": 80 * 10**9, "ARCHITECTURE": architecture, "LOG": onnxfit.folder / "calls.txt"}
    for name, value in settings.items():
        monkeypatch.setenv(f"MOCK_CUDA_{name}", str(value))
    monkeypatch.setenv("LD_LIBRARY_PATH", library_path("driver", "cublas", "deviceless_cudnn"))
    monkeypatch.setenv("ONNXFIT_DUMP", str(onnxfit.folder))
    x = np.zeros((2, HEADS, length, WIDTH), np.float32)
    options = {"loss": "mse", "device": "cuda", "precision": "bf16", "dropout": 0.1}
    plan = onnxfit.plan(causal_layer(length), {"x": x, "labels": x}, **options)
    assert plan["slow_paths"] == []
    marked = max(onnxfit.folder.glob("*-mark-rounded.ir")).read_text().splitlines()
    assert sum("causal=1" in line and "boost=" in line for line in marked) == 2
    workspaces = [int(line.split()[1]) for line in settings["LOG"].read_text().splitlines() if line.startswith("plan")]
    assert len(workspaces) >= 2 and max(workspaces) < CAP / 2
    # All else is linear in the length, but for the mask itself.
    assert plan["memory"]["activations"] < CAP + 16 * x.nbytes
