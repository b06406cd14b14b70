"""What depends only on an example and on frozen weights is computed once for a run."""

import json

import numpy as np
import pytest
from harness import weights_of
from models import floats
from sketches import sketch

RUN = {"head": "classifier:3", "freeze": "*", "epochs": 3, "batch_size": 4, "lr": 0.05}
ONCE = "frozen part once"


def backbone(rng, batch="n", body="y = Tanh(c)"):
    text = (
        f"""(float[{batch},64] x) => (float[{batch},4] y) {{ a = MatMul(x, u) b = Relu(a) c = MatMul(b, v) {body} }}"""
    )
    return sketch(text, u=floats(rng, 64, 96) / 8, v=floats(rng, 96, 4) / 8)


def examples(rng, count=10):
    return {"x": floats(rng, count, 64), "labels": rng.integers(3, size=count)}


def assert_same_as_without(onnxfit, model, data, **options):
    expected, log = weights_of(onnxfit.train(model, data, keep_padding=True, **options)), onnxfit.log
    assert ONCE not in onnxfit.stderr
    actual = weights_of(onnxfit.train(model, data, **options))
    for key in ("loss", "eval_loss"):
        np.testing.assert_allclose(*([line.get(key, 0) for line in each] for each in (onnxfit.log, log)), rtol=1e-5)
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate": 2}, {"replicas": 3}, {"pipeline": 2}, {"tensor_parallel": 2}, {"dropout": 0.2}],
    ids=str,
)
def test_later_epochs_compute_only_the_head(onnxfit, rng, options):
    held_out, trace = onnxfit.data_file(examples(rng, 7), "held_out.npz"), onnxfit.folder / "trace.json"
    assert_same_as_without(onnxfit, backbone(rng), examples(rng), eval_data=held_out, trace=trace, **RUN, **options)
    assert onnxfit.stderr.count(ONCE) == 2
    assert not any(
        "64]" in event.get("args", {}).get("shapes", "") for event in json.loads(trace.read_text())["traceEvents"]
    )


@pytest.mark.parametrize("options", [{}, {"replicas": 2}], ids=str)
def test_a_fixed_batch_size(onnxfit, rng, options):
    assert_same_as_without(onnxfit, backbone(rng, 3), examples(rng), **RUN, **options)
    assert ONCE in onnxfit.stderr


@pytest.mark.parametrize(("loss", "count"), [("cross-entropy", 9), ("contrastive", 9), ("cross-entropy", 7000)])
def test_tokens_in_memory_and_on_the_disk(onnxfit, rng, loss, count):
    text = """(int64[n,l] input_ids, int64[n,l] attention_mask) => (float[n,l,8] y) { e = Gather(table, input_ids)
      a = MatMul(e, u) b = Relu(a) c = MatMul(b, v) y = Tanh(c) }"""
    model = sketch(text, table=floats(rng, 9, 32), u=floats(rng, 32, 128) / 6, v=floats(rng, 128, 8) / 9)

    def texts(count, width):
        mask = (np.arange(width) < rng.integers(1, 9, (count, 1))).astype(np.int64)
        ids, pairs, labels = rng.integers(3, size=(3, count, width))
        data = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        return data | {"input_ids_pair": pairs, "attention_mask_pair": mask[::-1]}

    held_out = onnxfit.data_file(texts(6, 20), "held_out.npz")
    options = RUN | {"loss": loss, "eval_data": held_out, "batch_size": count // 2}
    assert_same_as_without(onnxfit, model, texts(count, 40), **options)
    assert ONCE in onnxfit.stderr


def test_one_epoch_keeps_nothing(onnxfit, rng):
    onnxfit.train(backbone(rng), examples(rng), **RUN | {"epochs": 1})
    assert ONCE not in onnxfit.stderr


def test_examples_that_see_each_other_are_computed_each_time(onnxfit, rng):
    model = backbone(rng, body="m = ReduceMean<axes=[0]>(c) d = Sub(c, m) y = Tanh(d)")
    assert_same_as_without(onnxfit, model, examples(rng), **RUN)
    assert ONCE not in onnxfit.stderr
    (saving,) = onnxfit.plan(model, examples(rng), **RUN)["savings"]
    assert not saving["applies"] and "depend on its batch" in saving["detail"]


def test_a_resumed_run_has_the_same_bits(onnxfit, rng, tmp_path):
    model, data, options = backbone(rng), examples(rng), RUN | {"checkpoint": tmp_path / "run"}
    expected = onnxfit.train(model, data, **RUN)
    onnxfit.train(model, data, **options | {"epochs": 2})
    assert onnxfit.train(model, data, resume=True, **options) == expected
