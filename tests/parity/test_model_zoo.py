"""Default inference exports of many model families, against ONNX Runtime forward and PyTorch backward."""

import warnings
from itertools import product

import numpy as np
import onnx
import pytest
import torch
import zoo
from as_stored import expected_gradients, fold_batch_norms
from exports import EXAMPLES, Subject
from harness import declare, make_model, node, run_onnxruntime, weights_of
from torch import nn

MODELS = [
    *(zoo.bert, zoo.roberta, zoo.distilbert, zoo.gpt2, zoo.llama, zoo.llama_with_cache, zoo.whisper, zoo.vit),
    *(zoo.resnet50, zoo.mobilenet_v3, zoo.efficientnet, zoo.unet, zoo.lstm_tagger, zoo.dlrm),
]
# The newer exporter fails on T5's default attention.
EXPORTS = [*product(MODELS, ["torchscript", "dynamo"]), (zoo.t5, "torchscript"), (zoo.t5_eager, "dynamo")]
DYNAMIC_AXES = {
    "input_ids": {1: "tokens"},
    "token_type_ids": {1: "tokens"},
    "position_ids": {1: "tokens"},
    "attention_mask": {1: "attended"},
    "decoder_input_ids": {1: "targets"},
    "decoder_attention_mask": {1: "targets"},
    "past_key_values.0.key": {2: "past"},
    "past_key_values.0.value": {2: "past"},
}


def is_cache(name):
    return name.startswith("past_key_values")


def pretrained(builder):
    """A model in inference mode whose parameters and statistics have left their initial values."""
    torch.manual_seed(0)
    subject = Subject(*builder())
    for parameter in subject.model.eval().parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    for norm in subject.model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.running_mean.normal_(0, 0.1)
            norm.running_var.uniform_(0.5, 1.5)
    return subject


def export(subject, path, dynamo):
    inputs = subject.inputs(slice(2))
    if any(map(is_cache, inputs)):
        # An axis that is empty while tracing does not stay dynamic.
        inputs |= {name: torch.randn(2, x.shape[1], 3, x.shape[3]) for name, x in inputs.items() if is_cache(name)}
        inputs["attention_mask"] = nn.functional.pad(inputs["attention_mask"], (3, 0), value=1)
    axes = {name: {0: "batch"} | DYNAMIC_AXES.get(name, {}) for name in inputs}
    options = {"dynamic_axes": axes}
    if dynamo:
        shapes = torch.export.ShapesCollection()
        for name, tensor in inputs.items():
            shapes[tensor] = dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC)
        options = {"dynamic_shapes": shapes.dynamic_shapes(subject.model, tuple(inputs.values()))}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        arguments = tuple(inputs.values())
        torch.onnx.export(
            subject.model, arguments, path, input_names=[*inputs], dynamo=dynamo, verbose=False, **options
        )
    return path


def loss_in_torch(subject):
    logits, labels = subject.model(*subject.inputs(slice(None)).values()), subject.data["labels"]
    logits = logits[0] if isinstance(logits, tuple) else logits
    if subject.loss_name == "bce":
        return nn.functional.binary_cross_entropy_with_logits(logits, labels)
    if subject.loss_name == "next-token":
        logits, labels = logits[:, :-1], labels[:, 1:]
    return nn.functional.cross_entropy(logits.mT if logits.ndim == 3 else logits, labels)


def assert_matches(onnxfit, subject, path):
    model = onnx.load(path)
    arrays = {name: x for name, x in subject.arrays().items() if not is_cache(name) and name != "position_ids"}
    outputs = onnxfit.run(path, arrays)
    for name, expected in run_onnxruntime(model, subject.arrays()).items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-5, atol=1e-5 * np.abs(expected).max())

    fold_batch_norms(subject.model)
    loss = loss_in_torch(subject)
    loss.backward()
    expected = expected_gradients(subject.model, weights_of(model))
    assert {tensor["name"] for tensor in onnxfit.inspect(path)["tensors"] if tensor["trainable"]} == set(expected)

    gradients = onnxfit.gradients(path, arrays, loss=subject.loss_name, profile=True)
    assert onnxfit.losses[0] == pytest.approx(loss.item(), rel=1e-5)
    largest = max(map(np.linalg.norm, expected.values()))
    for name, gradient in expected.items():
        assert np.linalg.norm(gradients[name] - gradient) < 1e-4 * largest, name
    assert onnxfit.oracle_calls() == 0, onnxfit.stdout


@pytest.mark.parametrize(("builder", "exporter"), EXPORTS)
def test_pytorch_export(onnxfit, tmp_path, builder, exporter):
    subject = pretrained(builder)
    assert_matches(onnxfit, subject, export(subject, tmp_path / "exported.onnx", dynamo=exporter == "dynamo"))


class ChannelsLast(nn.Module):
    """Keras's Conv2D, MaxPooling2D, Conv2D, Flatten and Dense."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.dense = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 6, 3), nn.Linear(54, 3)

    def forward(self, image):
        pooled = nn.functional.max_pool2d(self.first(image.permute(0, 3, 1, 2)).relu(), 2)
        return self.dense(self.second(pooled).relu().permute(0, 2, 3, 1).flatten(1))

    def as_converted(self):
        """The graph that tf2onnx writes: each spatial operator stands between two Transposes."""

        def spatial(operator, x, weights, y, **attributes):
            return [
                node("Transpose", [x], [f"{y}__in:0"], perm=[0, 3, 1, 2]),
                node(operator, [f"{y}__in:0", *weights], [f"{y}__out:0"], **attributes),
                node("Transpose", [f"{y}__out:0"], [y], perm=[0, 2, 3, 1]),
            ]

        weights = {"const_fold_opt__7": np.array([-1, 54])}

        def variable(operation, tensor):
            weights[f"sequential/{operation}/ReadVariableOp:0"] = tensor.detach().numpy()
            return f"sequential/{operation}/ReadVariableOp:0"

        first = [variable("conv2d/Conv2D", self.first.weight), variable("conv2d/BiasAdd", self.first.bias)]
        nodes = [
            *spatial("Conv", "image", first, "first", pads=[1, 1, 1, 1]),
            node("Relu", ["first"], ["first_active"]),
            *spatial("MaxPool", "first_active", [], "pooled", kernel_shape=[2, 2], strides=[2, 2]),
            *spatial("Conv", "pooled", [variable("conv2d_1/Conv2D", self.second.weight)], "second"),
            node("Add", ["second", variable("conv2d_1/BiasAdd", self.second.bias)], ["biased"]),
            node("Relu", ["biased"], ["second_active"]),
            node("Reshape", ["second_active", "const_fold_opt__7"], ["flat"]),
            node("MatMul", ["flat", variable("dense/MatMul", self.dense.weight.T)], ["product"]),
            node("Add", ["product", variable("dense/BiasAdd", self.dense.bias)], ["logits"]),
            node("Softmax", ["logits"], ["dense"]),
        ]
        return make_model(nodes, [declare("image", ["unk__1", 10, 10, 3])], [declare("dense", ["unk__2", 3])], weights)


def test_channels_last_net_from_keras(onnxfit):
    subject = pretrained(lambda: zoo.classifier(ChannelsLast(), {"image": torch.randn(EXAMPLES, 10, 10, 3)}))
    assert_matches(onnxfit, subject, onnxfit.model_file(subject.model.as_converted()))
