"""The com.microsoft operators, against ONNX Runtime where it has a CPU kernel and otherwise against NumPy."""

import math

import numpy as np
import pytest
from checks import assert_gradients, assert_like_onnxruntime, assert_outputs
from harness import Refused, run_onnxruntime
from single import ints, single

X, ROW = (2, 3, 8), (8,)
IMAGE = (2, 4, 3, 5)
IDS = ints([[1, 4, 2], [0, 3, 3]])
FLAGS = ints([[1, 1, 1], [1, 1, 0]])
POSITIONS = ints([[1, 2, 3], [0, 3, 5]], np.int64)
HEADS = {"num_heads": 2}
PROJECTED = [X, (8, 24), (24,)]
CACHE = (2, 2, 2, 4)
GROUPS = {"num_heads": 4, "kv_num_heads": 2}
ROTARY = {"do_rotary": 1, **GROUPS}
TABLES = [(9, 8), (9, 8)]


def grouped(queries, stored, lengths, packed=False):
    """The first seven inputs of GroupQueryAttention, with heads of size 16."""
    batch = len(lengths)
    qkv = [(batch, queries, 128), None, None] if packed else [(batch, queries, n) for n in (64, 32, 32)]
    past = None if stored is None else (batch, 2, stored, 16)
    return [*qkv, past, past, ints(lengths) - 1, ints(max(lengths))]


def borrowing(queries, stored, lengths):
    """The same for a layer that has no keys of its own, and attends to another layer's cache."""
    q, _, _, *rest = grouped(queries, stored, lengths)
    return [q, (q[0], 0, 32), (q[0], 0, 32), *rest]


CASES = [
    ("Gelu", [X], "y", {}),
    ("BiasGelu", [X, ROW], "y", {}),
    ("FastGelu", [X], "y", {}),
    ("FastGelu", [X, ROW], "y", {}),
    ("QuickGelu", [X], "y", {}),
    ("FusedMatMul", [(2, 4, 3), (5, 4)], "y", {"transA": 1, "transB": 1, "alpha": 0.5}),
    ("FusedMatMul", [(3, 2, 4), (5, 2, 4)], "y", {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
    ("FusedMatMul", [X, ROW], "y", {}),
    ("FusedGemm", [(4, 3), (4, 8), ROW], "y", {"transA": 1, "beta": 2.0, "activation": "Relu"}),
    ("FusedGemm", [(3, 4), (4, 8)], "y", {"activation": "LeakyRelu", "activation_alpha": 0.3}),
    ("FusedConv", [IMAGE, (4, 4, 3, 3), (4,), IMAGE], "y", {"activation": "Relu", "pads": [1, 1, 1, 1]}),
    ("FusedConv", [IMAGE, (2, 4, 1, 1)], "y", {"activation": "Clip", "activation_params": [-0.5, 0.75]}),
    ("FusedConv", [IMAGE, (2, 4, 1, 1)], "y", {"activation": "HardSigmoid", "activation_params": [0.4, 0.3]}),
    ("SkipLayerNormalization", [X, X, ROW, ROW, ROW], "y--s", {"epsilon": 0.1}),
    ("SkipLayerNormalization", [X, (3, 8), ROW], "y", {}),
    ("SkipSimplifiedLayerNormalization", [X, X, ROW, ROW], "y--s", {"epsilon": 0.1}),
    ("EmbedLayerNormalization", [IDS, FLAGS, (5, 8), (4, 8), (2, 8), ROW, ROW, FLAGS], "yis", {}),
    ("EmbedLayerNormalization", [IDS, None, (5, 8), (5, 8), None, ROW, ROW, None, IDS[:1]], "yi", {}),
    ("RotaryEmbedding", [X, POSITIONS, (6, 2), (6, 2)], "y", {"interleaved": 1}),
    ("RotaryEmbedding", [(2, 2, 3, 4), ints([2], np.int64), (6, 2), (6, 2)], "y", {}),
    ("RotaryEmbedding", [X, POSITIONS, (6, 1), (6, 1)], "y", {"rotary_embedding_dim": 2, **HEADS}),
    ("Attention", [*PROJECTED, ints([3, 2])], "y", HEADS),
    ("Attention", [*PROJECTED, ints([3, 2, 1, 0])], "y", {"mask_filter_value": -2.0, **HEADS}),
    ("Attention", [X, (8, 20), (20,), FLAGS, None, (1, 2, 3, 3)], "y", {"qkv_hidden_sizes": [8, 8, 4], **HEADS}),
    ("Attention", [*PROJECTED, None, (2, *CACHE)], "yp", {"unidirectional": 1, "scale": 0.3, **HEADS}),
    ("MultiHeadAttention", [X, (2, 3, 8), (2, 3, 4), (20,), FLAGS, (2, 1, 3, 3)], "y", HEADS),
    ("MultiHeadAttention", [X, X, X, None, ints([np.tri(3), np.eye(3)])], "y", HEADS),
    ("MultiHeadAttention", [X, X, X, (24,), None, None, CACHE, CACHE], "ykv", {"unidirectional": 1, **HEADS}),
    ("MultiHeadAttention", [X, CACHE, CACHE, (24,)], "y", HEADS),
    ("GroupQueryAttention", grouped(3, None, [3, 2]), "ykv", GROUPS),
    ("GroupQueryAttention", [*grouped(3, 0, [3, 3], packed=True), *TABLES], "ykv", ROTARY),
    ("GroupQueryAttention", [*grouped(1, 4, [5, 3]), *TABLES], "ykv", {"rotary_interleaved": 1, **ROTARY}),
    ("GroupQueryAttention", grouped(3, 6, [5]), "ykv", {"local_window_size": 2, "softcap": 0.5, **GROUPS}),
    ("GroupQueryAttention", [*grouped(3, None, [3, 3]), *TABLES, POSITIONS, (2, 1, 3, 3), (4,)], "ykv", ROTARY),
    ("GroupQueryAttention", grouped(3, None, [3, 3]), "ykv", {"smooth_softmax": 1, "causal": 0, **GROUPS}),
    ("GroupQueryAttention", borrowing(3, 3, [3, 3]), "ykv", GROUPS),
    ("GroupQueryAttention", [*borrowing(1, 5, [5, 3]), *TABLES], "y", ROTARY),
    ("GroupQueryAttention", [*borrowing(3, 5, [5]), *TABLES], "ykv", {"local_window_size": 2, **ROTARY}),
]


@pytest.mark.parametrize(("op", "inputs", "outputs", "attributes"), CASES)
def test_like_onnxruntime(onnxfit, op, inputs, outputs, attributes):
    model, arrays = single(f"com.microsoft.{op}", inputs, outputs, **attributes)
    floats = [name for name, array in arrays.items() if array.dtype.kind == "f" and array.size]
    assert assert_like_onnxruntime(onnxfit, model, arrays) == floats


def test_grouped_heads_are_normalised_before_they_are_rotated(onnxfit):
    inputs = [*grouped(3, None, [3, 3]), *TABLES, *[None] * 5, (16,), (16,)]
    model, arrays = single("com.microsoft.GroupQueryAttention", inputs, "ykv", k_norm_epsilon=0.5, **ROTARY)
    normalised = dict(arrays)
    for name, weight, epsilon in (("x0", "x14", 1e-6), ("x1", "x15", 0.5)):
        heads = arrays[name].reshape(2, 3, -1, 16)
        heads = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * arrays[weight]
        normalised[name] = heads.reshape(2, 3, -1)
    plain, _ = single("com.microsoft.GroupQueryAttention", inputs[:9], "ykv", **ROTARY)
    assert_outputs(onnxfit.run(model, arrays), run_onnxruntime(plain, normalised), atol=1e-5)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def fast_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def group_norm(x, scale, bias):
    """Two groups, with channels last."""
    groups = x.reshape(len(x), -1, 2, x.shape[-1] // 2)
    normal = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    return normal.reshape(x.shape) * scale + bias


def silu(x):
    return x / (1 + np.exp(-x))


def packed_attention(qkv):
    q, k, v = qkv.transpose(3, 0, 2, 1, 4)
    return (softmax(q @ k.swapaxes(2, 3) / 2) @ v).swapaxes(1, 2).reshape(X)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "definition"),
    [
        ("BiasAdd", [X, ROW, X], {}, lambda x, b, skip: x + b + skip),
        ("BiasSplitGelu", [X, ROW], {}, lambda x, b: (x + b)[..., :4] * gelu(x + b)[..., 4:]),
        ("BiasSoftmax", [X, (2, 1, 8)], {"axis": 2, "is_inner_broadcast": 1}, lambda x, b: softmax(x + b)),
        ("BiasSoftmax", [X, (1, 3, 8)], {"axis": 2, "is_inner_broadcast": 0}, lambda x, b: softmax(x + b)),
        ("GemmFastGelu", [X, (8, 8), ROW], {}, lambda x, w, b: fast_gelu(x @ w + b)),
        (
            "NhwcConv",
            [(2, 3, 3, 4), (5, 1, 2, 4), (5,)],
            {},
            lambda x, w, b: x[:, :, :-1] @ w[:, 0, 0].T + x[:, :, 1:] @ w[:, 0, 1].T + b,
        ),
        ("GroupNorm", [(2, 3, 2, 8), ROW, ROW], {"groups": 2, "activation": 1}, lambda *a: silu(group_norm(*a))),
        (
            "GroupNorm",
            [IMAGE, (4,), (4,)],
            {"groups": 2, "activation": 0, "channels_last": 0},
            lambda x, s, b: np.moveaxis(group_norm(np.moveaxis(x, 1, 3), s, b), 3, 1),
        ),
        (
            "SkipGroupNorm",
            [(2, 3, 2, 8), ROW, ROW, (2, 8), ROW],
            {"groups": 2, "activation": 0},
            lambda x, s, b, skip, shift: group_norm(x + skip[:, None, None] + shift, s, b),
        ),
        ("MultiHeadAttention", [(2, 3, 2, 3, 4)], HEADS, packed_attention),
    ],
)
def test_like_numpy(onnxfit, op, inputs, attributes, definition):
    model, arrays = single(f"com.microsoft.{op}", inputs, **attributes)
    expected = {"y": definition(*arrays.values()).astype(np.float32)}
    assert_outputs(onnxfit.run(model, arrays), expected, atol=1e-5)
    assert assert_gradients(onnxfit, model, arrays, expected) == list(arrays)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Attention", PROJECTED, {"do_rotary": 1, **HEADS}, "do_rotary"),
        ("Attention", PROJECTED, {"qkv_hidden_sizes": [8, 8], **HEADS}, "cannot split"),
        ("Attention", [*PROJECTED, ints([1, 2, 3])], HEADS, "mask of shape"),
        ("BiasGelu", [X, (3,)], {}, "must have shape"),
        ("GroupQueryAttention", grouped(3, 1, [6]), GROUPS, "total_sequence_length"),
        ("GroupQueryAttention", borrowing(3, 2, [3]), GROUPS, "total_sequence_length"),
        ("GroupQueryAttention", grouped(3, 0, [3]), {"k_quant_type": "PER_TENSOR", **GROUPS}, "quantised"),
    ],
)
def test_faults(onnxfit, op, inputs, attributes, message):
    with pytest.raises(Refused, match=message):
        onnxfit.run(*single(f"com.microsoft.{op}", inputs, **attributes))
