"""The forms of data and options that a Model takes, and those that it refuses."""

import inspect
import itertools
import typing

import numpy as np
import onnx
import pytest
from models import classified, encoder, linear, texts
from numpy.testing import assert_equal

import onnxfit
from onnxfit import UserError
from onnxfit._keywords import EvalOptions, RunOptions, TrainOptions, WeightOptions
from onnxfit._options import options_of


@pytest.fixture
def model(path):
    return onnxfit.Model(path, loss="cross-entropy", threads=1)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x, y),
        lambda x, y: [x, y],
        lambda x, y: [[x, y]],
        lambda x, y: ({"x": x}, y),
        lambda x, y: {"x": x.tolist(), "labels": y.tolist(), "text": ["a", "b"], "ragged": [[1], []], "none": None},
        lambda x, y: (np.asfortranarray(x), np.repeat(y, 2)[::2]),
        lambda x, y: (x.astype(">f8"), y.astype(np.uint8)),
        lambda x, y: (read_only(x), OnlyDLPack(y)),
        lambda x, y: (OnlyDLPack(np.asfortranarray(x)), y),
    ],
)
def test_forms_of_data(command, path, model, rng, form):
    arrays = classified(rng)
    expected = command.eval(path, arrays, loss="cross-entropy")["loss"]
    assert model.evaluate(form(*arrays.values())).loss == pytest.approx(expected)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack])
def test_arrays_are_read_where_they_lie(model, rng, wrap):
    x, labels = classified(rng).values()
    result = model.fit((wrap(x), labels), lr=0, steps=2, on_step=lambda report: x.fill(0))
    assert result.steps[0].loss != result.steps[1].loss == pytest.approx(model.evaluate((x, labels)).loss)


def test_an_iterable_may_reuse_its_memory(path, rng):
    batches = [classified(rng) for _ in range(3)]

    def refilled():
        buffers = classified(rng)
        for batch in batches:
            for name in batch:
                buffers[name][:] = batch[name]
            yield buffers

    first, second = (onnxfit.Model(path, loss="cross-entropy") for _ in range(2))
    assert [report.total_steps for report in first.fit(refilled()).steps] == [None, None, 3]
    second.fit(batches)
    assert_equal(first.weights(), second.weights())


@pytest.mark.parametrize("claimed", [0, 2, 5])
def test_a_wrong_length_drops_no_batch(model, rng, claimed):
    lying = type("Lying", (list,), {"__len__": lambda self: claimed})(classified(rng) for _ in range(3))
    steps = model.fit(lying, epochs=2, schedule="linear" if claimed else None).steps
    assert [report.epoch for report in steps] == [1, 1, 1, 2, 2, 2]
    assert all(report.lr > 0 for report in steps)


def test_an_endless_iterable_gives_only_the_batches_that_are_used(model, rng):
    drawn = itertools.count()
    assert len(model.fit((classified(rng) for _ in drawn), steps=3, schedule="cosine").steps) == next(drawn) == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, a: m.fit(iter([a]), schedule="linear"), UserError, "no length. Give `steps`"),
        (lambda m, a: m.fit(iter([a]), epochs=2), UserError, "no batches for another pass"),
        (lambda m, a: m.fit([]), UserError, "no batches"),
        (lambda m, a: m.fit(a, eval_data=iter([a])), UserError, "cannot be an iterator"),
        (lambda m, a: m.fit([a], memory_limit="1GB"), UserError, "one by one"),
        (lambda m, a: m.fit([a, a | {"labels": a["labels"] + 3}]), UserError, 'batch 1: array "labels", example 0'),
        (lambda m, a: m.fit(a, batch_size=0), UserError, "`batch_size` must be at least 1"),
        (lambda m, a: m.fit(a, batchsize=1), TypeError, "Did you mean `batch_size`"),
        (lambda m, a: m.fit(a, epochs=1.5), UserError, "`epochs`"),
        (lambda m, a: m.fit(a, no_shuffle="no"), TypeError, "True or False"),
        (lambda m, a: m.fit(a, freeze=["typo"]), UserError, "matches no tensor"),
        (lambda m, a: m.fit(a, tensor_parallel=40), UserError, "`tensor_parallel` 40 gains nothing"),
        (lambda m, a: m.fit(a, resume=True), UserError, "`resume` must be used with `checkpoint`"),
        (lambda m, a: m.fit(a, out="x.onnx"), TypeError, "argument of `fit` or `save`"),
        (lambda m, a: m.fit(a, on_step=lambda report: m.step(a)), UserError, "inside another"),
        (lambda m, a: m.fit(a, on_step=lambda report: m.fit(a)), UserError, "inside another"),
        (lambda m, a: m.fit("missing.npz"), UserError, "missing.npz"),
        (lambda m, a: m.fit(3), TypeError, "not int"),
        (lambda m, a: m.step((a["x"],)), UserError, 'no array "labels"'),
        (lambda m, a: m.step((a["x"],) * 3), UserError, "has 3 arrays"),
        (lambda m, a: m.step((a["x"][:0], a["labels"][:0])), UserError, "no examples"),
        (lambda m, a: m.step((a["x"][:, :2], a["labels"])), UserError, "its shape is"),
        (lambda m, a: m.step((a["x"], ["cat"] * 10)), UserError, "it holds strings"),
        (lambda m, a: m.step((a["x"] * 1j, a["labels"])), UserError, "its dtype is complex"),
        (lambda m, a: m.step(a, lr=-1), UserError, "`lr` must be"),
        (lambda m, a: m.step({1: a["x"]}), TypeError, "must be strings"),
        (lambda m, a: m.predict([a["x"], a["x"]]), UserError, "list of like arrays"),
        (lambda m, a: m.save("/no/such/folder/x.onnx"), UserError, "no/such/folder"),
    ],
)
def test_a_fault_is_named_and_leaves_the_model_usable(model, rng, call, error, message):
    arrays = classified(rng)
    with pytest.raises(error, match=message):
        call(model, arrays)
    assert np.isfinite(model.step(arrays).loss)


def test_a_bad_batch_leaves_no_trace(command, path, rng):
    arrays = classified(rng)
    command.train(path, arrays, loss="cross-entropy", steps=3, accumulate=2, no_shuffle=True)
    model = onnxfit.Model(path, loss="cross-entropy", accumulate=2)
    for expected in command.losses:
        assert model.step(arrays).loss == expected
        for name, value in [("x", np.nan), ("labels", 7)]:
            spoiled = arrays | {name: arrays[name].copy()}
            spoiled[name][-1] = value
            with pytest.raises(UserError, match=r"example.* 9"):
                model.step(spoiled)


def test_only_floats_have_gradients(command, rng):
    model = onnxfit.Model(command.model_file(encoder(rng)), head="classifier:3")
    with pytest.raises(UserError, match="only floats"):
        model.gradients(texts(rng), "input_ids")


def test_the_file_is_never_written_may_be_deleted_and_must_not_be_overwritten(path, model, rng):
    with pytest.raises(UserError, match=r"model\.onnx"):
        model.save(path)
    path.unlink()
    model.fit(classified(rng))
    onnx.save(linear(rng), path)
    model.fit(classified(rng))
    other = onnxfit.Model(path)
    path.write_bytes(b"")
    with pytest.raises(UserError, match="overwritten"):
        other.weights()


def test_odd_paths(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path.rename("--lr \udcff.onnx")
    onnxfit.Model("--lr \udcff.onnx").save("train")
    assert onnxfit.Model("train").inputs == ["x"]
    with pytest.raises(UserError, match="xfe"):
        onnxfit.Model("\udcfe")


@pytest.mark.parametrize(
    ("name", "function", "keywords"),
    [
        ("train", onnxfit.train, TrainOptions),
        ("plan", onnxfit.plan, TrainOptions),
        ("eval", onnxfit.evaluate, EvalOptions),
        ("run", onnxfit.run, RunOptions),
        ("inspect", onnxfit.inspect, WeightOptions),
    ],
)
def test_the_typed_keywords_are_the_commands_options(name, function, keywords):
    options, hints = options_of(name), typing.get_type_hints(keywords)
    parameters = inspect.signature(function).parameters.keys() - {"model", "options", "on_step", "progress"}
    assert hints.keys() | parameters == options.keys()
    scalars = {"": bool, "N": int, "STEPS": int, "X": float, "NAME": str}
    for keyword, hint in hints.items():
        option, first = options[keyword], typing.get_args(hint)[0]
        if option.is_repeatable:
            assert typing.get_origin(first) is not None, f"{keyword} takes a sequence"
        else:
            assert first is scalars.get(option.placeholder, first), keyword
