"""Real exports, split by tensors and in stages, against one device, which other tests hold to PyTorch."""

import numpy as np
import pytest
import torch
import transformers
import zoo
from exports import EPSILON, Logits, Subject, tokens
from harness import Refused
from replica_models import EXACT, assert_same_run, launch_for
from test_model_zoo import EXPORTS, export, is_cache, pretrained

VOCABULARY = 53
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
EVERY_AXIS = {"replicas": 2, "tensor_parallel": 2, "pipeline": 2, "shard": "weights", "shard_min_elements": 0}
MESHES = [{"tensor_parallel": 2}, {"tensor_parallel": 4}, {"pipeline": 2}, {"pipeline": 3}, EVERY_AXIS]


def bert():
    config = transformers.BertConfig(vocab_size=VOCABULARY, max_position_embeddings=12, num_labels=3, **LAYERS)
    return zoo.classifier(Logits(transformers.BertForSequenceClassification(config)).eval(), tokens())


def gpt2():
    sizes = {"vocab_size": VOCABULARY, "n_positions": 12, "n_embd": 16, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes)
    return zoo.language_model(Logits(transformers.GPT2LMHeadModel(config)).eval(), tokens())


def llama():
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_key_value_heads=2, use_cache=False, rms_norm_eps=EPSILON, **LAYERS
    )
    return zoo.language_model(Logits(transformers.LlamaForCausalLM(config)).eval(), tokens())


def vit():
    inputs = zoo.images(8)
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=8, patch_size=4, num_labels=3, **LAYERS)
    )
    return zoo.classifier(zoo.ByKeyword(model, inputs).eval(), inputs)


@pytest.mark.parametrize("builder", [bert, gpt2, llama, vit])
@pytest.mark.parametrize("optimizer", ["adamw", "lamb"])
def test_ten_steps_in_float64(onnxfit, tmp_path, builder, optimizer):
    subject = Subject.build(builder, torch.float64)
    path = subject.export(tmp_path / "exported.onnx")
    common = EXACT | {"loss": subject.loss_name, "steps": 10, "batch_size": 7, "lr": 1e-3, "optimizer": optimizer}
    common |= {"clip_norm": 0.3, "weight_decay": 0.1}
    # Llama's export rounds its norms and its softmax to float32, even in a float64 model.
    tolerance = 1e-6 if builder is llama else 1e-9
    for launcher in (None, launch_for):
        assert_same_run(onnxfit, path, subject.arrays(), common, MESHES, tolerance, launcher)


@pytest.mark.parametrize("builder", [bert, gpt2, llama, vit])
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_layer_costs_four_all_reduces(onnxfit, tmp_path, builder, dynamo):
    subject = Subject.build(builder, torch.float32)
    path = export(subject, tmp_path / "exported.onnx", dynamo=dynamo)
    collectives = onnxfit.plan(path, subject.arrays(), loss=subject.loss_name, tensor_parallel=2)["collectives"]
    # Beside the layers: one for each large table, and two for the logits, or for BERT's pooler with its classifier.
    others = {bert: 4, gpt2: 4, llama: 3, vit: 2}[builder]
    assert len(collectives) == 2 * 4 + others, [each["origin"] for each in collectives]


@pytest.mark.parametrize(("builder", "exporter"), [each for each in EXPORTS if each[1] != "dynamo"])
def test_one_step_of_the_float32_kernels(onnxfit, tmp_path, builder, exporter):
    subject = pretrained(builder)
    path = export(subject, tmp_path / "exported.onnx", dynamo=exporter == "dynamo")
    arrays = {name: x for name, x in subject.arrays().items() if not is_cache(name) and name != "position_ids"}
    expected = onnxfit.gradients(path, arrays, loss=subject.loss_name)
    largest = np.nanmax([np.linalg.norm(value) for value in expected.values()])
    try:
        onnxfit.plan(path, arrays, loss=subject.loss_name, tensor_parallel=2)
        meshes = [{"tensor_parallel": 2}, EVERY_AXIS]
    except Refused:
        assert "gains nothing" in onnxfit.stderr
        meshes = []
    for mesh in [*meshes, {"pipeline": 2}]:
        gradients = onnxfit.gradients(path, arrays, loss=subject.loss_name, **mesh)
        for name, gradient in expected.items():
            assert np.linalg.norm(np.nan_to_num(gradients[name] - gradient)) < 1e-4 * largest, (mesh, name)
