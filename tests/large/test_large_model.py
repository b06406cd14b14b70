"""A model beyond Protocol Buffers' limit of 2 GB. It needs 4.4 GB of disk."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import declare, make_model, node

LAYERS, WIDTH, RATE = 33, 4096, 0.01
LAYER_BYTES = 4 * WIDTH * WIDTH


@pytest.fixture
def folder(tmp_path):
    """pytest would keep these gigabytes for several runs."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def write_model(folder, rng):
    """A chain of matrix products, of which the last starts past 2**31 bytes into the data file."""
    nodes = [node("MatMul", [f"h{i}", f"w{i}"], [f"h{i + 1}"]) for i in range(LAYERS)]
    model = make_model(nodes, [declare("h0", ["n", WIDTH])], [declare(f"h{LAYERS}", ["n", WIDTH])])
    with (folder / "weights.bin").open("wb") as file:
        for i in range(LAYERS):
            # A variance of 1 / WIDTH keeps the activations' size.
            ((rng.random((WIDTH, WIDTH), np.float32) - 0.5) * np.float32(np.sqrt(12 / WIDTH))).tofile(file)
            tensor = model.graph.initializer.add(name=f"w{i}", dims=[WIDTH, WIDTH], data_type=onnx.TensorProto.FLOAT)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": "weights.bin", "offset": i * LAYER_BYTES, "length": LAYER_BYTES}.items():
                tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return np.memmap(folder / "weights.bin", np.float32, "r", shape=(LAYERS, WIDTH, WIDTH))


def expected_step(weights, x, labels):
    """The outputs before and after one step of SGD on the mean squared error."""
    activations = [x]
    for w in weights:
        activations.append(activations[-1] @ w)
    slopes = [2 * (activations[-1] - labels) / labels.size]
    for w in weights[:0:-1]:
        slopes.insert(0, slopes[0] @ w.T)
    for w, features, slope in zip(weights, activations[:-1], slopes, strict=True):
        x = x @ w - RATE * (x @ features.T) @ slope
    return activations[-1], x


def test_trains_a_step_and_loads_in_onnx_runtime(onnxfit, rng, folder):
    weights = write_model(folder, rng)
    assert weights.nbytes > 2.2e9
    x, labels = rng.standard_normal((2, 4, WIDTH), np.float32)
    data, tuned = onnxfit.data_file({"h0": x, "labels": labels}), folder / "tuned.onnx"
    onnxfit("train", folder / "model.onnx", data=data, out=tuned, loss="mse", optimizer="sgd", lr=RATE, steps=1)

    before, after = expected_step(weights, x, labels)
    assert np.abs(after - before).mean() > 0.1
    session = onnxruntime.InferenceSession(tuned, providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(None, {"h0": x})[0], after, atol=1e-3)
