"""Weights and moments that are narrow, or that lie in files."""

import numpy as np
import onnx
import pytest
import safetensors.numpy
from harness import SANITIZED, declare, make_model, node, resident_bytes, weights_of
from models import floats

RUN = {"loss": "cross-entropy", "lr": 1e-3, "threads": 1, "batch_size": 128}


def deep(rng, width=192, layers=12, dtype=np.float32):
    """A table that is also the last layer, as in a small language model."""
    weights = {"table": floats(rng, 300, width) / 4} | {
        f"w{i}": floats(rng, width, width) / width**0.5 for i in range(layers)
    }
    nodes = [node("Gather", ["table", "ids"], ["h0"])]
    for i in range(layers):
        nodes += [node("Gemm", [f"h{i}", f"w{i}"], [f"z{i}"], transB=i % 2), node("Tanh", [f"z{i}"], [f"h{i + 1}"])]
    nodes += [node("Gemm", [f"h{layers}", "table"], ["y"], transB=1)]
    weights = {name: x.astype(dtype) for name, x in weights.items()}
    model = make_model(nodes, [declare("ids", ["n"], np.int64)], [declare("y", ["n", 300], dtype)], weights)
    return model, {"ids": rng.integers(300, size=256), "labels": rng.integers(300, size=256)}


def saved(model, path):
    onnx.save(model, path, save_as_external_data=True)
    return path


def test_frozen_halves_stay_halves_and_compute_as_floats_do(onnxfit, rng, tmp_path):
    half, data = deep(rng, dtype=np.float16)
    wide = {name: x.astype(np.float32) for name, x in weights_of(half).items()}
    whole = make_model(half.graph.node, half.graph.input, [declare("y", ["n", 300])], wide)
    run = RUN | {"train": "w0", "steps": 3}
    onnxfit.train(whole, data, **run)
    expected = onnxfit.losses
    path = saved(half, tmp_path / "half.onnx")
    for more in ({}, {"page_weights": True, "recompute": "all"}):
        onnxfit.train(path, data, **run, **more, profile=True)
        np.testing.assert_allclose(onnxfit.losses, expected, rtol=1e-5)
        assert onnxfit.oracle_calls() == 0
    floats_bytes = sum(x.nbytes for x in wide.values())
    assert onnxfit.plan(path, data, **run)["memory"]["weights"] == (floats_bytes + wide["w0"].nbytes) // 2


@pytest.mark.parametrize("optimizer", ["adamw", "lamb", "rmsprop"])
def test_bf16_moments_follow_float32s_in_half_the_memory(onnxfit, rng, optimizer):
    model, data = deep(rng, layers=2)
    run = RUN | {"optimizer": optimizer, "steps": 20}
    onnxfit.train(model, data, **run)
    expected = onnxfit.losses
    onnxfit.train(model, data, **run, optimizer_state="bf16", profile=True)
    assert onnxfit.oracle_calls() == 0
    assert onnxfit.losses != expected
    np.testing.assert_allclose(onnxfit.losses, expected, rtol=5e-3)
    sizes = [onnxfit.plan(model, data, **run, optimizer_state=name)["memory"]["optimizer"] for name in ("fp32", "bf16")]
    assert sizes[1] * 2 == sizes[0]


def test_a_moment_grows_by_less_than_its_last_digit(onnxfit, rng, tmp_path):
    """A constant gradient g gives v = g^2 (1 - beta2^steps). Rounded to the nearest, v stalls at a third of g^2."""
    model = make_model(
        [node("MatMul", ["x", "w"], ["y"])],
        [declare("x", ["n", 2048])],
        [declare("y", ["n", 1])],
        {"w": floats(rng, 2048, 1)},
    )
    x = floats(rng, 1, 2048)
    onnxfit.train(
        model, {"x": x}, loss="output:y", steps=2000, optimizer_state="bf16", checkpoint=tmp_path / "run", threads=1
    )
    (shard,) = (tmp_path / "run").glob("*/*.safetensors")
    (moment,) = [each["data"] for name, each in safetensors.deserialize(shard.read_bytes()) if "::v/" in name]
    v = (np.frombuffer(moment, np.uint16).astype(np.uint32) << 16).view(np.float32)
    assert np.mean(v / x[0] ** 2) == pytest.approx(1 - 0.999**2000, 0.02)


@pytest.mark.parametrize("options", [{}, {"sparse_updates": True}, {"replicas": 2, "shard": "optimizer"}])
def test_a_large_tables_moments_are_narrow_too(onnxfit, rng, options):
    nodes = [node("Gather", ["table", "ids"], ["h"]), node("MatMul", ["h", "w"], ["y"])]
    weights = {"table": floats(rng, 9000, 8), "w": floats(rng, 8, 3)}
    model = make_model(nodes, [declare("ids", ["n"], np.int64)], [declare("y", ["n", 3])], weights)
    data = {"ids": rng.integers(9000, size=256), "labels": rng.integers(3, size=256)}
    expected = weights_of(onnxfit.train(model, data, **RUN, steps=6, **options))["table"]
    found = weights_of(onnxfit.train(model, data, **RUN, steps=6, **options, optimizer_state="bf16", profile=True))[
        "table"
    ]
    assert onnxfit.oracle_calls() == 0
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("state", ["fp32", "bf16"])
def test_offloading_and_resuming_change_no_bit(onnxfit, rng, tmp_path, state):
    model, data = deep(rng)
    run = RUN | {"optimizer_state": state}
    expected = onnxfit.train(model, data, **run, steps=5)
    run |= {"offload": tmp_path / "disk", "checkpoint": tmp_path / "run"}
    onnxfit.train(model, data, **run, steps=2)
    assert onnxfit.train(model, data, **run, steps=5, resume=True) == expected
    assert not list((tmp_path / "disk").iterdir())
    run.pop("checkpoint")
    kept, offloaded = (onnxfit.plan(model, data, **options)["memory"] for options in (RUN, run))
    assert offloaded["optimizer"] == 0
    assert offloaded["activations"] < kept["activations"]


@pytest.mark.skipif(SANITIZED, reason="the sanitizer has memory of its own")
def test_a_limit_below_the_frozen_weights_is_kept(onnxfit, rng, tmp_path):
    model, data = deep(rng, width=1024, layers=40)
    path = saved(model, tmp_path / "deep.onnx")
    run = RUN | {"train": "w0", "steps": 2, "batch_size": 8}
    onnxfit.train(path, data, **run)
    expected = onnxfit.losses
    assert resident_bytes(onnxfit, path, data, **run, memory_limit="120MB") < 120e6
    assert "--page-weights" in onnxfit.stderr
    np.testing.assert_allclose(onnxfit.losses, expected, rtol=1e-6)
