"""What the back end asks of NVIDIA's libraries, and what it says of a machine that lacks something."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from harness import Refused, declare, make_model, mpirun, node
from machines import library_path, needs_mocks
from models import classified, floats, linear
from replica_models import convnet

pytestmark = needs_mocks

OPTIONS = {"device": "cuda", "loss": "cross-entropy", "batch_size": 2, "steps": 5, "no_shuffle": True}


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """A function that gives the calls since it was last asked."""
    path = tmp_path / "calls.txt"
    monkeypatch.setenv("MOCK_CUDA_LOG", str(path))

    def take():
        lines = path.read_text().splitlines()
        path.unlink()
        return lines

    return take


def recorded(lines):
    return lines[lines.index("capture") + 1 : lines.index("end of capture")]


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("MOCK_CUDA_GPUS", "0", "found a driver, but no GPU"),
        ("MOCK_CUDA_DRIVER", "11080", "the NVIDIA driver is for CUDA 11"),
        ("MOCK_CUDA_ARCHITECTURE", "75", "compute capability 8.0 or more, and this one has 7.5"),
        ("MOCK_CUDA_MEMORY", "50000000", "the GPU has too little memory: 0.07 GB more are needed"),
        ("ONNXFIT_CUDA_MODULE", "nowhere.so", "needs the module nowhere.so"),
    ],
)
def test_a_machine_that_will_not_do(onnxfit, rng, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(Refused, match=message):
        onnxfit.train(linear(rng), classified(rng), **OPTIONS)


@pytest.mark.skipif(b"libcuda.so.1" in Path("/etc/ld.so.cache").read_bytes(), reason="this machine has a driver")
def test_no_driver(onnxfit, rng, monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH")
    with pytest.raises(Refused, match="found no NVIDIA driver"):
        onnxfit.train(linear(rng), classified(rng), **OPTIONS)


def test_a_library_that_does_not_load_is_named(onnxfit, rng, monkeypatch):
    (onnxfit.folder / "libcudnn.so.9").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{onnxfit.folder}:{library_path('driver')}")
    with pytest.raises(Refused, match=r"lacks a library \(.*libcudnn.so.9"):
        onnxfit.train(linear(rng), classified(rng), **OPTIONS)


def test_each_rank_takes_its_own_gpu(onnxfit, rng, monkeypatch, calls):
    monkeypatch.setenv("MOCK_CUDA_GPUS", "2")
    onnxfit.launcher = mpirun(2)
    onnxfit.train(linear(rng), classified(rng), **OPTIONS)
    assert {"device 0", "device 1", "collective"} <= set(calls())
    onnxfit.launcher = mpirun(3)
    with pytest.raises(Refused, match="this machine has 2 GPUs, and more ranks"):
        onnxfit.train(linear(rng), classified(rng), **OPTIONS)


def test_all_ranks_capture_together_after_a_trace(onnxfit, rng, calls):
    onnxfit.launcher = mpirun(2)
    onnxfit.train(linear(rng), classified(rng), **OPTIONS | {"steps": 14}, trace=onnxfit.folder / "trace.json")
    lines = calls()
    # The first step and the ten that are traced go launch by launch.
    assert (lines.count("capture"), lines.count("replay")) == (2, 2 * 3)


def test_a_slow_path_is_named_and_an_error_of_cudnn_is_not_taken_for_one(onnxfit, monkeypatch):
    subject, options = convnet(np.float32), OPTIONS | {"steps": 1}
    assert onnxfit.plan(*subject, **options)["slow_paths"] == []
    monkeypatch.setenv("MOCK_CUDA_REFUSE", "1")
    slow = onnxfit.plan(*subject, **options)["slow_paths"]
    assert [("cuDNN" in line, "cuBLASLt" in line) for line in slow] == [(True, False), (False, True)]
    onnxfit.train(*subject, **options)
    assert [onnxfit.stderr.split("step 1")[0].count(line) for line in slow] == [1, 1]
    monkeypatch.setenv("MOCK_CUDA_REFUSE", "2")
    with pytest.raises(AssertionError, match="cuDNN failed"):
        onnxfit.train(*subject, **options)


def test_a_step_is_one_replay_and_the_next_batch_goes_up_before_the_loss_is_read(onnxfit, rng, calls):
    onnxfit.train(linear(rng), classified(rng), **OPTIONS)
    lines = calls()
    replays = [i for i, line in enumerate(lines) if line == "replay"]
    assert len(replays) == 4
    step = lines[replays[1] + 1 : replays[2]]
    assert set(step) == {"upload", "copy", "download", "wait"}
    assert step.index("upload") < step.index("download")
    # The arrays x and labels are on the device already.
    assert step.count("copy") == 2


def deep(rng, layers):
    """Each layer has another width."""
    widths = [4, *range(8, 8 + 4 * layers, 4)]
    weights = {f"w{i}": floats(rng, *shape) for i, shape in enumerate(itertools.pairwise(widths))}
    names = ["x", *(f"h{i}" for i in range(layers))]
    nodes = [node("MatMul", [names[i], f"w{i}"], [names[i + 1]]) for i in range(layers)]
    return make_model(nodes, [declare("x", ["n", 4])], [declare(names[-1], ["n", widths[-1]])], weights)


@pytest.mark.parametrize("optimizer", ["adamw", "lamb"])
def test_the_updates_of_many_weights_share_their_launches(onnxfit, rng, calls, optimizer):
    launches = []
    for layers in (3, 12):
        onnxfit.train(deep(rng, layers), classified(rng), **OPTIONS | {"steps": 2}, optimizer=optimizer)
        launches.append(recorded(calls()).count("launch"))
    assert launches[1] - launches[0] < (12 - 3) / 2


def test_kernels_are_compiled_once_and_again_if_the_cache_is_damaged(onnxfit, rng, monkeypatch, calls):
    monkeypatch.setenv("XDG_CACHE_HOME", str(onnxfit.folder / "cache"))
    model, data = linear(rng), classified(rng)

    def compilations():
        np.testing.assert_allclose(onnxfit.run(model, data, device="cuda")["y"], expected, rtol=1e-5)
        return calls().count("compile")

    expected = onnxfit.run(model, data, device="reference")["y"]
    assert [compilations(), compilations()] == [1, 0]
    (binary,) = (onnxfit.folder / "cache/onnxfit/kernels-1").iterdir()
    binary.write_bytes(binary.read_bytes()[:-100])
    assert [compilations(), compilations()] == [1, 0]
    monkeypatch.setenv("XDG_CACHE_HOME", str(binary))
    assert compilations() == 1
