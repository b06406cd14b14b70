"""A step computes only the rows that count, and its result is that of all rows."""

import copy
import re

import numpy as np
import pytest
from harness import declare, make_model, node, run_onnxruntime, weights_of
from models import floats, log_softmax
from onnx import TensorProto

WIDTH, WORDS, TOKENS = 6, 11, 37
RUN = {"optimizer": "sgd", "lr": 0.1, "batch_size": 4, "epochs": 2, "no_shuffle": True}

ATTENTION = [
    node("Einsum", ["x", "x"], ["scores"], equation="nqd,nkd->nqk"),
    node("Transpose", ["is_token"], ["is_key"], perm=[0, 2, 1]),
    node("Where", ["is_key", "scores", "lowest"], ["masked_scores"]),
    node("Softmax", ["masked_scores"], ["shares"]),
    node("MatMul", ["shares", "x"], ["mixed"]),
]

CAUSAL = [*ATTENTION[:2], node("And", ["is_key", "causal"], ["is_seen"])]
CAUSAL += [node("Where", ["is_seen", "scores", "lowest"], ["masked_scores"]), *ATTENTION[3:]]
# No composite stands for attention whose scores are capped.
CAPPED = [
    node("Einsum", ["x", "x"], ["raw"], equation="nqd,nkd->nqk"),
    node("Tanh", ["raw"], ["scores"]),
    *ATTENTION[1:],
]


def over_channels(kind, source, *weights, outputs=("filtered",), **attributes):
    return [
        node("Transpose", [source], ["channels"], perm=[0, 2, 1]),
        node(kind, ["channels", *weights], outputs, **attributes),
        node("Transpose", ["filtered"], ["change"], perm=[0, 2, 1]),
        node("Add", ["x", "change"], ["mixed"]),
    ]


SEES_PADDING = {
    "plain mean": [node("ReduceMean", ["x"], ["mean"], axes=[1]), node("Add", ["x", "mean"], ["mixed"])],
    "convolution": over_channels("Conv", "x", "kernel", pads=[2, 2]),
    "convolution that starts at zero": over_channels("Conv", "x", "zero_kernel", pads=[2, 2]),
    "masked mean over the padded length": [
        node("Where", ["is_token", "x", "zero"], ["kept"]),
        node("ReduceMean", ["kept"], ["mean"], axes=[1]),
        node("Add", ["x", "mean"], ["mixed"]),
    ],
    "bias after the mask": [
        node("Where", ["is_token", "x", "zero"], ["kept"]),
        node("Add", ["kept", "bias"], ["shifted"]),
        *over_channels("Conv", "shifted", "kernel", pads=[2, 2]),
    ],
    "batch norm": over_channels(
        "BatchNormalization", "x", "scale", "bias", "mu", "sigma", outputs=["filtered", "m", "v"], training_mode=1
    ),
}


def tagger(rng, mixing=ATTENTION, tokens="tokens", rows=WORDS):
    """Logits for each token, from embeddings that the nodes of `mixing` turn from "x" into "mixed"."""
    nodes = [
        node("Gather", ["table", "input_ids"], ["words"]),
        node("MatMul", ["words", "inner"], ["x"]),
        node("Unsqueeze", ["attention_mask", "last"], ["mask_column"]),
        node("Cast", ["mask_column"], ["is_token"], to=TensorProto.BOOL),
        *mixing,
        node("Tanh", ["mixed"], ["hidden"]),
        node("MatMul", ["hidden", "out"], ["y"]),
    ]
    stored = {
        "table": floats(rng, rows, WIDTH),
        "out": floats(rng, WIDTH, WORDS),
        "kernel": floats(rng, WIDTH, WIDTH, 5) / 4,
        "zero_kernel": np.zeros((WIDTH, WIDTH, 5), np.float32),
        **{name: floats(rng, WIDTH) ** 2 for name in ("scale", "mu", "sigma")},
        "bias": np.zeros(WIDTH, np.float32),
        "zero": np.float32(0),
        "lowest": np.float32(-3e38),
        "last": np.array([2]),
        "causal": np.tri(TOKENS, dtype=bool),
        "inner": floats(rng, WIDTH, WIDTH),
    }
    used = {name: value for name, value in stored.items() if any(name in each.input for each in nodes)}
    inputs = [declare(name, ["n", tokens], np.int64) for name in ("input_ids", "attention_mask")]
    return make_model(nodes, inputs, [declare("y", ["n", tokens, WORDS])], used)


def padded(rng):
    mask = np.arange(TOKENS) < np.array([3, 8, 2, 5, 4, 20, 9, 1, 16, 7, 2])[:, None]
    ids = rng.integers(1, WORDS, size=mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "labels": np.where(mask, ids, -100)}


def prompted(rng):
    """All texts start with the same 20 tokens, and only their last two have labels."""
    lengths = rng.integers(23, 28, (8, 1))
    mask, ids = np.arange(TOKENS) < lengths, rng.integers(WORDS, size=(8, TOKENS))
    ids[:, :20] = ids[0, :20]
    labels = np.where(mask & (np.arange(TOKENS) >= lengths - 2), ids, -100)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "labels": labels}


def on_the_left(data):
    shifts = TOKENS - data["attention_mask"].sum(1)
    return {name: np.stack([np.roll(*each) for each in zip(x, shifts, strict=True)]) for name, x in data.items()}


def savings_of(onnxfit, model, data, **options):
    """Trains with and without --keep-padding, expects the same, and returns what `plan` says of the second."""
    options = RUN | {"loss": "cross-entropy"} | options
    expected = weights_of(onnxfit.train(model, data, keep_padding=True, **options))
    losses = onnxfit.losses
    actual = weights_of(onnxfit.train(model, data, profile=True, **options))
    assert onnxfit.oracle_calls() == 0
    np.testing.assert_allclose(onnxfit.losses, losses, rtol=1e-5)
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, atol=1e-5)
    savings = onnxfit.plan(model, data, **options)["savings"]
    return "\n".join(f"{each['kind']} {'yes' if each['applies'] else 'no'}: {each['detail']}" for each in savings)


SPREADS = [{}, {"accumulate": 3}, {"replicas": 2}, {"replicas": 3, "shard": "weights", "shard_min_elements": 1}]


@pytest.mark.parametrize("options", [*SPREADS, {"lora": 2}, {"recompute": "all"}], ids=str)
@pytest.mark.parametrize("side", [dict, on_the_left])
@pytest.mark.parametrize("mixing", [ATTENTION, CAPPED], ids=["whole", "in pieces"])
def test_padding_is_skipped_with_the_same_dropout(onnxfit, rng, mixing, side, options):
    assert "rows yes" in savings_of(onnxfit, tagger(rng, mixing), side(padded(rng)), dropout=0.2, **options)


def test_plan_counts_the_rows(onnxfit, rng):
    # The first four examples have 18 tokens.
    assert "rows yes: 100% of the products take 24 rows of 148" in savings_of(onnxfit, tagger(rng), padded(rng))
    assert "attention takes 8 positions of 37" in savings_of(onnxfit, tagger(rng, CAPPED), padded(rng))
    kept = onnxfit(
        "plan", onnxfit.folder / "model.onnx", data=onnxfit.folder / "data.npz", loss="cross-entropy", keep_padding=True
    )
    assert "--keep-padding is given" in kept


def test_a_long_table_accumulates_the_rows_of_any_length(onnxfit, rng):
    assert "rows yes" in savings_of(onnxfit, tagger(rng, rows=20000), padded(rng), accumulate=2)


@pytest.mark.parametrize("pool", ["mean", "first"])
@pytest.mark.parametrize("options", SPREADS, ids=str)
def test_a_head_that_pools(onnxfit, rng, pool, options):
    data = padded(rng) | {"labels": rng.integers(3, size=11)}
    options = options | {"head": "classifier:3", "model_output": "hidden", "pool": pool, "dropout": 0.2}
    assert "rows yes" in savings_of(onnxfit, tagger(rng), data, eval_data=onnxfit.folder / "data.npz", **options)


def test_replicas_share_the_tokens_and_not_the_examples(onnxfit, rng):
    mask = np.arange(TOKENS) < np.array([24, 24, 24, 24, 8, 8, 8, 8])[:, None]
    data = {"input_ids": rng.integers(WORDS, size=mask.shape), "attention_mask": mask.astype(np.int64)}
    data["labels"] = data["input_ids"]
    # By examples, the first would have 96 rows. By tokens it has 72, which is rounded up to 80.
    assert "take 160 rows" in savings_of(onnxfit, tagger(rng), data, replicas=2, batch_size=8)


def test_labels_alone_show_the_rows_to_a_model_without_a_mask(onnxfit, rng):
    assert "rows yes: 100%" in savings_of(onnxfit, tagger(rng, [node("Neg", ["x"], ["mixed"])]), padded(rng))


def test_a_fixed_length_is_no_obstacle(onnxfit, rng):
    assert "rows yes: 100%" in savings_of(onnxfit, tagger(rng, tokens=TOKENS), padded(rng))


@pytest.mark.parametrize("mixing", SEES_PADDING)
def test_plan_names_the_node_that_sees_the_padding(onnxfit, rng, mixing):
    kind = "ReduceMean" if "mean" in mixing else "BatchNormalization" if "norm" in mixing else "Conv"
    savings = savings_of(onnxfit, tagger(rng, SEES_PADDING[mixing]), padded(rng))
    # Behind a mask, the layers before it can skip the padding again.
    assert f"rows no: {kind}" in savings or "mask" in mixing


def test_a_regression_for_each_token_leaves_out_the_padding(onnxfit, rng):
    data = padded(rng) | {"labels": floats(rng, 11, TOKENS, WORDS)}
    assert "rows yes: 100%" in savings_of(onnxfit, tagger(rng), data, loss="mse")


def test_odd_masks_count_as_they_are(onnxfit, rng):
    data = padded(rng) | {"labels": rng.integers(3, size=11)}
    data["attention_mask"][0, 30] = 1
    data["attention_mask"][2] = 0
    data["attention_mask"][5, 1::2] = 0
    savings_of(onnxfit, tagger(rng), data, head="classifier:3", model_output="hidden")


@pytest.mark.parametrize("options", [{}, {"replicas": 2}, {"lora": 2}], ids=str)
@pytest.mark.parametrize("side", [dict, on_the_left])
def test_a_prompt_is_computed_once(onnxfit, rng, side, options):
    model, data = tagger(rng, CAUSAL, tokens=TOKENS), side(prompted(rng))
    savings = savings_of(onnxfit, model, data, loss="next-token", batch_size=8, **options)
    assert "prefixes yes" in savings
    texts = [ids[mask == 1] for ids, mask in zip(data["input_ids"], data["attention_mask"], strict=True)]
    # The last token predicts nothing.
    prefixes = len({tuple(text[:end]) for text in texts for end in range(1, len(text))})
    labelled, shared = map(int, re.findall(r"take (\d+) rows of 296", savings))
    assert options or (labelled == 16 and prefixes <= shared < prefixes + 16)


@pytest.mark.parametrize(("mixing", "options"), [(ATTENTION, {}), (CAUSAL, {"dropout": 0.2})])
def test_rows_that_see_later_tokens_or_dropout_are_not_shared(onnxfit, rng, mixing, options):
    """The second layer's keys differ from one example to the next."""
    first, second = copy.deepcopy(mixing), copy.deepcopy(mixing)
    made = {name for each in first for name in each.output}
    for each in first:
        each.input[:] = [f"{name}_0" if name in made else name for name in each.input]
        each.output[:] = [f"{name}_0" for name in each.output]
    for each in second:
        each.input[:] = ["mixed_0" if name == "x" else name for name in each.input]
    model = tagger(rng, first + second, tokens=TOKENS)
    assert "prefixes yes" not in savings_of(onnxfit, model, prompted(rng), **options)


def test_what_is_skipped_has_no_effect_in_onnx_runtime_either(onnxfit, rng):
    """The proof, against a probe: other tokens in the padding leave ONNX Runtime's loss as it is, and that is ours."""
    model, data = tagger(rng), padded(rng)
    is_real = data["attention_mask"] == 1
    for filler in (0, rng.integers(WORDS, size=is_real.shape)):
        ids = np.where(is_real, data["input_ids"], filler)
        logs = log_softmax(run_onnxruntime(model, data | {"input_ids": ids})["y"])
        expected = -np.take_along_axis(logs, ids[..., None], 2)[is_real].mean()
        for options in ({}, {"replicas": 2}):
            actual = onnxfit.eval(model, data | {"input_ids": ids}, loss="cross-entropy", batch_size=4, **options)
            assert actual["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("mixing", [ATTENTION, CAUSAL, CAPPED])
def test_run_gives_the_padded_positions_too(onnxfit, rng, mixing):
    model, data = tagger(rng, mixing, tokens=TOKENS), on_the_left(padded(rng))
    np.testing.assert_allclose(onnxfit.run(model, data)["y"], run_onnxruntime(model, data)["y"], atol=1e-4)
