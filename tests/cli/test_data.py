"""The forms that data comes in, through `run`."""

import zipfile
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from harness import declare, make_model, node, run_onnxruntime
from models import floats, linear


def save_zip64(path, x):
    """As for a file above 4 GB, with 64-bit sizes and offsets throughout."""
    with mock.patch.object(zipfile, "ZIP64_LIMIT", 0):
        np.savez(path, other=x.T, x=x)
    assert b"PK\6\6" in path.read_bytes()


def save_version_3(path, x):
    with zipfile.ZipFile(path, "w") as archive, archive.open("x.npy", "w") as entry:
        np.lib.format.write_array(entry, x, version=(3, 0))


FORMS = {
    "zip64": save_zip64,
    "npy_version_3": save_version_3,
    "stored": lambda path, x: np.savez(path, x=x),
    "compressed": lambda path, x: np.savez_compressed(path, x=x),
    "safetensors": lambda path, x: safetensors.numpy.save_file({"x": x}, path, {"note": "kept"}),
    "fortran_order": lambda path, x: np.savez(path, x=np.asfortranarray(x)),
    "big_endian": lambda path, x: np.savez(path, x=x.astype(">f4")),
    "float64": lambda path, x: np.savez(path, x=x.astype(np.float64)),
    "float16": lambda path, x: np.savez(path, x=x.astype(np.float16)),
    "int32": lambda path, x: np.savez(path, x=x.astype(np.int32)),
    "all_at_once": lambda path, x: np.savez_compressed(path, x=np.asfortranarray(x.astype(">i8"))),
    "uint8": lambda path, x: np.savez(path, x=x.astype(np.uint8)),
    "with_unused_text": lambda path, x: np.savez(path, x=x, names=np.array(["a", "b"]), objects=np.array([{}, None])),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_result(onnxfit, rng, tmp_path, form):
    model, x = linear(rng), rng.integers(200, size=(7, 4)).astype(np.float32)
    path = tmp_path / "my données.npz"
    FORMS[form](path, x)
    np.testing.assert_allclose(onnxfit.run(model, path)["y"], run_onnxruntime(model, {"x": x})["y"], rtol=1e-5)


@pytest.mark.parametrize(("loss", "outputs"), [("cross-entropy", 3), ("bce", 1), ("mse", 1), ("l1", 1)])
def test_every_form_of_labels_gives_the_same_loss(onnxfit, rng, loss, outputs):
    model, x, labels = linear(rng, outputs), floats(rng, 6, 4), np.array([0, 1, 1, 0, 1, 0])
    forms = [labels, labels[:, None], labels.astype(bool), labels.astype(">i4")[:, None], labels.astype(np.float64)]
    assert len({onnxfit.eval(model, {"x": x, "labels": form}, loss=loss)["loss"] for form in forms}) == 1


def test_label_names_may_be_big_endian(onnxfit, rng):
    data = {"x": floats(rng, 3, 4), "labels": np.arange(3), "label_names": np.array(["a", "é", "猫"], ">U1")}
    tuned = onnxfit.train(linear(rng), data, loss="cross-entropy")
    assert [entry.value for entry in tuned.metadata_props] == ['["a","é","猫"]']


@pytest.mark.parametrize(("declared", "options"), [("n", {"batch_size": 3}), (1, {}), (4, {})])
def test_batches_are_joined_again(onnxfit, rng, declared, options):
    data = {"x": rng.normal(size=(7, 4)).astype(np.float32)}
    expected = run_onnxruntime(linear(np.random.default_rng(1)), data)["y"]
    actual = onnxfit.run(linear(np.random.default_rng(1), batch=declared), data, **options)["y"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_an_input_that_decides_a_shape_is_compiled_in_by_value(onnxfit):
    nodes = [node("Slice", ["x", "start", "end", "axis"], ["part"]), node("ReduceSum", ["part", "axis"], ["y"])]
    inputs = [declare("x", ["n", 4]), declare("end", ["n"], np.int64)]
    model = make_model(nodes, inputs, [declare("y", ["n", 1])], {"start": [0], "axis": [1]})
    outputs = onnxfit.run(model, {"x": np.ones((3, 4)), "end": np.array([1, 3, 1])}, batch_size=1)
    assert outputs["y"].tolist() == [[1], [3], [1]]
