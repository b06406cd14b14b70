"""--precision. bf16 is emulated where the processor lacks the instructions."""

import re

import numpy as np
import pytest
from harness import Onnxfit, Refused, declare, make_model, mpirun, node, run_onnxruntime, weights_of
from models import floats
from onnx import TensorProto

WIDTH, HEADS, WORDS, TOKENS = 64, 4, 40, 24
FALLBACK = "so this run uses fp32"
BF16 = {"precision": "bf16"}
TASK = {"loss": "cross-entropy", "threads": 1}
# Rounding to bfloat16 errs by at most this share. The errors of successive roundings add up like a random walk, and
# fewer than 64 lie on a path from the input of these models through the loss to a gradient.
ROUNDING = 2.0**-8
BOUND = ROUNDING * 64**0.5


class Transformer:
    """Tags tokens, in two layers. A "bert" has separate projections and GELU. A "gpt" has one, and gated layers."""

    def __init__(self, style):
        self.rng = np.random.default_rng(3)
        self.nodes, self.weights = [], {}
        x = self.op("Gather", self.stored(floats(self.rng, WORDS, WIDTH)), "input_ids")
        is_key = self.op("Cast", self.op("Unsqueeze", "attention_mask", self.stored([1, 2])), to=TensorProto.BOOL)
        self.mask = self.op("Where", is_key, self.stored(np.float32(0)), self.stored(np.finfo(np.float32).min))
        for _ in range(2):
            x = self.bert_layer(x) if style == "bert" else self.gpt_layer(x)
        self.nodes.append(node("Identity", [self.dense(x, WIDTH, WORDS)], ["y"]))
        inputs = [declare(name, ["n", "tokens"], np.int64) for name in ("input_ids", "attention_mask")]
        self.model = make_model(self.nodes, inputs, [declare("y", ["n", "tokens", WORDS])], self.weights, opset=20)

    def stored(self, value):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(value)
        return name

    def op(self, kind, *inputs, **attributes):
        self.nodes.append(node(kind, inputs, [name := f"v{len(self.nodes)}"], **attributes))
        return name

    def dense(self, x, inputs, outputs):
        product = self.op("MatMul", x, self.stored(floats(self.rng, inputs, outputs) / np.float32(inputs**0.5)))
        return self.op("Add", product, self.stored(floats(self.rng, outputs) / 10))

    def norm(self, x):
        scale, shift = 1 + floats(self.rng, WIDTH) / 10, floats(self.rng, WIDTH) / 10
        return self.op("LayerNormalization", x, self.stored(scale), self.stored(shift))

    def attention(self, *projections):
        q, k, v = (
            self.op("Transpose", self.op("Reshape", x, self.stored([0, 0, HEADS, -1])), perm=order)
            for x, order in zip(projections, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        scores = self.op("Add", self.op("Mul", self.op("MatMul", q, k), self.stored(np.float32(0.25))), self.mask)
        mixed = self.op("Transpose", self.op("MatMul", self.op("Softmax", scores), v), perm=[0, 2, 1, 3])
        return self.dense(self.op("Reshape", mixed, self.stored([0, 0, WIDTH])), WIDTH, WIDTH)

    def bert_layer(self, x):
        x = self.norm(self.op("Add", x, self.attention(*(self.dense(x, WIDTH, WIDTH) for _ in "qkv"))))
        wide = self.op("Gelu", self.dense(x, WIDTH, 4 * WIDTH))
        return self.norm(self.op("Add", x, self.dense(wide, 4 * WIDTH, WIDTH)))

    def gpt_layer(self, x):
        joined = self.dense(self.norm(x), WIDTH, 3 * WIDTH)
        self.nodes.append(node("Split", [joined], parts := [joined + part for part in "qkv"], axis=2, num_outputs=3))
        x = self.op("Add", x, self.attention(*parts))
        normal = self.norm(x)
        gate, up = (self.dense(normal, WIDTH, 2 * WIDTH) for _ in range(2))
        gated = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.op("Add", x, self.dense(gated, 2 * WIDTH, WIDTH))


def sentences(count=8, seed=0, shortest=TOKENS):
    """A token's tag is a function of it, but for a fifth that are noise."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(WORDS, size=(count, TOKENS))
    mask = np.arange(TOKENS) < rng.integers(shortest, TOKENS + 1, size=(count, 1))
    tags = np.where(rng.random(ids.shape) < 0.2, rng.integers(WORDS, size=ids.shape), ids * 7 % WORDS)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "labels": np.where(mask, tags, -100)}


@pytest.fixture(scope="module")
def bert():
    return Transformer("bert").model


@pytest.fixture
def bf16(onnxfit, monkeypatch, bert):
    """The command, where it can really use bfloat16."""
    monkeypatch.setenv("ONNXFIT_EMULATE_BF16", "1")
    onnxfit.plan(bert, sentences(), **TASK, **BF16)
    if FALLBACK in onnxfit.stderr:
        pytest.skip("oneDNN has no bfloat16 on this processor")
    return onnxfit


def assert_rounded(actual, exact):
    """Each tensor is within the bound, and together they are further off than float32 could be."""
    errors = {name: np.linalg.norm(actual[name] - value) for name, value in exact.items()}
    norms = {name: np.linalg.norm(value) for name, value in exact.items()}
    # The gradient of the keys' bias is zero but for rounding.
    floor = max(norms.values()) / 100
    shares = {name: errors[name] / max(norms[name], floor) for name in exact}
    assert ROUNDING / 16 < max(shares.values()) < BOUND, shares


@pytest.mark.parametrize("style", ["bert", "gpt"])
@pytest.mark.parametrize(
    "options",
    [
        {"recompute": "none"},
        {"threads": 2, "dropout": 0.1, "clip_norm": 1},
        {"recompute": "all", "accumulate": 2},
        {"replicas": 3, "shard": "weights", "shard_min_elements": 0},
    ],
    ids=str,
)
def test_gradients_differ_by_rounding_and_nothing_is_left_to_the_oracle(bf16, style, options):
    subject = Transformer(style).model, sentences(12)
    exact = bf16.gradients(*subject, **TASK | options)
    assert_rounded(bf16.gradients(*subject, **TASK | options, **BF16, profile=True), exact)
    assert bf16.oracle_calls() == 0


@pytest.mark.parametrize("style", ["bert", "gpt"])
@pytest.mark.parametrize(
    "options", [{"threads": 2, "dropout": 0.1}, {"replicas": 2}, {"lora": 4}, {"device": "reference"}], ids=str
)
def test_int16_is_within_half_a_percent(onnxfit, style, options):
    subject = Transformer(style).model, sentences(6)
    exact = onnxfit.gradients(*subject, **TASK | options)
    found = onnxfit.gradients(*subject, **TASK | options, precision="int16")
    if FALLBACK in onnxfit.stderr:
        pytest.skip("this processor has no int16 products")
    error, norm = (sum(np.sum((x - share * found[name]) ** 2) for name, x in exact.items()) ** 0.5 for share in (1, 0))
    assert 1e-5 < error / norm < 0.005


def test_auto_repeats(onnxfit, bert):
    first, second = (onnxfit.train(bert, sentences(), **TASK, precision="auto") for _ in range(2))
    assert first == second
    assert FALLBACK not in onnxfit.stderr


def test_the_oracle_rounds_too(onnxfit, bert):
    subject = bert, sentences(2)
    exact = onnxfit.gradients(*subject, **TASK)
    assert_rounded(onnxfit.gradients(*subject, **TASK, **BF16, device="reference"), exact)


@pytest.mark.parametrize("style", ["bert", "gpt"])
def test_only_the_weights_are_converted_on_their_own_and_only_once(bf16, monkeypatch, style):
    model = Transformer(style).model
    monkeypatch.setenv("ONNXFIT_DUMP", str(bf16.folder))
    bf16.plan(model, sentences(), **TASK, **BF16)
    text = max(bf16.folder.glob("*-precision.ir")).read_text()
    shapes = [tuple(map(int, sizes)) for sizes in re.findall(r"^%\d+ = cast %\d+ : bf16\[(\d+),(\d+)\]", text, re.M)]
    factors = [
        weights_of(model)[n.input[1]].shape for n in model.graph.node if n.op_type == "MatMul" and "w" in n.input[1]
    ]
    # A "bert" multiplies its embeddings as they were gathered.
    assert sorted(shapes) == sorted(factors + [(8 * TOKENS, WIDTH)] * (style == "bert"))


@pytest.mark.parametrize(
    "spread", [{}, {"accumulate": 2}, {"replicas": 2, "shard": "weights"}, {"replicas": 2, "accumulate": 2}], ids=str
)
def test_activations_take_less_memory_and_the_states_the_same(bf16, bert, spread):
    options = TASK | spread | {"batch_size": 512}
    exact, rounded = (bf16.plan(bert, sentences(512), **options, **precision)["memory"] for precision in ({}, BF16))
    assert rounded["activations"] < 0.75 * exact["activations"]
    assert (rounded["weights"], rounded["optimizer"]) == (exact["weights"], exact["optimizer"])


def test_run_and_eval(bf16, bert):
    data = sentences()
    assert_rounded(bf16.run(bert, data, **BF16, threads=1), run_onnxruntime(bert, data))
    exact, rounded = (bf16.eval(bert, data, **TASK, **precision)["loss"] for precision in ({}, BF16))
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=ROUNDING)


def test_it_trains_to_the_same_accuracy(bf16, bert):
    options = TASK | {"lr": 3e-3, "batch_size": 8, "eval_data": bf16.data_file(sentences(64, seed=1), "held.npz")}
    accuracies = []
    for precision in ({}, BF16):
        bf16.train(bert, sentences(240), **options, **precision)
        accuracies.append(bf16.log[-1]["eval_accuracy"])
    assert accuracies[0] > 0.75
    assert accuracies[1] == pytest.approx(accuracies[0], abs=0.005)


def test_padding_is_still_cut(bf16, bert):
    data = sentences(8, shortest=5)
    data["attention_mask"][:, 12:], data["labels"][:, 12:] = 0, -100
    bf16.train(bert, data, **TASK, **BF16, profile=True)
    assert "depends on the padding" not in bf16.stderr
    assert f"[{8 * TOKENS},{WIDTH}]" not in bf16.stdout.replace(" ", "")


def test_a_maximum_still_finds_its_winners(bf16, rng):
    """The gated values are computed again in the backward pass, and compared with the maxima of the first time."""
    nodes = [
        node("MatMul", ["x", "gate"], ["a"]),
        node("MatMul", ["x", "up"], ["b"]),
        node("Mul", ["a", "b"], ["gated"]),
        node("ReduceMax", ["gated"], ["pooled"], axes=[1], keepdims=0),
        node("MatMul", ["pooled", "out"], ["y"]),
    ]
    weights = {name: floats(rng, 32, 32) / 5 for name in ("gate", "up", "out")}
    model = make_model(nodes, [declare("x", ["n", 20, 32])], [declare("y", ["n", 32])], weights)
    data = {"x": floats(rng, 32, 20, 32), "labels": floats(rng, 32, 32)}
    options = {"loss": "mse", "threads": 1, **BF16}
    # Rounding may crown another winner than float32 does, so the oracle's rounding is the measure.
    expected = bf16.gradients(model, data, **options, device="reference")
    for name, slope in bf16.gradients(model, data, **options).items():
        assert np.linalg.norm(slope - expected[name]) < BOUND * np.linalg.norm(expected[name])


def test_resuming_is_exact_and_may_change_the_precision(bf16, bert):
    subject, options = (bert, sentences(16)), TASK | {"batch_size": 4, "steps": 4}
    unbroken = bf16.train(*subject, **options, **BF16)
    losses = bf16.losses
    for name, first, second in (("same", BF16, BF16), ("up", BF16, {}), ("down", {}, BF16)):
        bf16.train(*subject, **options | {"steps": 2}, **first, checkpoint=bf16.folder / name)
        resumed = bf16.train(*subject, **options, **second, checkpoint=bf16.folder / name, resume=True)
        assert (resumed == unbroken) == (name == "same")
        assert bf16.losses == pytest.approx(losses, rel=ROUNDING)


@pytest.mark.parametrize(("isa", "emulate"), [("AVX2", "1"), ("AVX512_CORE", "0")])
def test_without_the_instructions_it_says_so_and_uses_fp32(onnxfit, monkeypatch, bert, isa, emulate):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", isa)
    monkeypatch.setenv("ONNXFIT_EMULATE_BF16", emulate)
    for command in (Onnxfit.train, Onnxfit.eval):
        exact = command(onnxfit, bert, sentences(), **TASK)
        assert FALLBACK not in onnxfit.stderr
        assert command(onnxfit, bert, sentences(), **TASK, **BF16) == exact
        assert onnxfit.stderr.count(FALLBACK) == 1
    onnxfit.run(bert, sentences(), **BF16)
    assert FALLBACK in onnxfit.stderr


def test_one_rank_without_the_instructions_takes_all_to_fp32(bf16, bert):
    bf16.launcher = mpirun(2)
    exact = bf16.train(bert, sentences(), **TASK)
    assert bf16.train(bert, sentences(), **TASK, **BF16) != exact
    limit = '[ "$OMPI_COMM_WORLD_RANK" = 1 ] && export ONEDNN_MAX_CPU_ISA=AVX2; exec "$@"'
    bf16.launcher = [*mpirun(2), "sh", "-c", limit, "sh"]
    assert bf16.train(bert, sentences(), **TASK, **BF16) == exact
    assert bf16.stderr.count(FALLBACK) == 1
    assert "rank 1" in bf16.stderr


def test_an_unknown_precision(onnxfit, bert):
    with pytest.raises(Refused, match='--precision must be fp32, bf16, int16 or auto, not "fp16"'):
        onnxfit.eval(bert, sentences(), **TASK, precision="fp16")
