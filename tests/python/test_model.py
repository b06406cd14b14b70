"""A Model against the command, NumPy and ONNX Runtime."""

import json
import logging

import numpy as np
import onnx
import pytest
from harness import declare, make_model, node, run_onnxruntime, weights_of
from models import classified, encoder, floats, linear, log_softmax, texts
from numpy.testing import assert_allclose, assert_array_equal
from replica_models import convnet, tagger
from test_decoders import decoder

import onnxfit

CROSS_ENTROPY = {"loss": "cross-entropy", "lr": 0.05, "threads": 1}


def cut(arrays, size):
    count = len(arrays["labels"])
    return [{name: x[first : first + size] for name, x in arrays.items()} for first in range(0, count, size)]


def padded_texts(rng):
    arrays = texts(rng, 20)
    return {name: np.pad(x, [(0, 0), (0, 20)]) if x.ndim == 2 else x for name, x in arrays.items()}


def saved(model, tmp_path):
    model.save(tmp_path / "saved.onnx")
    return onnx.load(tmp_path / "saved.onnx")


def losses(result):
    return [report.loss for report in result.steps]


CASES = {
    "batch norm and dropout": (lambda rng: convnet(np.float32), {"schedule": "cosine", "warmup": 2, "seed": 3}),
    "a fixed batch size": (lambda rng: tagger(np.float32, batch=4), {"optimizer": "lamb", "clip_norm": 0.1}),
    "micro-batches": (lambda rng: tagger(np.float32), {"accumulate": 2, "freeze": ["up"], "weight_decay": 0.1}),
    "a head": (lambda rng: (encoder(rng), padded_texts(rng)), {"head": "classifier:3", "dropout": 0.2}),
    "lora": (lambda rng: tagger(np.float32), {"lora": 2, "class_weights": "0.01,0.03", "optimizer": "rmsprop"}),
}


@pytest.mark.parametrize("case", CASES)
def test_fit_writes_the_commands_file(command, tmp_path, rng, case):
    build, options = CASES[case]
    source, arrays = build(rng)
    options = CROSS_ENTROPY | options | {"epochs": 2, "batch_size": 8}
    expected = command.train(source, arrays, eval_data=command.data_file(arrays), **options)
    model = onnxfit.Model(tmp_path / "model.onnx", **options)
    result = model.fit(arrays, eval_data=arrays)
    assert losses(result) == command.losses
    assert result.evaluation.loss == command.log[-1]["eval_loss"] == model.evaluate(tmp_path / "data.npz").loss
    assert saved(model, tmp_path).SerializeToString() == expected.SerializeToString()
    if case != "a fixed batch size":
        for name, value in run_onnxruntime(expected, arrays).items():
            assert_allclose(model.predict(arrays)[name], value, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("way", ["batches", "steps"])
def test_batches_and_single_steps_are_the_commands_too(command, tmp_path, rng, case, way):
    build, options = CASES[case]
    source, arrays = build(rng)
    options = CROSS_ENTROPY | options | {"steps": 6}
    expected = command.train(source, arrays, batch_size=8, no_shuffle=True, keep_padding=True, **options)
    model = onnxfit.Model(tmp_path / "model.onnx", **options)
    reports = model.fit(cut(arrays, 8)).steps if way == "batches" else [model.step(x) for x in cut(arrays, 8) * 2]
    assert_allclose([report.loss for report in reports], command.losses, rtol=1e-6)
    assert [report.lr for report in reports] == [entry["lr"] for entry in command.log]
    for name, value in weights_of(saved(model, tmp_path)).items():
        assert_allclose(value, weights_of(expected)[name], rtol=1e-5, atol=1e-6)


def test_two_fits_are_one_longer_fit(command, tmp_path):
    source, arrays = convnet(np.float32)
    expected = command.train(source, arrays, epochs=3, batch_size=8, **CROSS_ENTROPY)
    model = onnxfit.Model(tmp_path / "model.onnx", batch_size=8, log=tmp_path / "own.jsonl", **CROSS_ENTROPY)
    model.fit(arrays)
    # None of these may leave a trace.
    model.predict(arrays), model.evaluate(arrays), model.gradients(arrays), saved(model, tmp_path)
    model.fit(arrays, epochs=2)
    assert saved(model, tmp_path) == expected
    assert [json.loads(line)["loss"] for line in (tmp_path / "own.jsonl").read_text().splitlines()] == command.losses


def test_steps_and_fits_share_the_optimizer(command, path, rng):
    arrays = classified(rng)
    command.train(path, arrays, steps=4, no_shuffle=True, **CROSS_ENTROPY)
    model = onnxfit.Model(path, no_shuffle=True, **CROSS_ENTROPY)
    reports = [model.step(arrays), *model.fit(arrays).steps, model.step(arrays), *model.fit([arrays]).steps]
    assert [(report.step, report.loss) for report in reports] == list(enumerate(command.losses, 1))


def test_each_fit_has_a_schedule_of_its_own(path, rng):
    model = onnxfit.Model(path, loss="cross-entropy", lr=1, schedule="linear", steps=4)
    assert [report.lr for _ in range(2) for report in model.fit(classified(rng)).steps] == [1, 0.75, 0.5, 0.25] * 2
    assert [report.lr for report in model.fit(cut(classified(rng), 5), epochs=2).steps] == [1, 0.75, 0.5, 0.25]


def test_other_weights_to_train_restart_the_optimizer_and_lose_nothing(command, path, tmp_path, rng):
    arrays = classified(rng)
    command.train(path, arrays, steps=3, freeze="b", out=tmp_path / "first.onnx", **CROSS_ENTROPY)
    expected = command.train(tmp_path / "first.onnx", arrays, steps=3, freeze="w", no_shuffle=True, **CROSS_ENTROPY)
    model = onnxfit.Model(path, steps=3, **CROSS_ENTROPY)
    model.fit(arrays, freeze=["b"])
    assert model.fit(arrays, freeze=["w"], no_shuffle=True).steps[0].step == 1
    assert saved(model, tmp_path) == expected


def test_a_checkpoint_resumes(command, path, tmp_path, rng):
    arrays, options = classified(rng), CROSS_ENTROPY | {"batch_size": 4}
    expected = command.train(path, arrays, steps=7, **options)
    onnxfit.Model(path, checkpoint=tmp_path / "run", **options).fit(arrays, steps=4)
    model = onnxfit.Model(path, checkpoint=tmp_path / "run", resume=True, **options)
    assert len(model.fit(arrays, steps=7).steps) == 3
    assert saved(model, tmp_path) == expected


@pytest.mark.parametrize("batch", ["n", 4])
def test_predict_needs_no_training_and_gives_any_tensor(command, rng, batch):
    source, x = linear(rng, batch=batch), floats(rng, 7, 4)
    w, b = weights_of(source).values()
    model = onnxfit.Model(command.model_file(source), batch_size=3)
    assert_allclose(model.predict(x)["y"], x @ w + b, atol=1e-5)
    assert_allclose(model.predict(iter([x[:4], x[4:]]), "product")["product"], x @ w, atol=1e-5)
    with pytest.raises(onnxfit.UserError, match='no tensor "nothing"'):
        model.predict(x, "nothing")


def test_predict_takes_all_examples_at_once_for_a_tensor_that_has_no_row_for_each(command, rng):
    source = make_model([node("ReduceSum", ["x"], ["y"], keepdims=0)], [declare("x", ["n", 4])], [declare("y", [])])
    x = floats(rng, 7, 4)
    assert_allclose(onnxfit.Model(command.model_file(source), batch_size=3).predict(x)["y"], x.sum(), rtol=1e-5)


def test_a_head_takes_its_shape_from_the_data(command, tmp_path, rng):
    arrays = texts(rng)
    untrained = command.train(encoder(rng), arrays, head="classifier:3", steps=0)
    model = onnxfit.Model(tmp_path / "model.onnx", head="classifier:3")
    assert list(model.weights()) == ["table"]
    with pytest.raises(onnxfit.UserError, match="first batch"):
        model.save(tmp_path / "early.onnx")
    inputs = arrays["input_ids"], arrays["attention_mask"]
    assert_allclose(model.predict(inputs)["logits"], run_onnxruntime(untrained, arrays)["logits"], atol=1e-6)
    model.step((*inputs, rng.integers(3, size=(8, 6))))
    assert model.predict(inputs)["logits"].shape == (8, 6, 3)


def test_options_that_would_lose_a_trained_head_are_refused(path, rng):
    model = onnxfit.Model(path, head="classifier:3")
    model.fit(classified(rng))
    before = model.weights()
    with pytest.raises(onnxfit.UserError, match=r'would lose what "head\.'):
        model.fit(classified(rng), head="classifier:5")
    np.testing.assert_equal(model.weights(), before)
    assert model.fit(classified(rng)).steps[0].step == 2


@pytest.mark.parametrize("batch", ["n", 4])
def test_gradients_of_weights_and_inputs(command, rng, batch):
    source, arrays = linear(rng, batch=batch), classified(rng)
    arrays["labels"][3] = -100
    (w, b), x, counts = weights_of(source).values(), arrays["x"], arrays["labels"] >= 0
    slope = (np.exp(log_softmax(x @ w + b)) - np.eye(3)[arrays["labels"] % 3]) * counts[:, None] / counts.sum()
    model = onnxfit.Model(command.model_file(source), loss="cross-entropy", freeze=["b"])
    assert list(model.gradients(arrays)) == ["w"]
    gradients = model.gradients(arrays, ["x", "w", "b"])
    for name, expected in {"x": slope @ w.T, "w": x.T @ slope, "b": slope.sum(axis=0)}.items():
        assert_allclose(gradients[name], expected, atol=1e-6)
    with pytest.raises(onnxfit.UserError, match="neither a weight nor an input"):
        model.gradients(arrays, "product")


def test_tied_weights_have_one_value_and_one_gradient(command, tmp_path, rng):
    table = floats(rng, 6, 4)
    nodes = [node("Gather", ["table", "ids"], ["rows"]), node("MatMul", ["rows", "onnx::MatMul_7"], ["y"])]
    stored = {"table": table, "onnx::MatMul_7": table.T.copy()}
    source = make_model(nodes, [declare("ids", ["n"], np.int64)], [declare("y", ["n", 6])], stored)
    arrays = {"ids": np.arange(5), "labels": np.arange(1, 6)}
    expected = command.gradients(source, arrays, loss="cross-entropy")["table"]
    model = onnxfit.Model(tmp_path / "model.onnx", loss="cross-entropy")
    assert list(model.weights()) == list(model.gradients(arrays)) == ["table"]
    assert_allclose(model.gradients(arrays)["table"], expected, atol=1e-5)
    model.set_weights({"table": 2 * table})
    model.fit(arrays, steps=0)
    assert_array_equal(weights_of(saved(model, tmp_path))["onnx::MatMul_7"], 2 * table.T)


@pytest.mark.parametrize("build", [convnet, tagger])
def test_gradients_are_those_of_the_next_step_in_any_layout(command, tmp_path, build):
    source, arrays = build(np.float32)
    expected = command.gradients(source, arrays, loss="cross-entropy")
    for name, value in onnxfit.Model(tmp_path / "model.onnx", loss="cross-entropy").gradients(arrays).items():
        assert_allclose(value, expected[name], rtol=1e-4, atol=1e-5)


def test_weights_that_are_set_are_used_and_saved(command, tmp_path):
    source, arrays = convnet(np.float32)
    model = onnxfit.Model(command.model_file(source), freeze=["filters"], **CROSS_ENTROPY)
    filters = weights_of(source)["filters"][::-1]
    model.set_weights({"filters": filters})
    model.step(arrays)
    model.weights()["filters"][:] = 0
    assert_array_equal(model.weights("filters")["filters"], filters)
    tuned = saved(model, tmp_path)
    assert_array_equal(weights_of(tuned)["filters"], filters)
    assert_allclose(model.predict(arrays)["y"], run_onnxruntime(tuned, arrays)["y"], rtol=1e-4, atol=1e-4)
    for faulty, message in [({"scale": np.ones(4)}, "its shape is"), ({"other": np.ones(4)}, 'no weight "other"')]:
        with pytest.raises(onnxfit.UserError, match=message):
            model.set_weights({"filters": 0 * filters, **faulty})
    assert_array_equal(model.weights()["filters"], filters)


def test_a_weight_that_the_loss_does_not_need_keeps_what_it_was_set_to(command, tmp_path, rng):
    model = onnxfit.Model(command.model_file(linear(rng)), model_output="product", **CROSS_ENTROPY)
    model.set_weights({"b": [1, 2, 3]})
    model.fit(classified(rng))
    assert_array_equal(weights_of(saved(model, tmp_path))["b"], [1, 2, 3])


def test_batches_may_grow_under_micro_batches_of_a_table(command, rng):
    nodes = [node("Gather", ["table", "ids"], ["rows"]), node("ReduceSum", ["rows", "axis"], ["y"], keepdims=0)]
    weights = {"table": floats(rng, 500, 3), "axis": np.array([1])}
    path = command.model_file(
        make_model(nodes, [declare("ids", ["n", "t"], np.int64)], [declare("y", ["n", 3])], weights)
    )
    batches = [(rng.integers(500, size=shape), rng.integers(3, size=shape[0])) for shape in [(2, 1), (9, 30), (1, 4)]]
    whole, divided = (onnxfit.Model(path, optimizer="sgd", accumulate=n, **CROSS_ENTROPY) for n in (1, 2))
    whole.fit(batches), divided.fit(batches)
    assert_allclose(divided.weights()["table"], whole.weights()["table"], atol=1e-6)


def test_batches_are_evaluated_by_the_labels_that_count(command, tmp_path):
    source, arrays = tagger(np.float32)
    expected = command.eval(source, arrays, loss="cross-entropy")
    model = onnxfit.Model(tmp_path / "model.onnx", **CROSS_ENTROPY)
    result = model.evaluate(iter(cut(arrays, 4)))
    assert (result.loss, result.accuracy) == pytest.approx((expected["loss"], expected["accuracy"]))
    steps = model.fit(cut(arrays, 12), eval_data=cut(arrays, 4), epochs=2).steps
    assert [report.evaluation is not None for report in steps] == [False, True] * 2
    assert steps[-1].evaluation.loss == pytest.approx(model.evaluate(arrays).loss)


def test_a_decoder_takes_only_its_tokens_and_says_so_once(command, rng, caplog):
    caplog.set_level(logging.INFO, "onnxfit")
    model = onnxfit.Model(command.model_file(decoder(rng)), loss="next-token")
    assert model.inputs == ["input_ids", "attention_mask"]
    tokens = rng.integers(5, size=(3, 4))
    assert len(model.fit([(tokens, np.ones_like(tokens))] * 3).steps) == 3
    assert caplog.text.count("position_ids") == 1


def test_an_adapter_from_a_model_predicts_and_merges_alike(command, tmp_path):
    source, arrays = tagger(np.float32)
    path, adapter = command.model_file(source), tmp_path / "adapter.safetensors"
    model = onnxfit.Model(path, lora=2, adapter_out=adapter, **CROSS_ENTROPY)
    model.fit(arrays, steps=3)
    tuned = saved(model, tmp_path)
    expected = run_onnxruntime(tuned, arrays)["y"]
    assert not np.allclose(expected, run_onnxruntime(source, arrays)["y"], atol=1e-2)

    adapted = onnxfit.Model(path, adapter=adapter)
    assert_allclose(adapted.predict(arrays)["y"], expected, atol=1e-4)
    onnxfit.merge(path, adapter, tmp_path / "merged.onnx")
    assert onnx.load(tmp_path / "merged.onnx") == saved(adapted, tmp_path) == tuned
