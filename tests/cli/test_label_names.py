"""Label names on their way from the data to the tuned model."""

import json

import numpy as np
import onnx
import pytest
import safetensors.numpy
from harness import Refused
from models import classified, linear

NAMES = ["a", 'é "冷"', "🐈"]


def metadata(model):
    onnx.checker.check_model(model)  # Which rejects a key that is there twice.
    return {entry.key: entry.value for entry in model.metadata_props}


def test_names_join_the_models_own_metadata(onnxfit, rng, tmp_path):
    model = linear(rng)
    onnx.helper.set_model_props(model, {"author": "me"})
    path = tmp_path / "data.safetensors"
    safetensors.numpy.save_file(classified(rng), path, {"label_names": json.dumps(NAMES)})
    for data in (path, classified(rng) | {"label_names": np.array(NAMES)}):
        found = metadata(onnxfit.train(model, data, loss="cross-entropy"))
        assert (json.loads(found.pop("label_names")), found) == (NAMES, {"author": "me"})


def test_names_last_until_a_new_head(onnxfit, rng):
    tuned = onnxfit.train(linear(rng), classified(rng) | {"label_names": NAMES}, loss="cross-entropy")
    assert metadata(onnxfit.train(tuned, classified(rng), loss="cross-entropy")) == metadata(tuned)
    assert metadata(onnxfit.train(tuned, classified(rng), head="classifier:3")) == {}
    others = classified(rng) | {"label_names": ["x", "y", "z"]}
    assert metadata(onnxfit.train(tuned, others, head="classifier:3")) == {"label_names": '["x","y","z"]'}
    with pytest.raises(Refused, match="add --head classifier:3"):
        onnxfit.train(tuned, others, loss="cross-entropy")


def test_names_travel_in_an_adapter(onnxfit, rng, tmp_path):
    adapter, merged = tmp_path / "adapter.safetensors", tmp_path / "merged.onnx"
    data = classified(rng) | {"label_names": NAMES}
    onnxfit.train(linear(rng), data, loss="cross-entropy", lora=1, lora_target="*", adapter_out=adapter)
    onnxfit("merge", tmp_path / "model.onnx", adapter=adapter, out=merged)
    assert json.loads(metadata(onnx.load(merged))["label_names"]) == NAMES


def test_held_out_data_must_number_its_classes_alike(onnxfit, rng):
    data = classified(rng) | {"label_names": NAMES}
    shifted = onnxfit.data_file(classified(rng) | {"label_names": ["a", "🐈"]}, "test.npz")
    with pytest.raises(Refused, match=r'test\.npz: its class 1 is "🐈", but in .*data\.npz it is "é'):
        onnxfit.train(linear(rng), data, loss="cross-entropy", eval_data=shifted)
    with pytest.raises(Refused, match=r"but in .*model\.onnx"):
        onnxfit.eval(onnxfit.train(linear(rng), data, loss="cross-entropy"), shifted, loss="cross-entropy")
