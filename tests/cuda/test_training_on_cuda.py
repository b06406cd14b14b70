"""Whole commands with --device cuda, against the oracle and the CPU."""

import numpy as np
import pytest
from harness import Refused, mpirun
from machines import need_gpus
from models import encoder, texts
from replica_models import EXACT, OPTIMIZERS, TEN_STEPS, assert_same_run, assert_same_weights, convnet, launch_for, tagger
from split_models import decoder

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


@pytest.mark.parametrize(
    ("subject", "spread"),
    [
        (convnet, {"replicas": 2}),
        (tagger, {"replicas": 3, "shard": "weights", "shard_min_elements": 0}),
        (decoder, {"tensor_parallel": 2, "pipeline": 2, "accumulate": 2}),
    ],
)
def test_ranks_match_one_oracle(onnxfit, subject, spread):
    need_gpus(int(launch_for(spread)[-1]))
    options = THREE_STEPS | OPTIMIZERS["lamb" if subject is tagger else "sgd"] | EXACT | {"batch_size": 6}
    assert_same_run(onnxfit, *subject(), options, [spread | CUDA], tolerance=1e-7, launcher=launch_for)


def test_replicas_need_a_launcher(onnxfit):
    onnxfit.launcher = ["env"]
    with pytest.raises(Refused, match="one process for each GPU. Start them with mpirun -n 2"):
        onnxfit.train(*tagger(), **THREE_STEPS | CUDA, replicas=2)


def test_one_ranks_bad_index_stops_all(onnxfit):
    need_gpus(2)
    model, data = tagger()
    data["input_ids"][20, 1] = 13
    onnxfit.launcher = mpirun(2)
    with pytest.raises(Refused, match="13 is outside the 13 rows"):
        onnxfit.train(model, data, **THREE_STEPS | CUDA)
