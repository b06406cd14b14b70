"""Arrays above 8 MiB, which are read from the disk batch by batch. tests/large measures the memory."""

import subprocess

import numpy as np
import pytest
import safetensors.numpy
from harness import BINARY, Refused, weights_of
from models import classified, encoder, linear

EXAMPLES = 600_000
OPTIONS = {"loss": "cross-entropy", "lr": 0.1, "steps": 5, "threads": 1}
FORMS = {
    "stored": lambda path, data: np.savez(path, **data),
    "safetensors": lambda path, data: safetensors.numpy.save_file(data, path),
    "float64": lambda path, data: np.savez(path, labels=data["labels"], x=data["x"].astype(np.float64)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_streamed_run_equals_one_from_memory(onnxfit, rng, tmp_path, form):
    model, data = linear(rng), classified(rng, EXAMPLES)
    options = OPTIONS | {"replicas": 2, "checkpoint": tmp_path / "run"}
    held = data | {"x": np.asfortranarray(data["x"])}
    expected = weights_of(onnxfit.train(model, held, **options | {"checkpoint": tmp_path / "whole"}))
    # A checkpoint knows its data by a checksum, which must not depend on the form either.
    onnxfit.train(model, held, **options | {"steps": 2})
    FORMS[form](tmp_path / "streamed.npz", data)
    actual = weights_of(onnxfit.train(model, tmp_path / "streamed.npz", resume=True, **options))
    assert all(np.array_equal(actual[name], expected[name]) for name in expected)


def test_faults_at_the_far_end_are_found_first(onnxfit, rng):
    data = {"input_ids": np.zeros((20_000, 64), np.int64), "labels": np.zeros(20_000, np.int64)}
    data["attention_mask"] = np.ones((20_000, 64), np.int64)
    data["input_ids"][-1, -1] = 11
    with pytest.raises(Refused, match='"input_ids", example 19999: index 11'):
        onnxfit.train(encoder(rng), data, head="classifier:2")
    with pytest.raises(Refused, match=r"example 19999: the float64 value 5\.5"):
        onnxfit.train(encoder(rng), data | {"input_ids": data["input_ids"] / 2}, head="classifier:2")
    path = onnxfit.data_file(data)
    with path.open("r+b") as file:
        file.seek(10_000_000)
        file.write(b"\1")
    with pytest.raises(Refused, match='"input_ids": the archive is cut short or damaged'):
        onnxfit.train(encoder(rng), path, head="classifier:2")


def test_a_file_that_is_overwritten_ends_the_run(onnxfit, rng, tmp_path):
    path = onnxfit.data_file(classified(rng, EXAMPLES))
    options = [f"--data={path}", f"--out={tmp_path}/out.onnx", "--loss=cross-entropy", "--epochs=1000", "--threads=1"]
    command = [BINARY, "train", onnxfit.model_file(linear(rng)), *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline().startswith("Training")
        path.write_bytes(b"")
        assert "the data file was changed while it was being read" in process.stderr.read()
    assert process.returncode == 2
