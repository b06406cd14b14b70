"""What ONNX's node tests leave out of Attention and RotaryEmbedding."""

import numpy as np
import pytest
from checks import assert_gradients, assert_like_onnxruntime
from harness import Refused
from single import ints, single

QKV = [(2, 4, 3, 4), (2, 2, 5, 4), (2, 2, 5, 6)]
MASK = np.array([[1, 0, 1, 1, 0], [0, 1, 1, 0, 1], [1, 1, 0, 1, 1]], bool)


@pytest.mark.parametrize(
    ("inputs", "outputs", "attributes"),
    [
        ([*QKV, MASK], "y", {"is_causal": 1}),
        ([*QKV, MASK], "y--w", {"softcap": 0.5, "qk_matmul_output_mode": 3}),
        ([*QKV, (2, 1, 3, 7), (2, 2, 2, 4), (2, 2, 2, 6)], "ykv", {"is_causal": 1, "scale": 0.3}),
        ([*QKV, None, None, None, ints([5, 2], np.int64)], "y", {}),
        ([*QKV, None, None, None, ints([5, 4], np.int64)], "y", {"is_causal": 1}),
    ],
)
def test_options(onnxfit, inputs, outputs, attributes):
    assert_like_onnxruntime(onnxfit, *single("Attention", inputs, outputs, opset=24, **attributes))


@pytest.mark.parametrize(("left", "right", "is_causal"), [(1, -1, 1), (1, 1, 0), (-1, 0, 0), (0, 2, 1)])
def test_a_window_follows_each_examples_last_keys(onnxfit, left, right, is_causal):
    lengths = ints([5, 4], np.int64)
    window = {"left_window_size": left, "right_window_size": right, "is_causal": is_causal}
    model, arrays = single("Attention", [*QKV, None, None, None, lengths], opset=25, **window)
    q, k, v = arrays["x0"], arrays["x1"].repeat(2, 1), arrays["x2"].repeat(2, 1)
    ends = lengths.reshape(2, 1, 1, 1)
    behind = np.arange(3)[:, None] + ends - 3 - np.arange(5)
    visible = (np.arange(5) < ends) & ((left < 0) | (behind <= left)) & (-behind <= (0 if is_causal else right))
    weights = np.exp(q @ k.swapaxes(2, 3) / 2) * visible
    expected = weights / weights.sum(-1, keepdims=True) @ v
    np.testing.assert_allclose(onnxfit.run(model, arrays)["y"], expected, atol=1e-5)


@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_query_that_sees_no_key_gives_zeros(onnxfit, softcap):
    model, arrays = single("Attention", [*QKV, MASK & [[True], [False], [True]]], opset=23, softcap=softcap)
    outputs = onnxfit.run(model, arrays)
    assert not outputs["y"][:, :, 1].any()
    assert assert_gradients(onnxfit, model, arrays, outputs) == ["x0", "x1", "x2"]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Attention", [(2, 3, 3, 4), *QKV[1:]], {}, "cannot share"),
        ("Attention", [(2, 3, 8)] * 3, {}, "q_num_heads"),
        ("Attention", [(2, 3, 8)] * 3, {"q_num_heads": 0, "kv_num_heads": 2}, "into 0 heads"),
        ("Attention", [*QKV, (2, 5)], {}, "attn_mask"),
        ("Attention", [*QKV, None, (2, 2, 2, 4)], {}, "together"),
        ("Attention", QKV, {"qk_matmul_output_mode": 4}, "qk_matmul_output_mode"),
        ("RotaryEmbedding", [(1, 2, 2, 4), (1, 2, 3), (1, 2, 3)], {}, "cos_cache"),
        ("RotaryEmbedding", [(1, 2, 2, 4), (1, 2, 3), (1, 2, 3)], {"rotary_embedding_dim": 6}, "cannot rotate"),
        ("RotaryEmbedding", [(1, 2, 2, 4), (5, 2), (5, 2), ints([[0, 5]], np.int64)], {}, "5 is outside"),
    ],
)
def test_faults(onnxfit, op, inputs, attributes, message):
    with pytest.raises(Refused, match=message):
        onnxfit.run(*single(op, inputs, opset=23, **attributes))
