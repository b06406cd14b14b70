"""--tensor-parallel and --pipeline, against one device."""

from collections import Counter

import numpy as np
import pytest
from harness import Refused, declare, make_model, mpirun, node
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
from split_models import FORMS, VOCABULARY, decoder

STEPS = TEN_STEPS | {"loss": "next-token", "lr": 0.01}
SHARDED = {"replicas": 2, "shard_min_elements": 0}
EVERY_AXIS = SHARDED | {"tensor_parallel": 2, "pipeline": 2, "shard": "weights"}
MESHES = [{"tensor_parallel": 2}, {"tensor_parallel": 4}, {"pipeline": 2}, {"pipeline": 3}, EVERY_AXIS]


@pytest.mark.parametrize(("form", "optimizer"), list(zip(FORMS, ["adamw", "lamb", "lamb", "adamw"], strict=True)))
def test_ten_steps_match_one_device(onnxfit, form, optimizer):
    common = STEPS | EXACT | OPTIMIZERS[optimizer] | {"clip_norm": 0.05 if "grouped" in form else []}
    assert_same_run(onnxfit, *decoder(**FORMS[form]), common, MESHES)


def test_the_same_under_mpirun(onnxfit):
    common = STEPS | EXACT | OPTIMIZERS["lamb"] | {"clip_norm": 0.05}
    meshes = [{"tensor_parallel": 2}, {"pipeline": 3}, EVERY_AXIS]
    assert_same_run(onnxfit, *decoder(**FORMS["fused_and_grouped"]), common, meshes, launcher=launch_for)


@pytest.mark.parametrize(
    "mesh",
    [
        {"tensor_parallel": 3, "accumulate": 3, "recompute": "all"},
        {"tensor_parallel": 2, "replicas": 4, "shard": "gradients", "shard_group": 2, "accumulate": 2}
        | {"shard_min_elements": 130},
        {"pipeline": 2, "replicas": 3, "accumulate": 2, "recompute": "all", "bucket_mb": 0},
        {"pipeline": 4, "tensor_parallel": 2, "accumulate": 2},
    ],
    ids=str,
)
def test_with_dropout_and_the_other_options(onnxfit, mesh):
    common = STEPS | EXACT | OPTIMIZERS["lamb"] | {"steps": 4, "dropout": 0.2, "clip_norm": 0.05}
    assert_same_run(onnxfit, *decoder(), common, [mesh])


@pytest.mark.parametrize("options", [{}, {"sparse_updates": True}, {"padding_row": "table:2"}, {"freeze": "[t0]*"}])
def test_tables_and_frozen_layers(onnxfit, options):
    common = STEPS | EXACT | OPTIMIZERS["lamb"] | {"steps": 4, "batch_size": 2} | options
    assert_same_run(onnxfit, *decoder(tied=False), common, [{"tensor_parallel": 2, "accumulate": 2}, EVERY_AXIS])


def test_lora_a_smoothed_loss_and_the_best_weights(onnxfit):
    model, arrays = decoder()
    held_out = onnxfit.data_file(arrays | {"labels": np.roll(arrays["labels"], 1, 0)}, "held.npz")
    common = STEPS | EXACT | {"steps": 5, "lr": 0.1, "lora": 2, "label_smoothing": 0.1, "optimizer": "adamax"}
    common |= {"eval_data": held_out, "eval_every": 1, "keep_best": True}
    assert_same_run(onnxfit, model, arrays, common, [EVERY_AXIS])


def test_negatives_come_from_the_whole_batch(onnxfit):
    model, arrays = decoder()
    pairs = {"input_ids": arrays["input_ids"], "input_ids_pair": np.roll(arrays["input_ids"], 1, 0)}
    common = STEPS | EXACT | {"steps": 3, "loss": "contrastive", "optimizer": "sgd"}
    assert_same_run(onnxfit, model, pairs, common, [{"pipeline": 2}, EVERY_AXIS | {"accumulate": 2}])


def test_a_fixed_batch_and_awkward_tensors(onnxfit):
    meshes = [{"pipeline": 2}, {"tensor_parallel": 2}, EVERY_AXIS]
    assert_same_run(onnxfit, *decoder(batch=2), STEPS | EXACT | OPTIMIZERS["adamw"] | {"steps": 3}, meshes)
    assert_same_run(onnxfit, *tagger(), TEN_STEPS | EXACT | OPTIMIZERS["lamb"] | {"clip_norm": 0.05}, meshes)


def test_batch_norm_is_never_micro_batched_unasked(onnxfit):
    assert_same_run(onnxfit, *convnet(), TEN_STEPS | EXACT, [{"pipeline": 2}, {"pipeline": 2, "replicas": 2}])
    assert "take the whole batch in turn" in onnxfit.stderr
    assert_same_run(onnxfit, *convnet(), TEN_STEPS | EXACT | {"accumulate": 3}, [{"pipeline": 2}])
    assert "Each micro-batch is computed on its own" in onnxfit.stderr


@pytest.mark.parametrize("form", FORMS)
def test_one_step_of_the_float32_kernels(onnxfit, form):
    subject = decoder(np.float32, **FORMS[form])
    expected = onnxfit.gradients(*subject, loss="next-token")
    largest = max(np.linalg.norm(value) for value in expected.values())
    for mesh in MESHES:
        gradients = onnxfit.gradients(*subject, loss="next-token", profile=True, **mesh)
        assert onnxfit.oracle_calls() == 0, mesh
        for name, gradient in expected.items():
            assert np.linalg.norm(gradients[name] - gradient) < 1e-4 * largest, (mesh, name)


def test_evaluation_while_training(onnxfit):
    model, arrays = decoder()
    options = STEPS | EXACT | {"steps": 6, "eval_data": onnxfit.data_file(arrays, "held.npz")}
    results = []
    for mesh in [{}, EVERY_AXIS]:
        onnxfit.train(model, arrays, **options | mesh)
        results.append([(line["eval_loss"], line["eval_accuracy"]) for line in onnxfit.log if "eval_loss" in line])
    assert len(results[0]) == 2
    assert results[0][1][1] > 0
    np.testing.assert_allclose(results[1], results[0], rtol=1e-9)


@pytest.mark.parametrize("form", FORMS)
def test_a_layer_costs_two_all_reduces_each_way_and_logits_never_travel(onnxfit, form):
    model, arrays = decoder(np.float32, layers=3, **FORMS[form])
    plan = onnxfit.plan(model, arrays, loss="next-token", tensor_parallel=2)
    assert {(each["kind"], each["axis"], each["tensors"]) for each in plan["collectives"]} == {
        ("all_reduce", "tensor", 1)
    }
    blocks = [
        each["origin"].split('"')[1].split(".")[:3] for each in plan["collectives"] if "product" in each["origin"]
    ]
    for layer in "012":
        forward = Counter(block for number, block, part in blocks if number == layer and part in ("out", "down"))
        backward = Counter(block for number, block, part in blocks if number == layer and part not in ("out", "down"))
        assert forward == backward == {"attention": 1, "mlp": 1}
    # The others are the embedding's, the loss's, and that of the projection's gradient.
    assert len(plan["collectives"]) == 3 * 4 + 3
    assert max(each["bytes"] for each in plan["collectives"]) < arrays["labels"].size * VOCABULARY * 4 / 2


def test_plan_says_what_is_split_and_why_not(onnxfit):
    subject = decoder(np.float32, **FORMS["fused_and_grouped"])
    plan = onnxfit.plan(*subject, loss="next-token", tensor_parallel=2, pipeline=2)
    placed = {each["tensor"]: each for each in plan["placements"]}
    splits = {name: (each["split_axis"], each["split_sizes"]) for name, each in placed.items()}
    assert splits["table"] == (0, [19, 18])
    assert splits["0.attention.qkv"] == (1, [12, 12])
    assert splits["1.mlp.down"] == (0, [11, 11])
    assert splits["1.mlp.down.bias"] == splits["last"] == (None, [])
    assert "every device has whole" in placed["last"]["reason"]
    assert (placed["table"]["stage"], placed["last"]["stage"]) == (0, 1)
    assert len(plan["stages"]) == 2
    assert "axis 0: 19 + 18" in onnxfit(
        "plan", onnxfit.model_file(subject[0]), data=onnxfit.data_file(subject[1]), loss="next-token", tensor_parallel=2
    )


def test_stages_alternate_and_hold_few_micro_batches(onnxfit):
    model, arrays = decoder(np.float32, layers=4)
    arrays = {name: np.tile(value, (8, 1)) for name, value in arrays.items()}
    few, many = (
        onnxfit.plan(model, arrays, loss="next-token", pipeline=2, accumulate=n, batch_size=8 * n) for n in (4, 16)
    )
    assert many["stages"][0]["activations"] < 1.3 * few["stages"][0]["activations"]
    # The tied table goes to the last stage once, and its gradient comes back once.
    table = [
        each["kind"] for each in many["collectives"] if each["stage"] == 0 and each["bytes"] == VOCABULARY * 12 * 4
    ]
    assert table == ["send", "receive"]


def test_a_checkpoint_resumes_under_any_mesh(onnxfit):
    subject, options = decoder(**FORMS["fused_and_grouped"]), STEPS | EXACT | OPTIMIZERS["lamb"]
    unbroken = onnxfit.train(*subject, **options)
    meshes = [{"tensor_parallel": 2}, EVERY_AXIS, {}, {"pipeline": 3}, {"tensor_parallel": 4, "replicas": 2}]
    for i, mesh in enumerate(meshes):
        onnxfit.launcher = launch_for(mesh) if i == 1 else []
        resumed = onnxfit.train(
            *subject, **options | mesh | {"steps": 2 * i + 2}, checkpoint=onnxfit.folder / "saved", resume=True
        )
    assert_same_weights(resumed, unbroken)


def test_a_fault_on_one_stage_ends_all(onnxfit):
    model, arrays = decoder()
    model.graph.node.insert(0, node("Neg", ["input_ids"], ["negated"]))
    model.graph.node[1].input[1] = "negated"
    arrays["input_ids"][12, 0] = -VOCABULARY
    with pytest.raises(Refused, match=f"index {VOCABULARY}"):
        onnxfit.train(model, arrays, **STEPS | EXACT | EVERY_AXIS)


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ({"tensor_parallel": 0}, "--tensor-parallel must be from 1"),
        ({"pipeline": -2}, "--pipeline must be from 1"),
        ({"tensor_parallel": 40}, r"gains nothing.*Try --tensor-parallel 37\."),
        ({"pipeline": 60}, r"gains nothing.*Try --pipeline \d+\."),
    ],
)
def test_a_useless_mesh_is_refused_with_the_nearest(onnxfit, mesh, message):
    with pytest.raises(Refused, match=message):
        onnxfit.train(*decoder(np.float32), **STEPS | mesh)
    assert "Training" not in onnxfit.stderr


def test_a_lone_layer_is_pointed_to_replicas(onnxfit):
    model = make_model(
        [node("MatMul", ["x", "w"], ["y"])],
        [declare("x", ["n", 4])],
        [declare("y", ["n", 4])],
        {"w": np.eye(4, dtype=np.float32)},
    )
    arrays = {"x": np.ones((4, 4), np.float32), "labels": np.ones((4, 4), np.float32)}
    for flag in ("tensor_parallel", "pipeline"):
        with pytest.raises(Refused, match=r"gains nothing.*Try --replicas 2\."):
            onnxfit.train(model, arrays, loss="mse", **{flag: 2})


def test_a_mesh_must_fit_the_launchers_ranks(onnxfit):
    onnxfit.launcher = mpirun(3)
    with pytest.raises(Refused, match=r"need 2 ranks.*started 3.*use --replicas 1 --tensor-parallel 3 --pipeline 1"):
        onnxfit.train(*decoder(), **STEPS | {"tensor_parallel": 2})
