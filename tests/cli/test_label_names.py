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


def test_resuming_keeps_the_names_and_refuses_others(onnxfit, rng, tmp_path):
    model, options = linear(rng), {"head": "classifier:3", "checkpoint": tmp_path / "saved", "resume": True}
    onnxfit.train(model, classified(rng) | {"label_names": NAMES}, **options)
    renumbered = onnxfit.data_file(classified(rng) | {"label_names": NAMES[::-1]}, "other.npz")
    for data, held_out in [(renumbered, []), (classified(rng), renumbered)]:
        with pytest.raises(Refused, match=r'other\.npz: its class 0 is "🐈", but in .*step-00000001 it is "a"'):
            onnxfit.train(model, data, **options, eval_data=held_out, epochs=2)
    assert json.loads(metadata(onnxfit.train(model, classified(rng), **options, epochs=2))["label_names"]) == NAMES


def test_held_out_data_is_compared_with_the_model_too(onnxfit, rng):
    tuned = onnxfit.train(linear(rng), classified(rng) | {"label_names": NAMES}, loss="cross-entropy")
    renumbered = onnxfit.data_file(classified(rng) | {"label_names": NAMES[::-1]}, "other.npz")
    with pytest.raises(Refused, match=r"other\.npz: its class 0 .* but in .*model\.onnx"):
        onnxfit.train(tuned, classified(rng), loss="cross-entropy", eval_data=renumbered)
    onnxfit.run(tuned, renumbered)
    assert "The outputs are in the order of the model's classes" in onnxfit.stderr


@pytest.mark.parametrize(
    ("kind", "trained", "other"),
    [
        ("numbers", {"columns": ["a"], "mean": [1], "std": [2]}, {"mean": [3]}),
        ("numbers", {"columns": ["a", "b"]}, {"columns": ["b", "a"]}),
        ("images", {"scale": 1, "mean": [0.5], "std": [0.5]}, {"std": [0.25]}),
    ],
    ids=["scaled", "reordered", "pixels"],
)
def test_inputs_must_be_scaled_alike_on_every_path(onnxfit, rng, tmp_path, kind, trained, other):
    model, options = linear(rng), {"loss": "cross-entropy", "checkpoint": tmp_path / "saved", "resume": True}
    same, scaled = (classified(rng) | {"preparation": json.dumps({kind: how})} for how in (trained, trained | other))
    tuned = onnxfit.train(model, same, **options)
    onnxfit.run(tuned, same)
    for use in [
        lambda: onnxfit.run(tuned, scaled),
        lambda: onnxfit.train(tuned, scaled, loss="cross-entropy"),
        lambda: onnxfit.train(model, scaled, **options, epochs=2),
    ]:
        with pytest.raises(Refused, match="are not chosen and scaled like those of"):
            use()
    onnxfit.train(tuned, scaled, head="classifier:3")
    assert "are not chosen and scaled like" in onnxfit.stderr
