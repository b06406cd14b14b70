"""The GPU benchmark's steps, at their real sizes, through the real NVRTC and the real cuDNN's planner.

Nothing is executed. A transformer's layers all have the same kernels, so it has two, unless ONNXFIT_TEST_LAYERS says
otherwise.
"""

import os
import sys
from pathlib import Path

import pytest
from machines import library_path, needs_mocks

pytest.importorskip("torch")
sys.path.append(str(Path(__file__).resolve().parents[2] / "bench"))

from gpu import gpu_workloads, prepare

WORKLOADS = gpu_workloads(int(os.environ.get("ONNXFIT_TEST_LAYERS", "2")))


@needs_mocks
@pytest.mark.parametrize("name", WORKLOADS)
def test_every_kernel_compiles_and_cudnn_has_every_plan(onnxfit, monkeypatch, name):
    arguments = prepare(WORKLOADS[name], onnxfit.folder, batches=1)
    monkeypatch.setenv("LD_LIBRARY_PATH", library_path("driver", "cublas", "deviceless_cudnn"))
    monkeypatch.setenv("MOCK_CUDA_IDLE", "1")
    monkeypatch.setenv("MOCK_CUDA_MEMORY", str(80 * 10**9))
    for architecture in ("80", "90"):
        log = onnxfit.folder / f"calls-{architecture}.txt"
        monkeypatch.setenv("MOCK_CUDA_ARCHITECTURE", architecture)
        monkeypatch.setenv("MOCK_CUDA_LOG", str(log))
        onnxfit("train", *arguments, steps=1, out=onnxfit.folder / "tuned.onnx")
        calls = log.read_text().splitlines()
        assert sum(call.startswith("plan") for call in calls) >= calls.count("graph") >= 2
        assert "matmul bf16" in calls
        assert "will be slow" not in onnxfit.stderr
        assert name == "resnet50" or "unaligned lines" not in calls
