import json

import numpy as np
import pytest
from harness import Refused, run_onnxruntime, weights_of
from models import encoder, floats, linear, log_softmax, texts
from replica_models import EXACT, TEN_STEPS, assert_same_run, assert_same_weights, convnet, spreads

PAIRS = TEN_STEPS | {"loss": "contrastive", "optimizer": "sgd", "steps": 4}


def pairs(rng, count=11):
    first, second = texts(rng, count), texts(rng, count)
    return {name + suffix: text[name] for suffix, text in [("", first), ("_pair", second)] for name in list(text)[:2]}


def scores(model, data, pool, other="_pair"):
    def embed(suffix):
        mask = data["attention_mask" + suffix]
        hidden = run_onnxruntime(model, {"input_ids": data["input_ids" + suffix], "attention_mask": mask})["hidden"]
        places = {"first": 0, "last": mask.shape[1] - 1 - mask[:, ::-1].argmax(1)}
        vectors = (hidden * mask[..., None]).sum(1) if pool == "mean" else hidden[np.arange(len(mask)), places[pool]]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed("") @ embed(other).T


@pytest.mark.parametrize(("pool", "replicas"), [("mean", 1), ("mean", 3), ("first", 1), ("last", 2)])
def test_eval_compares_within_each_batch(onnxfit, rng, pool, replicas):
    model, data = encoder(rng, attends=True), pairs(rng)
    batches = [scores(model, data, pool)[at : at + 5, at : at + 5] / 0.3 for at in (0, 5, 10)]
    result = onnxfit.eval(model, data, loss="contrastive", batch_size=5, temperature=0.3, pool=pool, replicas=replicas)
    assert result["loss"] == pytest.approx(-sum(np.trace(log_softmax(batch)) for batch in batches) / 11, rel=1e-5)
    assert result["accuracy"] == pytest.approx(sum((b.argmax(1) == np.arange(len(b))).sum() for b in batches) / 11)


def test_micro_batches_and_replicas_see_the_whole_batchs_negatives(onnxfit, rng):
    model, data = encoder(rng), pairs(rng, 23)
    common = PAIRS | {"threads": 1, "lr": 0.1, "eval_data": onnxfit.data_file(data, "held_out.npz")}
    each = [{"accumulate": 10}, {"replicas": 4}, *spreads([3], ["weights"], accumulate=3)]
    assert_same_run(onnxfit, model, data, common, each, tolerance=1e-4)
    expected = onnxfit.eval(onnxfit.folder / "tuned.onnx", data, loss="contrastive", batch_size=10)
    assert onnxfit.log[-1]["eval_loss"] == pytest.approx(expected["loss"], rel=1e-4)


def test_both_runs_of_a_micro_batch_drop_the_same_elements(onnxfit, rng):
    model, data = convnet()
    data = {"x": data["x"], "x_pair": rng.normal(size=data["x"].shape)}
    each = [{"accumulate": 3}, {"accumulate": 2, "replicas": 2}]
    assert_same_run(onnxfit, model, data, PAIRS | EXACT | {"batch_norm": "frozen"}, each)


def test_both_members_lose_their_padding(onnxfit, rng):
    model = encoder(rng, projects=True)
    data = {name: np.pad(x, [(0, 0), (0, 34)]) for name, x in pairs(rng).items()}
    data["attention_mask_pair"][0, :12] = 1
    options = PAIRS | {"head": "regressor:4", "threads": 1, "trace": onnxfit.folder / "trace.json"}
    expected = onnxfit.train(model, data, **options, keep_padding=True)
    assert "[800,5]" in options["trace"].read_text()
    assert_same_weights(onnxfit.train(model, data, **options), expected, 1e-5)
    events = json.loads(options["trace"].read_text())["traceEvents"]
    assert not any("matmul" in event["name"] and "[800,5]" in event["args"]["shapes"] for event in events)
    assert weights_of(expected)["head.weight"].shape == (4, 5)


def with_negatives(rng, data):
    for suffix in ("_negative", "_negative2"):
        data = data | {name + suffix: x for name, x in texts(rng, len(data["input_ids"])).items() if name != "labels"}
    return data


def test_negatives_are_further_candidates_for_all(onnxfit, rng):
    model, data = encoder(rng, attends=True), with_negatives(rng, pairs(rng))
    logits = np.hstack([scores(model, data, "mean", other) for other in ("_pair", "_negative", "_negative2")]) / 0.3
    result = onnxfit.eval(model, data, loss="contrastive", temperature=0.3)
    assert result["loss"] == pytest.approx(-np.trace(log_softmax(logits)) / 11, rel=1e-5)
    assert_same_run(onnxfit, model, data, PAIRS | {"lr": 0.1}, [{"accumulate": 3}, {"replicas": 2}], tolerance=1e-4)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"precision": "bf16"}], ids=str)
def test_a_copy_of_the_right_answer_is_no_negative(onnxfit, rng, options):
    """Pairs 0 and 1 have one answer, and pairs 2 and 3 one question."""
    model, data = encoder(rng, attends=True), pairs(rng, 5)
    for name in ("input_ids", "attention_mask"):
        data[name + "_pair"][1], data[name][3] = data[name + "_pair"][0], data[name][2]
    logits = scores(model, data, "mean") / 0.3
    logits[[0, 1, 2, 3], [1, 0, 3, 2]] = -np.inf
    onnxfit.train(model, data, loss="contrastive", temperature=0.3, no_shuffle=True, **options)
    assert onnxfit.losses == pytest.approx(
        [-np.trace(log_softmax(logits)) / 5], rel=1e-2 if "precision" in options else 1e-5
    )


def test_the_cosine_loss(onnxfit, rng):
    model, data = encoder(rng, attends=True), pairs(rng) | {"labels": rng.random(11)}
    expected = np.mean((np.diag(scores(model, data, "mean")) - data["labels"]) ** 2)
    assert onnxfit.eval(model, data, loss="cosine", batch_size=4)["loss"] == pytest.approx(expected, rel=1e-5)
    common = PAIRS | {"loss": "cosine", "lr": 0.1, "dropout": 0.2}
    assert_same_run(onnxfit, model, data, common, [{"accumulate": 3}, {"replicas": 2}], tolerance=1e-4)
    with pytest.raises(Refused, match="example 0: a cosine cannot be 4"):
        onnxfit.eval(model, data | {"labels": np.full(11, 4.0)}, loss="cosine")
    with pytest.raises(Refused, match="negatives, which --loss cosine would not read"):
        onnxfit.eval(model, with_negatives(rng, data), loss="cosine")


def test_refusals(onnxfit, rng):
    model, data = encoder(rng), pairs(rng)
    outside = data["input_ids_pair"].copy()
    outside[7, 0] = 11
    for arrays, options, message in [
        (texts(rng), {}, '"input_ids_pair"'),
        (data | {"input_ids_pair": data["input_ids_pair"][:, :4]}, {}, "Pad both to the same length"),
        (data | {"input_ids_pair": outside}, {}, 'array "input_ids_pair", example 7'),
        (data, {"batch_size": 1}, "--batch-size of 2 or more"),
        (data, {"temperature": 0}, "above 0"),
    ]:
        with pytest.raises(Refused, match=message):
            onnxfit.train(model, arrays, loss="contrastive", **options)
    with pytest.raises(Refused, match="dynamic batch size"):
        onnxfit.train(linear(rng, batch=4), {"x": floats(rng, 4, 4)}, loss="contrastive")
