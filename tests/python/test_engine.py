"""What a Model shares with the command through their one engine, and what it keeps from call to call."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import run_onnxruntime
from models import classified, encoder, texts
from numpy.testing import assert_allclose
from split_models import decoder

import onnxfit

ROOT = Path(__file__).resolve().parents[2]
OPTIONS = {"loss": "next-token", "lr": 0.01, "threads": 2, "batch_size": 4, "shard_min_elements": 1}
MESHES = [{"replicas": 2}, {"replicas": 2, "shard": "weights"}, {"tensor_parallel": 2}, {"pipeline": 2}]


@pytest.fixture
def dumps(tmp_path, monkeypatch):
    """The names of the passes that have run, in order."""
    (folder := tmp_path / "dumps").mkdir()
    monkeypatch.setenv("ONNXFIT_DUMP", str(folder))
    return lambda: [path.stem.split("-", 1)[1] for path in sorted(folder.iterdir(), key=number_of)]


def number_of(path):
    return int(path.name.split("-")[0])


def padded(arrays):
    return {name: np.pad(x, [(0, 0), (0, 20)]) if x.ndim == 2 else x for name, x in arrays.items()}


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_a_model_on_a_mesh_is_the_command_on_it(command, tmp_path, mesh):
    source, arrays = decoder(np.float32)
    expected = command.train(source, arrays, epochs=2, **OPTIONS, **mesh)
    model = onnxfit.Model(tmp_path / "model.onnx", **OPTIONS, **mesh)
    model.fit(arrays), model.fit(arrays)
    model.save(tmp_path / "saved.onnx")
    assert onnx.load(tmp_path / "saved.onnx").SerializeToString() == expected.SerializeToString()

    alone = onnxfit.Model(tmp_path / "saved.onnx", **OPTIONS)
    for name, value in run_onnxruntime(expected, arrays).items():
        assert_allclose(model.predict(arrays)[name], value, rtol=1e-4, atol=1e-4)
    for name, value in alone.gradients(arrays).items():
        assert_allclose(model.gradients(arrays)[name], value, rtol=1e-3, atol=1e-5)
    assert model.evaluate(arrays).loss == pytest.approx(alone.evaluate(arrays).loss, rel=1e-5)
    assert model.step(arrays).loss == pytest.approx(alone.step(arrays).loss, rel=1e-5)


def test_the_weights_and_moments_follow_from_mesh_to_mesh(command, tmp_path):
    source, arrays = decoder(np.float32)
    command.train(source, arrays, epochs=len(MESHES), eps=1e-3, **OPTIONS)
    model = onnxfit.Model(tmp_path / "model.onnx", eps=1e-3, **OPTIONS)
    plain = dict.fromkeys(name for mesh in MESHES for name in mesh)
    losses = [report.loss for mesh in MESHES for report in model.fit(arrays, **plain | mesh).steps]
    assert_allclose(losses, command.losses, rtol=1e-4)


def test_a_second_fit_and_a_new_rate_import_and_compile_nothing(command, dumps):
    source, arrays = decoder(np.float32)
    model = onnxfit.Model(command.model_file(source), **OPTIONS)
    model.fit(arrays)
    before = dumps()
    model.fit(arrays, lr=0.5, schedule="cosine", epochs=2)
    model.step({name: x[:4] for name, x in arrays.items()}, lr=0.1)
    assert dumps() == before


def test_a_head_and_held_out_data_cost_three_imports(command, rng, dumps):
    arrays = padded(texts(rng, 20))
    command.train(encoder(rng), arrays, head="classifier:3", eval_data=command.data_file(arrays, "held_out.npz"))
    passes = dumps()
    first_compile = max(i for i in range(passes.index("decompose")) if passes[i] == "import")
    assert passes[:first_compile].count("import") == 3


@pytest.mark.parametrize("way", ["batches", "step"])
def test_batches_lose_their_padding_as_arrays_do(command, tmp_path, rng, dumps, way):
    path, arrays = command.model_file(encoder(rng, projects=True)), padded(texts(rng))
    kept, cut = (onnxfit.Model(path, head="classifier:3", lr=0.1, keep_padding=keeps) for keeps in (True, False))
    kept.step(arrays), cut.step({name: x[:, :6] if x.ndim == 2 else x for name, x in arrays.items()})
    expected = kept.step(arrays).loss
    loss = cut.fit([arrays]).steps[0].loss if way == "batches" else cut.step(arrays).loss
    assert loss == pytest.approx(expected, rel=1e-5)
    step = max((tmp_path / "dumps").glob("*-fuse.ir"), key=number_of).read_text()
    assert "onnxfit::rows/" in step


def test_evaluate_refuses_classes_that_are_numbered_otherwise(command, path, rng):
    arrays = classified(rng)
    model = onnxfit.Model(path, head="classifier:3")
    model.fit(command.data_file(arrays | {"label_names": ["ant", "bee", "cat"]}, "train.npz"))
    other = command.data_file(arrays | {"label_names": ["bee", "cat", "dog"]}, "test.npz")
    for call in (model.evaluate, model.fit):
        with pytest.raises(onnxfit.UserError, match='its class 0 is "bee"'):
            call(other)


@pytest.mark.parametrize(
    "change", [{"loss": "mse"}, {"dropout": 0.1}, {"class_weights": "1,2,3"}, {"no_decay": "b"}, {"eval_every": 1}]
)
def test_a_changed_option_is_named_on_resuming(command, path, tmp_path, rng, change):
    arrays = classified(rng) | {"labels": np.eye(3, dtype=np.float32)[np.arange(10) % 3]}
    options = {"loss": "cross-entropy", "checkpoint": tmp_path / "run", "eval_data": command.data_file(arrays)}
    command.train(path, arrays, steps=1, **options)
    command.train(path, arrays, steps=2, resume=True, **options | change)
    flag = "--" + next(iter(change)).replace("_", "-")
    assert f"and this run has {flag} " in command.stderr
    assert flag in json.dumps(json.loads((tmp_path / "run/step-00000002/manifest.json").read_text())["settings"])


def test_the_generated_files_follow_the_table(python):
    python(ROOT / "tools/generate.py", "--check")
