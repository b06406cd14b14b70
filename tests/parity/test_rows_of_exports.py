"""Real exports skip their padding, and their gradients stay PyTorch's."""

import numpy as np
import pytest
import torch
import transformers
from zoo import ByKeyword

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
RELATIVE = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 16}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 8, "use_cache": False}
FAMILIES = {
    "Bert": ("SequenceClassification", SIZES),
    "Roberta": ("TokenClassification", SIZES),
    "MPNet": ("SequenceClassification", SIZES),
    "DebertaV2": ("SequenceClassification", SIZES | RELATIVE),
    "Qwen3": ("CausalLM", DECODER),
    "Gemma2": ("CausalLM", DECODER | {"sliding_window": 6, "attn_implementation": "eager"}),
    "Llama": ("SequenceClassification", DECODER | {"pad_token_id": 1}),
    "T5": (
        "ConditionalGeneration",
        {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "use_cache": False}
        | {"attn_implementation": "eager"},
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_skips_its_padding(onnxfit, rng, family):
    torch.manual_seed(0)
    task, sizes = FAMILIES[family]
    mask = np.arange(40) < np.array([[12], [14], [11], [15]])
    ids = np.where(mask, rng.integers(2, 50, mask.shape), 1)
    ids[:, :9] = ids[0, :9]
    arrays = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
    arrays |= {"decoder_input_ids": ids[:, :24]} if family == "T5" else {}
    network = getattr(transformers, f"{family}For{task}")(getattr(transformers, f"{family}Config")(**sizes))
    model, inputs = ByKeyword(network, arrays).eval(), tuple(map(torch.from_numpy, arrays.values()))
    path = onnxfit.folder / "export.onnx"
    torch.onnx.export(model, inputs, path, input_names=list(arrays), external_data=False, verbose=False)

    logits = model(*inputs)
    labels = rng.integers(2, size=logits.shape[:-1])
    labels = np.where(mask[:, : labels.shape[1]], labels, -100) if labels.ndim == 2 else labels
    torch.nn.functional.cross_entropy(logits.flatten(0, -2), torch.from_numpy(labels).flatten()).backward()
    arrays["labels"] = labels
    savings = onnxfit.plan(path, arrays, loss="cross-entropy")["savings"]
    assert [each["applies"] for each in savings if each["kind"] == "rows"].count(False) == 0, savings
    assert any(each["kind"] == "rows" for each in savings)
    assert family not in ("Qwen3", "Llama") or any(each["kind"] == "prefixes" and each["applies"] for each in savings)

    actual = onnxfit.gradients(path, arrays, loss="cross-entropy")
    parameters = model.named_parameters(remove_duplicate=False)
    expected = {name: x.grad.numpy() for name, x in parameters if name in actual and x.grad is not None}
    tables = [name for name in expected if "embed" in name or "shared" in name or "lm_head" in name]
    assert tables
    for name in tables:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4 * np.abs(expected[name]).max() + 1e-7)
    for name, whole in onnxfit.gradients(path, arrays, loss="cross-entropy", keep_padding=True).items():
        np.testing.assert_allclose(actual[name], whole, atol=2e-5)
