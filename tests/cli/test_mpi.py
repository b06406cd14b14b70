"""The same commands under mpirun."""

import itertools

import numpy as np
import pytest
from harness import BINARY, MPICH, Refused, mpirun
from replica_models import (
    EXACT,
    LEVELS,
    OPTIMIZERS,
    TEN_STEPS,
    assert_same_run,
    assert_same_weights,
    convnet,
    launch_for,
    mostly_exhaustive,
    spreads,
    tagger,
)
from split_models import decoder

CASES = list(itertools.product(OPTIMIZERS, [[], 0.05], [1, 3]))


@pytest.mark.parametrize(("optimizer", "clip_norm", "accumulate"), mostly_exhaustive(CASES), ids=str)
def test_ten_steps_match_one_replica(onnxfit, optimizer, clip_norm, accumulate):
    # Starting a job is slow, so the cases share out the numbers of ranks. Each optimizer meets each at each level.
    counts = np.roll([2, 3, 4, 8], CASES.index((optimizer, clip_norm, accumulate)))
    each = [spreads([n], [level], accumulate=accumulate)[0] for n, level in zip(counts, LEVELS, strict=True)]
    common = TEN_STEPS | EXACT | OPTIMIZERS[optimizer] | {"clip_norm": clip_norm}
    assert_same_run(onnxfit, *tagger(), common, each, launcher=launch_for)


@pytest.mark.parametrize(
    ("subject", "spread"),
    [
        *((tagger, each) for each in spreads([3], accumulate=2)),
        (convnet, spreads([4], ["weights"], shard_group=2)[0]),
        (decoder, {"replicas": 2, "tensor_parallel": 2, "pipeline": 2, "accumulate": 2}),
    ],
)
def test_the_librarys_collectives_match_one_replica(onnxfit, subject, spread):
    common = TEN_STEPS | EXACT | OPTIMIZERS["lamb"] | {"clip_norm": 0.05, "batch_size": 6, "collectives": "library"}
    assert any(each["by_library"] for each in onnxfit.plan(*subject(), **common | spread)["collectives"])
    assert_same_run(onnxfit, *subject(), common, [spread], launcher=launch_for)


@pytest.mark.skipif(MPICH, reason="MPICH speaks PMI")
def test_a_launcher_that_speaks_only_pmix_gets_one_job(onnxfit):
    expected = onnxfit.train(*convnet(), **TEN_STEPS, replicas=2, threads=1)
    onnxfit.launcher = [*mpirun(2), "env", "-u", "OMPI_COMM_WORLD_RANK", "-u", "OMPI_COMM_WORLD_SIZE"]
    assert onnxfit.train(*convnet(), **TEN_STEPS, threads=1) == expected
    assert onnxfit.stderr.count("on 2 replicas") == onnxfit.stderr.count("Wrote") == 1


def test_processes_give_the_bits_of_threads_and_only_rank_0_speaks(onnxfit):
    options = TEN_STEPS | {"shard": "weights", "shard_min_elements": 0, "threads": 1}
    options["eval_data"] = onnxfit.data_file(convnet(np.float32)[1], "held.npz")
    on_threads = onnxfit.train(*convnet(np.float32), **options, replicas=3)
    printed = onnxfit.stdout
    onnxfit.launcher = mpirun(3)
    assert onnxfit.train(*convnet(np.float32), **options) == on_threads
    assert onnxfit.stdout == printed
    assert onnxfit.stderr.count("on 3 replicas") == onnxfit.stderr.count("Wrote") == 1


def test_all_ranks_stop_early_together_on_contrastive_micro_batches(onnxfit):
    model, data = convnet()
    pairs = {"x": data["x"], "x_pair": np.roll(data["x"], 1, 0)}
    options = TEN_STEPS | EXACT | {"loss": "contrastive", "batch_norm": "frozen", "lora": 2, "lr": 0.2}
    options |= {"eval_data": onnxfit.data_file(pairs | {"x_pair": data["x"]}, "held.npz"), "eval_every": 1}
    options |= {"early_stopping": 2, "keep_best": True}
    assert_same_run(onnxfit, model, pairs, options, spreads([3], ["weights"], accumulate=2), launcher=launch_for)
    assert len(onnxfit.log) < 10


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_saving_on_two_ranks_and_resuming(onnxfit, ranks):
    options = TEN_STEPS | {"shard": "gradients", "shard_min_elements": 0} | (EXACT if ranks != 2 else {})
    subject = convnet(np.float32 if ranks == 2 else np.float64)
    onnxfit.launcher = mpirun(2)
    unbroken = onnxfit.train(*subject, **options)
    onnxfit.train(*subject, **options | {"steps": 4}, checkpoint=onnxfit.folder / "saved")
    assert len(list((onnxfit.folder / "saved").glob("*/*.safetensors"))) == 2
    onnxfit.launcher = mpirun(ranks)
    resumed = onnxfit.train(*subject, **options, checkpoint=onnxfit.folder / "saved", resume=True)
    assert_same_weights(resumed, unbroken, tolerance=0 if ranks == 2 else 1e-9)


def assert_one_message(onnxfit, message, *arguments, **options):
    with pytest.raises(Refused, match=message) as refusal:
        onnxfit(*arguments, **options)
    assert str(refusal.value).count("error:") == 1
    assert "Training" not in str(refusal.value)
    assert not (onnxfit.folder / "tuned.onnx").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.5}, 'disagree on --lr: rank 0 has "0.0001" and rank 2 has "0.5"'),
        ({"data": "other.npz"}, "disagree on the data's checksum"),
        ({"model": "other.onnx"}, "disagree on the model's checksum"),
        ({"data": "missing.npz"}, "rank 2: .*missing.npz"),
        ({"no_such_flag": 1}, "rank 2: .*--no-such-flag"),
    ],
    ids=["options", "data", "model", "missing file", "bad flag"],
)
def test_a_rank_that_differs_stops_all(onnxfit, monkeypatch, change, message):
    monkeypatch.chdir(onnxfit.folder)
    model, arrays = tagger()
    onnxfit.model_file(model)
    onnxfit.data_file(arrays)
    model.doc_string = "another"
    (onnxfit.folder / "other.onnx").write_bytes(model.SerializeToString())
    arrays["labels"][-1] ^= arrays["labels"][-1] >= 0
    onnxfit.data_file(arrays, "other.npz")
    common = ["--loss=cross-entropy", "--out=tuned.onnx", "--data=data.npz"]
    onnxfit.launcher = [*mpirun(2), BINARY, "train", "model.onnx", *common, ":", "-n", "1"]
    options = {name: value for name, value in change.items() if name != "model"}
    assert_one_message(onnxfit, message, "train", change.get("model", "model.onnx"), *common, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"shard_group": 2}, "--shard-group 2 does not divide the 3"), ({"replicas": 2}, "launcher started 3 processes")],
)
def test_an_impossible_grouping_stops_all(onnxfit, options, message):
    model, arrays = tagger()
    onnxfit.launcher = mpirun(3)
    files = {"data": onnxfit.data_file(arrays), "out": onnxfit.folder / "tuned.onnx"}
    assert_one_message(onnxfit, message, "train", onnxfit.model_file(model), loss="cross-entropy", **files, **options)
