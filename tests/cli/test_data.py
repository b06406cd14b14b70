"""The forms that data comes in, through `run`."""

import numpy as np
import pytest
import safetensors.numpy
from harness import declare, make_model, node, run_onnxruntime
from models import linear

FORMS = {
    "stored": lambda path, x: np.savez(path, x=x),
    "compressed": lambda path, x: np.savez_compressed(path, x=x),
    "safetensors": lambda path, x: safetensors.numpy.save_file({"x": x}, path, {"note": "kept"}),
    "fortran_order": lambda path, x: np.savez(path, x=np.asfortranarray(x)),
    "big_endian": lambda path, x: np.savez(path, x=x.astype(">f4")),
    "float64": lambda path, x: np.savez(path, x=x.astype(np.float64)),
    "uint8": lambda path, x: np.savez(path, x=x.astype(np.uint8)),
    "with_unused_text": lambda path, x: np.savez(path, x=x, names=np.array(["a", "b"]), objects=np.array([{}, None])),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_result(onnxfit, rng, tmp_path, form):
    model, x = linear(rng), rng.integers(200, size=(7, 4)).astype(np.float32)
    path = tmp_path / "my données.npz"
    FORMS[form](path, x)
    np.testing.assert_allclose(onnxfit.run(model, path)["y"], run_onnxruntime(model, {"x": x})["y"], rtol=1e-5)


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
