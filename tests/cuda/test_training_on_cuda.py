"""Whole commands with --device cuda, against the oracle and the CPU."""

import numpy as np
import pytest
from harness import Refused, declare, flags, make_model, mpirun
from machines import need_gpus
from models import encoder, floats, texts
from quantised_models import dense, quantised, recurrent
from replica_models import (
    EXACT,
    OPTIMIZERS,
    TEN_STEPS,
    assert_same_run,
    assert_same_weights,
    convnet,
    launch_for,
    tagger,
)
from split_models import Sketch, decoder
from test_nonfinite import STEPS, spoiled, without_third_step

CUDA = {"device": "cuda"}
# Three batches of one shape: the first runs launch by launch, and the others as a graph.
THREE_STEPS = TEN_STEPS | {"steps": 3, "batch_size": 7}


@pytest.mark.parametrize(
    ("subject", "options"),
    [
        (tagger, TEN_STEPS | OPTIMIZERS["lamb"] | {"clip_norm": 0.05}),
        (convnet, THREE_STEPS | OPTIMIZERS["sgd"] | {"recompute": "all"}),
        (decoder, THREE_STEPS | OPTIMIZERS["adamw"] | {"batch_size": 6, "accumulate": 2}),
    ],
)
def test_steps_in_float64_match_the_oracle(onnxfit, subject, options):
    assert_same_run(onnxfit, *subject(), options | EXACT, [CUDA], tolerance=1e-7)


def test_sparse_updates_shuffling_and_evaluation_match_the_cpu(onnxfit, rng):
    data = texts(rng, 24)
    options = {"head": "classifier:3", "sparse_updates": True, "batch_size": 4, "epochs": 2, "lr": 0.01}
    options |= {"eval_data": onnxfit.data_file(texts(rng), "held.npz"), "eval_every": 4, "device": "cpu"}
    assert_same_run(onnxfit, encoder(rng), data, options, [CUDA], tolerance=1e-4)


def test_a_checkpoint_moves_between_the_cpu_and_the_gpu(onnxfit):
    subject = convnet(np.float32)
    options = THREE_STEPS | OPTIMIZERS["sgd"] | {"device": "cpu"}
    unbroken = onnxfit.train(*subject, **options)
    options |= {"checkpoint": onnxfit.folder / "saved", "resume": True}
    for steps, device in enumerate(["cpu", "cuda", "cpu"], 1):
        resumed = onnxfit.train(*subject, **options | {"steps": steps, "device": device})
    assert_same_weights(resumed, unbroken, tolerance=1e-5)


def test_an_index_out_of_range_ends_the_run(onnxfit):
    model, data = tagger()
    data["input_ids"][20, 1] = 13
    with pytest.raises(Refused, match="13 is outside the 13 rows"):
        onnxfit.train(model, data, **THREE_STEPS | CUDA)


def test_a_replayed_step_that_meets_a_nan_is_named_or_skipped(onnxfit, rng):
    model, data, message = spoiled(rng, "gradient")
    with pytest.raises(Refused, match=message):
        onnxfit.train(model, data, **STEPS | CUDA)
    expected = onnxfit.train(model, without_third_step(data), **STEPS, device="cpu")
    assert_same_weights(onnxfit.train(model, data, **STEPS | CUDA, skip_nonfinite=True), expected, tolerance=1e-4)


@pytest.mark.parametrize(
    ("subject", "spread"),
    [
        (convnet, {"replicas": 2, "collectives": "direct"}),
        (tagger, {"replicas": 3, "shard": "weights", "shard_min_elements": 0}),
        (decoder, {"tensor_parallel": 2, "pipeline": 2, "accumulate": 2}),
    ],
)
def test_ranks_match_one_oracle(onnxfit, subject, spread):
    need_gpus(int(launch_for(spread)[-1]))
    options = THREE_STEPS | OPTIMIZERS["lamb" if subject is tagger else "sgd"] | EXACT | {"batch_size": 6}
    assert_same_run(onnxfit, *subject(), options, [spread | CUDA], tolerance=1e-7, launcher=launch_for)


def test_bf16_stays_close_to_float32(onnxfit):
    s = Sketch(np.float32)
    x = s("Relu", s("Conv", "x", s.weight("first", 32, 3, 3, 3), pads=[1] * 4))
    x = s("Add", x, s("Tanh", s("Conv", s("Mul", x, 0.1), s.weight("second", 32, 32, 1, 1))))
    tokens = s("Transpose", s("Reshape", s("Mul", x, 0.1), [0, 32, 16]), perm=[0, 2, 1])
    q, k, v = (
        s("Transpose", s("Reshape", s.linear(n, tokens, 32, 32), [0, 0, 2, 16]), perm=[0, 2, 1, 3]) for n in "qkv"
    )
    scores = s("Mul", s("MatMul", q, s("Transpose", k, perm=[0, 1, 3, 2])), 0.25)
    weights = s("Softmax", s("Add", scores, np.triu(np.full((16, 16), -np.inf, np.float32), 1)))
    mixed = s("Reshape", s("Transpose", s("MatMul", weights, v), perm=[0, 2, 1, 3]), [0, 0, 32])
    s("MatMul", mixed, s.weight("out", 32, 40), name="y")
    model = make_model(s.nodes, [declare("x", ["n", 3, 4, 4])], [declare("y", ["n", 16, 40])], s.weights)
    data = {"x": floats(s.rng, 2, 3, 4, 4), "labels": s.rng.integers(40, size=(2, 16))}

    options = {"loss": "cross-entropy", "train": ["first", "second", "q", "k", "v", "out"]}
    expected = onnxfit.gradients(model, data, **options | EXACT)
    actual = onnxfit.gradients(model, data, **options | CUDA, precision="bf16", profile=True)
    assert "attention_grad" in onnxfit.stdout
    for name in options["train"]:
        assert 1e-4 < np.linalg.norm(actual[name] - expected[name]) / np.linalg.norm(expected[name]) < 5e-2, name


@pytest.mark.parametrize("form", ["dynamic", "qdq"])
def test_quantised_files_teachers_and_narrow_moments_match_the_cpu(onnxfit, rng, tmp_path, form):
    model, data = dense(rng)
    model = quantised(model, data, form, tmp_path)
    options = {"loss": "cross-entropy", "steps": 3, "teacher": tmp_path / "float.onnx", "optimizer_state": "bf16"}
    onnxfit.train(model, data, **options, device="cpu")
    expected = onnxfit.losses
    onnxfit.train(model, data, **options | CUDA)
    assert onnxfit.losses == pytest.approx(expected, rel=5e-3)


def test_a_recurrent_layer_matches_the_oracle(onnxfit, rng):
    assert_same_run(onnxfit, *recurrent(rng), THREE_STEPS | {"device": "reference"}, [CUDA], tolerance=1e-4)


@pytest.mark.parametrize("option", [{"precision": "int16"}, {"offload": "."}, {"page_weights": True}], ids=str)
def test_what_only_the_cpu_has_is_refused_by_name(onnxfit, option):
    with pytest.raises(Refused, match=flags(option)[0].split("=")[0]):
        onnxfit.train(*tagger(), **THREE_STEPS | CUDA | option)


def test_replicas_need_a_launcher(onnxfit):
    onnxfit.launcher = ["env"]
    with pytest.raises(Refused, match="one process for each GPU"):
        onnxfit.train(*tagger(), **THREE_STEPS | CUDA, replicas=2)


def test_one_ranks_bad_index_stops_all(onnxfit):
    need_gpus(2)
    model, data = tagger()
    data["input_ids"][20, 1] = 13
    onnxfit.launcher = mpirun(2)
    with pytest.raises(Refused, match="13 is outside the 13 rows"):
        onnxfit.train(model, data, **THREE_STEPS | CUDA)
