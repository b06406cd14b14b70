"""--early-stopping, --keep-best and --eval-every, on held-out data whose loss first falls and then rises."""

import numpy as np
import pytest
from harness import Refused, declare, make_model, node, weights_of
from replica_models import EXACT, assert_same_weights, convnet

# SGD takes w to 1 - 0.9^t, which is nearest to the held-out 0.5 after step 7.
MODEL = make_model(
    [node("MatMul", ["x", "w"], ["y"])],
    [declare("x", ["n", 1])],
    [declare("y", ["n", 1])],
    {"w": np.zeros((1, 1), np.float32)},
)
DATA = {"x": np.ones((4, 1), np.float32), "labels": np.ones(4, np.float32)}


@pytest.fixture
def train(onnxfit):
    def steps_in_the_result(target=0.5, **options):
        held_out = onnxfit.data_file(DATA | {"labels": np.full(4, target, np.float32)}, "held_out.npz")
        options = {"loss": "mse", "optimizer": "sgd", "lr": 0.05, "steps": 20, "eval_data": held_out} | options
        return pytest.approx(
            np.log(1 - weights_of(onnxfit.train(MODEL, DATA, **options))["w"].item()) / np.log(0.9), 1e-4
        )

    return steps_in_the_result


@pytest.mark.parametrize("spread", [{}, {"replicas": 3, "shard": "weights", "shard_min_elements": 0}], ids=str)
def test_stopping_and_keeping(onnxfit, train, spread):
    assert train(early_stopping=2, **spread) == 9
    assert "Stopped early, after step 9" in onnxfit.stderr
    assert train(keep_best=True, **spread) == 7
    assert len(onnxfit.log) == 20
    assert train(early_stopping=2, keep_best=True, eval_every=3, **spread) == 6
    assert [entry["step"] for entry in onnxfit.log if "eval_loss" in entry] == [3, 6, 9, 12]
    assert f"{(0.5 - 0.9**6) ** 2:.4f}"[:-1] in onnxfit.stdout


@pytest.mark.parametrize(("broken_at", "kept"), [(2, 2), (6, 6), (7, 7), (10, 6)])
def test_resuming_gives_the_unbroken_runs_result(onnxfit, train, tmp_path, broken_at, kept):
    options = {"early_stopping": 2, "keep_best": True, "eval_every": 3, "checkpoint": tmp_path / "run", "resume": True}
    for _ in range(2):
        assert train(steps=broken_at, **options) == kept
    for _ in range(2):
        assert train(**options, replicas=2) == 6
        assert len(onnxfit.log) == 12
    assert "stopped early already" in onnxfit.stderr


def test_resuming_with_other_options(onnxfit, train, tmp_path):
    saved = {"checkpoint": tmp_path / "run", "resume": True}
    train(early_stopping=2, keep_best=True, **saved)
    with pytest.raises(Refused, match="saved with --keep-best, and this run has no --keep-best"):
        train(**saved)
    assert train(target=-1, early_stopping=2, keep_best=True, **saved) == 10
    assert "earlier evaluations no longer count" in onnxfit.stderr


def test_the_best_accuracy_brings_its_batch_norm_statistics(onnxfit):
    model, data = convnet()
    held_out = onnxfit.data_file(data | {"labels": (data["labels"] + 1) % 3}, "held_out.npz")
    options = EXACT | {"loss": "cross-entropy", "lr": 0.05, "eval_data": held_out}
    kept = onnxfit.train(model, data, **options, epochs=8, keep_best=True, monitor="accuracy")
    best = 1 + int(np.argmax([entry["eval_accuracy"] for entry in onnxfit.log]))
    assert best < 8
    assert_same_weights(kept, onnxfit.train(model, data, **options, epochs=best), 0)


def test_refusals(onnxfit, train):
    with pytest.raises(Refused, match="--keep-best must be used with --eval-data"):
        onnxfit.train(MODEL, DATA, loss="mse", keep_best=True)
    for options, message in [({"monitor": "accuracy"}, "no accuracy"), ({"early_stopping": 0}, "at least 1")]:
        with pytest.raises(Refused, match=message):
            train(**options)
