"""Decoders that were exported for generation, with key/value caches and positions among their inputs."""

import numpy as np
import pytest
from harness import Refused, declare, make_model, node, run_onnxruntime
from models import floats, log_softmax
from onnx import TensorProto, helper

CACHE = "past_key_values.0.key"
WIDTH, VOCABULARY = 4, 11


def attend(tag, cached):
    """One causal head whose queries, keys and values are all the embeddings. It ends in `tag + "logits"`."""
    keys = tag + "keys" if cached else "embedded"
    return [
        *([node("Concat", [CACHE, "embedded"], [keys], axis=1)] if cached else []),
        node("Einsum", ["embedded", keys], [tag + "scores"], equation="nqd,nkd->nqk"),
        node("Shape", [keys], [tag + "all"], start=1, end=2),
        node("Shape", ["embedded"], [tag + "new"], start=1, end=2),
        node("Sub", [tag + "all", tag + "new"], [tag + "earlier"]),
        node("Squeeze", [tag + "earlier"], [tag + "diagonal"]),
        node("Exp", [tag + "scores"], [tag + "powers"]),
        node("Trilu", [tag + "powers", tag + "diagonal"], [tag + "seen"], upper=0),
        node("LpNormalization", [tag + "seen"], [tag + "shares"], p=1),
        node("MatMul", [tag + "shares", keys], [tag + "mixed"]),
        node("MatMul", [tag + "mixed", "head"], [tag + "logits"]),
    ]


def branch(tag, cached):
    return helper.make_graph(attend(tag, cached), tag, [], [declare(tag + "logits", None)])


def decoder(rng, masked=True, merged=False):
    inputs = [declare(name, ["n", "tokens"], np.int64) for name in ("input_ids", "position_ids")]
    inputs += [declare(CACHE, ["n", "past", WIDTH])]
    nodes = [
        node("Gather", ["words", "input_ids"], ["word"]),
        node("Gather", ["places", "position_ids"], ["place"]),
        node("Add", ["word", "place"], ["sum" if masked else "embedded"]),
    ]
    if masked:
        inputs += [declare("attention_mask", ["n", "total"], np.int64)]
        nodes += [
            node("Cast", ["attention_mask"], ["real_mask"], to=TensorProto.FLOAT),
            node("Einsum", ["sum", "real_mask"], ["embedded"], equation="nqd,nk->nqd"),
        ]
    if merged:
        inputs += [declare("use_cache_branch", [1], bool)]
        branches = {"then_branch": branch("with_", True), "else_branch": branch("without_", False)}
        nodes += [node("If", ["use_cache_branch"], ["logits"], **branches)]
    else:
        nodes += attend("", True)
    shapes = {"words": (VOCABULARY, WIDTH), "places": (9, WIDTH), "head": (WIDTH, VOCABULARY)}
    weights = {name: floats(rng, *shape) / 5 for name, shape in shapes.items()}
    return make_model(nodes, inputs, [declare("logits", ["n", "tokens", VOCABULARY])], weights)


def prompts(rng, masked=True, past=0):
    """The arrays that a user has, and those that ONNX Runtime needs besides. The padding is on the left."""
    mask = (np.arange(past + 5) >= rng.integers(3 if masked else 1, size=(6, 1))).astype(np.int64)
    given = {"input_ids": rng.integers(VOCABULARY, size=(6, 5))} | ({"attention_mask": mask} if masked else {})
    implied = {
        "position_ids": np.where(mask, mask.cumsum(1) - 1, 1)[:, past:],
        CACHE: floats(rng, 6, past, WIDTH),
        "use_cache_branch": np.array([past > 0]),
    }
    return given, implied


def assert_runs_alike(onnxfit, model, given, implied, **options):
    expected = run_onnxruntime(model, implied | given)["logits"]
    np.testing.assert_allclose(onnxfit.run(model, given, **options)["logits"], expected, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"batch_size": 4}])
@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_run_needs_no_cache_and_no_positions(onnxfit, rng, masked, merged, options):
    assert_runs_alike(onnxfit, decoder(rng, masked, merged), *prompts(rng, masked), **options)


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_positions_and_the_switch_follow_a_given_cache(onnxfit, rng, masked, merged):
    given, implied = prompts(rng, masked, past=3)
    assert_runs_alike(onnxfit, decoder(rng, masked, merged), given | {CACHE: implied[CACHE]}, implied)


def test_given_positions_and_a_given_switch_win(onnxfit, rng):
    given, implied = prompts(rng, past=3)
    given |= implied | {"position_ids": rng.integers(9, size=(6, 5)), "use_cache_branch": np.array([False])}
    assert_runs_alike(onnxfit, decoder(rng, merged=True), given, {}, batch_size=4)


@pytest.mark.parametrize("merged", [False, True])
def test_eval_and_train_say_what_they_supply(onnxfit, rng, merged):
    model, (given, implied) = decoder(rng, merged=merged), prompts(rng)
    scores = log_softmax(run_onnxruntime(model, given | implied)["logits"][:, :-1])
    loss = -np.take_along_axis(scores, given["input_ids"][:, 1:, None], -1)[given["attention_mask"][:, :-1] == 1].mean()
    assert onnxfit.eval(model, given, loss="next-token", batch_size=4)["loss"] == pytest.approx(loss, rel=1e-5)

    gradients = onnxfit.gradients(model, given, loss="next-token", profile=True)
    assert CACHE in onnxfit.stderr and "position_ids" in onnxfit.stderr
    assert onnxfit.oracle_calls() == 0
    for name, expected in onnxfit.gradients(model, given | implied, loss="next-token").items():
        assert expected.any()
        np.testing.assert_allclose(gradients[name], expected, atol=1e-6)
    assert "position_ids" not in onnxfit.stderr


def test_the_tokens_are_still_required(onnxfit, rng):
    with pytest.raises(Refused, match='no array "input_ids"'):
        onnxfit.run(decoder(rng), {"attention_mask": np.ones((2, 5), np.int64)})


def test_the_switch_is_the_same_for_all_examples(onnxfit, rng):
    with pytest.raises(Refused, match="one value for all examples"):
        onnxfit.run(decoder(rng, merged=True), prompts(rng)[0] | {"use_cache_branch": np.arange(6) < 3})
