"""Infinities and NaN: what is blamed, what is left standing, and --skip-nonfinite."""

import numpy as np
import pytest
from harness import Refused, declare, make_model, mpirun, node, weights_of
from jobs import checkpoints_in, kept_model
from models import floats
from replica_models import convnet

STEPS = {"loss": "mse", "batch_size": 4, "no_shuffle": True, "lr": 0.01, "shard_min_elements": 0, "threads": 1}
SPREADS = [
    {},
    {"accumulate": 2, "clip_norm": 1},
    {"replicas": 4, "shard": "weights", "shard_group": 2},
    {"tensor_parallel": 2, "pipeline": 2},
]
BAD = 9  # An example of the third step.


def trap(rng, operator):
    """Looks tokens up in a large table, and takes `operator` of a hidden layer's square times the input `gain`."""
    nodes = [
        node("Gather", ["table", "ids"], ["embedded"]),
        node("MatMul", ["embedded", "up"], ["wide"]),
        node("Mul", ["wide", "wide"], ["squared"]),
        node("Mul", ["squared", "gain"], ["scaled"], name="scale"),
        node(operator, ["scaled"], ["active"], name="trap"),
        node("MatMul", ["active", "down"], ["narrow"]),
        node("MatMul", ["narrow", "last"], ["y"]),
    ]
    weights = {
        "table": floats(rng, 40, 6),
        "up": floats(rng, 6, 8),
        "down": floats(rng, 8, 6),
        "last": floats(rng, 6, 2),
    }
    inputs = [declare("ids", ["n"], np.int64), declare("gain", ["n", 1])]
    arrays = {"ids": rng.integers(40, size=20), "gain": np.ones((20, 1), np.float32), "labels": floats(rng, 20, 2)}
    return make_model(nodes, inputs, [declare("y", ["n", 2])], weights), arrays


# The square root of 0 is finite, and only its slope is not.
FAULTS = {
    "loss": ("Log", 0, 'the loss is not finite: Log "trap" produced -infinity'),
    "gradient": ("Sqrt", 0, 'a gradient .* is not finite: the gradient of Sqrt "trap" produced (-?infinity|NaN)'),
    "NaN": ("Sqrt", -1, 'the loss is not finite: Sqrt "trap" produced NaN'),
}


def spoiled(rng, fault):
    operator, gain, message = FAULTS[fault]
    model, arrays = trap(rng, operator)
    arrays["gain"][BAD] = gain
    return model, arrays, "error: step 3: " + message


@pytest.mark.parametrize("spread", SPREADS, ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_step_and_the_node_are_named_and_the_last_checkpoint_stands(onnxfit, rng, tmp_path, fault, spread):
    model, arrays, message = spoiled(rng, fault)
    with pytest.raises(Refused, match=message):
        onnxfit.train(model, arrays, **STEPS, **spread, checkpoint=tmp_path / "saved", checkpoint_every=1)
    assert checkpoints_in(tmp_path / "saved") == [1, 2]
    assert not list(tmp_path.glob("**/tuned.onnx"))


@pytest.mark.parametrize("spread", SPREADS, ids=str)
def test_the_weights_from_before_are_kept(onnxfit, rng, tmp_path, spread):
    model, arrays, message = spoiled(rng, "loss")
    expected = onnxfit.train(model, arrays, **STEPS, **spread, steps=2)
    with pytest.raises(Refused, match=message):
        onnxfit.train(model, arrays, **STEPS, **spread)
    assert kept_model(onnxfit) == (2, expected)
    options = STEPS | spread | {"checkpoint": tmp_path / "saved", "resume": True}
    with pytest.raises(Refused, match=message + ".*The weights of step 2 are in the checkpoint"):
        onnxfit.train(model, arrays, **options)
    assert onnxfit.train(model, arrays, **options, steps=2) == expected


def test_a_held_out_evaluation_that_fails_keeps_the_weights(onnxfit, rng):
    model, arrays, _ = spoiled(rng, "loss")
    sound = without_third_step(arrays)
    expected = onnxfit.train(model, sound, **STEPS)
    with pytest.raises(Refused, match=r"test\.npz: the loss is \S+ on examples 8 to 11"):
        onnxfit.train(model, sound, **STEPS, eval_data=onnxfit.data_file(arrays, "test.npz"))
    assert kept_model(onnxfit) == (4, expected)


def test_the_best_weights_are_kept_beside_the_checkpoint(onnxfit, rng, tmp_path):
    model, arrays, message = spoiled(rng, "loss")
    # Each step moves away from these labels, so the first is the best.
    first = {name: array[:4] for name, array in arrays.items()}
    outputs = onnxfit.run(model, first)["y"]
    held_out = onnxfit.data_file(first | {"labels": outputs}, "test.npz")
    expected = onnxfit.train(model, arrays, **STEPS, steps=1)
    best = {"eval_data": held_out, "eval_every": 1, "keep_best": True, "checkpoint": tmp_path / "saved"}
    with pytest.raises(Refused, match=message + ".*step 2 are in the checkpoint"):
        onnxfit.train(model, arrays, **STEPS, **best)
    assert kept_model(onnxfit) == (1, expected)


def test_all_ranks_stop_with_one_message(onnxfit, rng):
    model, arrays, message = spoiled(rng, "gradient")
    onnxfit.launcher = mpirun(2)
    with pytest.raises(Refused, match=message) as refusal:
        onnxfit.train(model, arrays, **STEPS, shard="gradients")
    assert str(refusal.value).count("error:") == 1
    assert kept_model(onnxfit)[0] == 2


def without_third_step(arrays):
    return {name: np.delete(array, range(8, 12), 0) for name, array in arrays.items()}


OPTIMIZERS = [
    {"optimizer": "sgd", "momentum": 0.9, "nesterov": True, "lr": 1e-4},
    {"optimizer": "adam", "sparse_updates": True},
    *({"optimizer": name} for name in ("lamb", "adamax", "adagrad", "adadelta")),
    {"optimizer": "rmsprop", "momentum": 0.5},
]


@pytest.mark.parametrize("options", SPREADS + OPTIMIZERS, ids=str)
def test_a_skipped_step_is_as_if_its_batch_were_not_there(onnxfit, rng, options):
    model, arrays, _ = spoiled(rng, "gradient")
    options = STEPS | {"weight_decay": 0.1, "skip_nonfinite": True} | options
    expected = onnxfit.train(model, without_third_step(arrays), **options)
    assert not any("skipped" in entry for entry in onnxfit.log)
    assert onnxfit.train(model, arrays, **options) == expected
    assert [entry["step"] for entry in onnxfit.log if entry.get("skipped")] == [3]
    assert "Step 3 is skipped" in onnxfit.stderr


def test_skipping_alone_changes_nothing_and_survives_resuming(onnxfit, rng, tmp_path):
    model, arrays, _ = spoiled(rng, "loss")
    expected = weights_of(onnxfit.train(model, without_third_step(arrays), **STEPS))
    options = STEPS | {"skip_nonfinite": True, "checkpoint": tmp_path / "saved", "resume": True}
    onnxfit.train(model, arrays, **options, steps=3, report=tmp_path / "report.html")
    for name, value in weights_of(onnxfit.train(model, arrays, **options)).items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-5, atol=1e-6)
    assert [loss is None for loss in onnxfit.losses] == [False, False, True, False, False]


@pytest.mark.parametrize("spread", [{}, {"accumulate": 2, "replicas": 2}], ids=str)
def test_running_statistics(onnxfit, spread):
    model, arrays = convnet(np.float32)
    options = STEPS | spread | {"loss": "cross-entropy"}
    two_steps = onnxfit.train(model, arrays, **options, steps=2, skip_nonfinite=True)
    # Its square overflows, so the variance is infinite, the normalised values are 0, and the loss is finite.
    arrays["x"][BAD + 2] *= 1e25
    with pytest.raises(Refused, match=r'step 3: .*BatchNormalization "normal" produced'):
        onnxfit.train(model, arrays, **options)
    assert onnxfit.train(model, arrays, **options, steps=3, skip_nonfinite=True) == two_steps


@pytest.mark.parametrize(
    ("options", "weight"),
    [({"lr": 1e300}, "last"), ({"lr": 1e300, "train": "table"}, "table"), ({"eps": 0, "train": "table"}, "table")],
    ids=str,
)
def test_an_update_that_overflows_is_named_in_its_own_step(onnxfit, rng, options, weight):
    with pytest.raises(Refused, match=f'step 1: the gradient or the update of "{weight}" is infinite or NaN'):
        onnxfit.train(*trap(rng, "Tanh"), **STEPS | options, skip_nonfinite=True)


def test_a_mask_is_not_blamed(onnxfit, rng):
    nodes = [
        node("MatMul", ["x", "w"], ["product"]),
        node("Exp", ["product"], ["scores"], name="overflows"),
        node("Add", ["mask", "scores"], ["masked"]),
        node("Softmax", ["masked"], ["soft"], name="normalises"),
        node("Mul", ["soft", "x"], ["y"]),
    ]
    inputs, weights = [declare("x", ["n", 3]), declare("mask", ["n", 3])], {"w": np.eye(3, dtype=np.float32)}
    model = make_model(nodes, inputs, [declare("y", ["n", 3])], weights)
    arrays = {"x": floats(rng, 8, 3), "mask": np.tile(np.float32([0, 0, -np.inf]), (8, 1)), "labels": floats(rng, 8, 3)}
    onnxfit.train(model, arrays, **STEPS)
    for array, value, blamed in [("mask", -np.inf, 'Softmax "normalises"'), ("x", 200, 'Exp "overflows"')]:
        changed = arrays | {array: arrays[array].copy()}
        changed[array][5, :2] = value
        with pytest.raises(Refused, match=f"step 2: the loss is not finite: {blamed} produced"):
            onnxfit.train(model, changed, **STEPS)


def test_a_weight_that_came_broken_is_named(onnxfit, rng):
    model, arrays = trap(rng, "Tanh")
    model.graph.initializer[2].raw_data = np.full((8, 6), np.nan, np.float32).tobytes()
    with pytest.raises(Refused, match=r'step 1: .* MatMul "narrow" read NaN from the weight "down"'):
        onnxfit.train(model, arrays, **STEPS)


def test_the_micro_batch_at_fault_is_found_under_a_contrastive_loss(onnxfit, rng):
    model, arrays = trap(rng, "Log")
    pairs = {
        "ids": arrays["ids"],
        "gain": arrays["gain"].copy(),
        "ids_pair": arrays["ids"],
        "gain_pair": arrays["gain"],
    }
    pairs["gain"][BAD + 2] = -1
    with pytest.raises(Refused, match='step 3: the loss is not finite: Log "trap" produced NaN'):
        onnxfit.train(model, pairs, **STEPS | {"loss": "contrastive", "accumulate": 2})
