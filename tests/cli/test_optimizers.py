"""Every optimizer with shards, micro-batches, layouts, tables and checkpoints. tests/parity has their formulas."""

import numpy as np
import pytest
from harness import Refused, declare, make_model, node, weights_of
from models import classified, floats, linear
from replica_models import EXACT, TEN_STEPS, assert_same_run, assert_same_weights, spreads, tagger

OPTIMIZERS = [
    {"optimizer": "adam"},
    {"optimizer": "adamax"},
    {"optimizer": "adagrad"},
    {"optimizer": "rmsprop", "momentum": 0.5, "lr": 0.002},
    {"optimizer": "adadelta", "lr": 1.0},
]
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda options: options["optimizer"])


@each_optimizer
def test_no_plan_changes_the_result_and_a_run_resumes(onnxfit, tmp_path, optimizer):
    common = TEN_STEPS | EXACT | optimizer | {"weight_decay": 0.1, "lr_for": "up:0.01"}
    assert_same_run(onnxfit, *tagger(), common, spreads([3], ["weights"], accumulate=2))
    unbroken = onnxfit.train(*tagger(), **common)
    saved = {"checkpoint": tmp_path / "saved", "resume": True}
    onnxfit.train(*tagger(), **common | {"steps": 4}, **saved, **spreads([2], ["optimizer"])[0])
    assert_same_weights(onnxfit.train(*tagger(), **common, **saved), unbroken)


@each_optimizer
@pytest.mark.parametrize("sparse", [{}, {"sparse_updates": True}], ids=["dense", "sparse"])
def test_the_kernels_agree_with_the_oracle_on_a_table_and_a_transposed_weight(onnxfit, rng, optimizer, sparse):
    nodes = [node("Gather", ["table", "ids"], ["rows"]), node("Gemm", ["rows", "w"], ["y"], transB=1)]
    weights = {"table": floats(rng, 100, 6), "w": floats(rng, 3, 6)}
    model = make_model(nodes, [declare("ids", ["n"], np.int64)], [declare("y", ["n", 3])], weights)
    data = {"ids": rng.integers(30, size=20), "labels": rng.integers(3, size=20)}
    options = TEN_STEPS | optimizer | sparse | {"weight_decay": 0.1, "steps": 4}
    tuned = onnxfit.train(model, data, **options, accumulate=2, threads=1, profile=True)
    assert onnxfit.oracle_calls() == 0
    assert_same_weights(tuned, onnxfit.train(model, data, **options, **EXACT), 1e-5)
    assert np.array_equal(weights_of(tuned)["table"][30:], weights["table"][30:]) == bool(sparse)


def test_a_globs_rate_follows_the_schedule(onnxfit, rng):
    model, data = linear(rng), classified(rng)
    slopes, before = onnxfit.gradients(model, data, loss="cross-entropy"), weights_of(model)
    options = {"optimizer": "sgd", "lr": 0.1, "lr_for": "b:0.8", "warmup": 4, "steps": 1}
    after = weights_of(onnxfit.train(model, data, loss="cross-entropy", **options))
    for name, rate in {"w": 0.1 / 4, "b": 0.8 / 4}.items():
        np.testing.assert_allclose(after[name], before[name] - rate * slopes[name], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr_for": "w"}, "GLOB:RATE"),
        ({"lr_for": "w:-1"}, "GLOB:RATE"),
        ({"lr_for": "nothing:1"}, "matches no tensor"),
        ({"lr_for": "w:1", "lr": 0}, "needs an --lr above 0"),
        ({"rho": 0.5}, "rmsprop or adadelta"),
        ({"optimizer": "rmsprop", "rho": 1}, "below 1"),
        ({"optimizer": "rmsprop", "momentum": 0.5, "nesterov": True}, "--nesterov must be used with --optimizer sgd"),
    ],
)
def test_refusals(onnxfit, rng, options, message):
    with pytest.raises(Refused, match=message):
        onnxfit.train(linear(rng), classified(rng), loss="cross-entropy", **options)


@pytest.mark.parametrize("cut", ["a product over nothing", "a constant choice"])
def test_a_weight_decays_though_its_gradient_simplifies_to_zero(onnxfit, cut):
    ones = np.ones((3, 3), np.float32)
    weights = {"idle": ones, "busy": 2 * ones, "in": ones[:, :0], "out": ones[:0], "never": np.array(False)}
    nodes = [node("MatMul", ["x", "idle"], ["a"]), node("MatMul", ["x", "busy"], ["b"])]
    if cut == "a constant choice":
        nodes.append(node("Where", ["never", "a", "b"], ["y"]))
    else:
        nodes += [
            node("MatMul", ["a", "in"], ["c"]),
            node("MatMul", ["c", "out"], ["d"]),
            node("Add", ["b", "d"], ["y"]),
        ]
    model = make_model(nodes, [declare("x", ["n", 3])], [declare("y", ["n", 3])], weights)
    tuned = onnxfit.train(model, {"x": ones, "labels": ones}, loss="mse", lr=0.5, weight_decay=0.5)
    np.testing.assert_array_equal(weights_of(tuned)["idle"], 0.75 * ones)
