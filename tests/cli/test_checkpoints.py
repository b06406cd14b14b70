import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import Refused, weights_of
from onnx import numpy_helper
from replica_models import EXACT, LEVELS, assert_same_weights, convnet, tagger

RUN = {"loss": "cross-entropy", "batch_size": 10, "lr": 0.02, "seed": 5, "shard_min_elements": 0}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "saved runs"


@pytest.mark.parametrize("optimizer", [{}, {"optimizer": "lamb"}, {"optimizer": "sgd", "momentum": 0.9}], ids=str)
@pytest.mark.parametrize("build", [tagger, convnet])
def test_resuming_on_other_replicas_matches_an_unbroken_run(onnxfit, folder, tmp_path, build, optimizer):
    common = RUN | EXACT | optimizer | {"steps": 10, "schedule": "cosine", "warmup": 2}
    unbroken = onnxfit.train(*build(), **common)
    losses = onnxfit.losses
    onnxfit.train(*build(), **common, replicas=2, shard="weights", checkpoint=folder, checkpoint_every=4)
    assert sorted(path.name for path in folder.iterdir()) == ["step-00000004", "step-00000008", "step-00000010"]
    for replicas, level in [(1, "none"), (3, "none"), (3, "optimizer"), (3, "weights")]:
        copy = tmp_path / f"{replicas} {level}"
        shutil.copytree(folder / "step-00000004", copy / "step-00000004")
        tuned = onnxfit.train(*build(), **common, replicas=replicas, shard=level, checkpoint=copy, resume=True)
        assert "after step 4" in onnxfit.stderr
        assert_same_weights(tuned, unbroken)
        # The log keeps its first four lines, and loses those that the run had written after them.
        np.testing.assert_allclose(onnxfit.losses, losses, rtol=1e-9)


@pytest.mark.parametrize("level", LEVELS)
def test_resuming_on_the_same_plan_changes_no_bit(onnxfit, folder, level):
    common = RUN | {"replicas": 2, "shard": level, "accumulate": 2, "clip_norm": 0.5}
    unbroken = onnxfit.train(*convnet(np.float32), **common, epochs=3)
    onnxfit.train(*convnet(np.float32), **common, steps=4, checkpoint=folder)
    assert onnxfit.train(*convnet(np.float32), **common, epochs=3, checkpoint=folder, resume=True) == unbroken


def test_the_checkpoints_seed_holds_and_another_batch_size_goes_on_from_its_example(onnxfit, folder):
    unbroken = onnxfit.train(*convnet(), **RUN, steps=5)
    onnxfit.train(*convnet(), **RUN, steps=1, checkpoint=folder)
    assert onnxfit.train(*convnet(), **RUN | {"seed": 6}, steps=5, checkpoint=folder, resume=True) == unbroken
    onnxfit.train(*convnet(), **RUN | {"batch_size": 2}, epochs=2, checkpoint=folder, resume=True)
    assert [entry["examples"] for entry in onnxfit.log] == [10, 10, 3, 10, 10, 2, 1]
    assert "saved with --batch-size 10, and this run has --batch-size 2" in onnxfit.stderr


def test_an_empty_folder_starts_afresh_and_a_finished_run_only_writes(onnxfit, folder):
    first = onnxfit.train(*tagger(), **RUN, checkpoint=folder, resume=True)
    assert "starts afresh" in onnxfit.stderr
    assert onnxfit.train(*tagger(), **RUN, checkpoint=folder, resume=True) == first
    assert "3 steps already" in onnxfit.stderr


def with_weight(name, change):
    model, _ = tagger()
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(change(weights_of(model)[name]), name))
    return model


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (None, {"optimizer": "lamb"}, "another optimizer.*--optimizer adamw, and this run has --optimizer lamb"),
        (None, {"beta2": 0.9}, "another optimizer.*--beta2 0.999, and this run has --beta2 0.9"),
        (None, {"freeze": "up"}, 'another model: it has "up", which this run does not train'),
        (with_weight("table", lambda table: np.tile(table, (2, 1))), {}, r'"table" as f64\[13,7\].*f64\[26,7\]'),
        (with_weight("up", np.negative), {}, "another model.*other contents than .*model.onnx"),
        (None, {"resume": []}, "already holds a checkpoint, of step 3. Add --resume"),
        (None, {"checkpoint": [], "checkpoint_every": 2}, "--checkpoint-every must be used with --checkpoint"),
        (None, {"checkpoint_every": 0}, "--checkpoint-every must be at least 1"),
    ],
    ids=range(8),
)
def test_refusals(onnxfit, folder, model, options, message):
    original, arrays = tagger()
    onnxfit.train(original, arrays, **RUN, checkpoint=folder)
    with pytest.raises(Refused, match=message):
        onnxfit.train(model or original, arrays, **RUN | {"steps": 6, "checkpoint": folder, "resume": True} | options)


def test_a_checkpoint_of_format_1_resumes(onnxfit, folder):
    """The fixture's run was `RUN` for 4 steps on 2 replicas, with `--shard gradients`. It is never made again."""
    fixture = Path(__file__).parents[1] / "fixtures/checkpoint-1"
    shutil.copytree(fixture / "checkpoint", folder)
    files = fixture / "model.onnx", fixture / "data.npz"
    unbroken = onnxfit.train(*files, **RUN, **EXACT, steps=8)
    assert_same_weights(onnxfit.train(*files, **RUN, **EXACT, steps=8, checkpoint=folder, resume=True), unbroken)
    assert "after step 4" in onnxfit.stderr
