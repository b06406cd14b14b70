import numpy as np
import pytest
from harness import Refused, run_onnxruntime, weights_of
from models import encoder, floats, linear, log_softmax, texts
from replica_models import EXACT, TEN_STEPS, assert_same_run, assert_same_weights, convnet, spreads

PAIRS = TEN_STEPS | {"loss": "contrastive", "optimizer": "sgd", "steps": 4}


def pairs(rng, count=11):
    first, second = texts(rng, count), texts(rng, count)
    return {name + suffix: text[name] for suffix, text in [("", first), ("_pair", second)] for name in list(text)[:2]}


def scores(model, data, pool):
    def embed(suffix):
        mask = data["attention_mask" + suffix]
        hidden = run_onnxruntime(model, {"input_ids": data["input_ids" + suffix], "attention_mask": mask})["hidden"]
        vectors = (hidden * mask[..., None]).sum(1) if pool == "mean" else hidden[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed("") @ embed("_pair").T


@pytest.mark.parametrize(("pool", "replicas"), [("mean", 1), ("mean", 3), ("first", 1)])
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
    assert "[20,40,5]" in options["trace"].read_text()
    assert_same_weights(onnxfit.train(model, data, **options), expected, 1e-5)
    assert "[20,40,5]" not in options["trace"].read_text()
    assert weights_of(expected)["head.weight"].shape == (4, 5)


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
