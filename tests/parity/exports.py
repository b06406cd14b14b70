"""Small PyTorch models, their data and loss, and their ONNX exports."""

import copy
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
import torch
import torchvision
import transformers
from harness import weights_of

# ONNX keeps these attributes as float32. Values that it holds exactly let float64 runs agree to the last digits.
EPSILON = 2.0**-17
MOMENTUM = 2.0**-3
EXAMPLES = 22


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


def tokens():
    lengths = torch.randint(3, 10, (EXAMPLES, 1))
    return {"input_ids": torch.randint(1, 50, (EXAMPLES, 9)), "attention_mask": (torch.arange(9) < lengths).long()}


def bert():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.BertConfig(
        vocab_size=50, max_position_embeddings=16, num_labels=3, layer_norm_eps=EPSILON, pad_token_id=None, **sizes
    )
    model = Logits(transformers.BertForSequenceClassification(config)).eval()
    return model, tokens() | {"labels": torch.randint(3, (EXAMPLES,))}, "cross-entropy"


def gpt2():
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(
        layer_norm_epsilon=EPSILON, use_cache=False, bos_token_id=0, eos_token_id=0, **sizes
    )
    data = tokens()
    data["labels"] = data["input_ids"].masked_fill(data["attention_mask"] == 0, -100)
    return Logits(transformers.GPT2LMHeadModel(config)).eval(), data, "next-token"


def resnet():
    def norm(channels):
        return torch.nn.BatchNorm2d(channels, eps=EPSILON, momentum=MOMENTUM)

    nn, block = torch.nn, torchvision.models.resnet.BasicBlock
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 7, 2, 3, bias=False), norm(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        block(4, 4, norm_layer=norm),
        block(4, 8, 2, nn.Sequential(nn.Conv2d(4, 8, 1, 2, bias=False), norm(8)), norm_layer=norm),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)),
    )
    return model, {"x": torch.randn(EXAMPLES, 3, 20, 20), "labels": torch.randint(3, (EXAMPLES,))}, "cross-entropy"


@dataclass
class Subject:
    model: torch.nn.Module
    data: dict
    loss_name: str

    @classmethod
    def build(cls, builder, dtype, fresh=False):
        """Unless `fresh`, every parameter is moved off its initial value, as in a pretrained model."""
        torch.manual_seed(0)
        model, data, loss = builder()
        for parameter in [] if fresh else model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        return cls(model.to(dtype), {k: v.to(dtype) if v.is_floating_point() else v for k, v in data.items()}, loss)

    def copy(self):
        return Subject(copy.deepcopy(self.model), self.data, self.loss_name)

    def arrays(self, rows=slice(None)):
        return {name: tensor[rows].numpy() for name, tensor in self.data.items()}

    def inputs(self, rows):
        return {name: tensor[rows] for name, tensor in self.data.items() if name != "labels"}

    def loss(self, rows):
        logits, labels = self.model(*self.inputs(rows).values()), self.data["labels"][rows]
        if self.loss_name == "next-token":
            logits, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits, labels)

    def export(self, path, dynamo=False):
        inputs = self.inputs(slice(2))
        axes = {name: {0: "batch"} | ({1: "tokens"} if x.ndim == 2 else {}) for name, x in inputs.items()}
        mode = {} if dynamo else {"training": torch.onnx.TrainingMode.PRESERVE}
        mode |= {"do_constant_folding": False} if self.model.training else {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Tracing moves batch norm's statistics, alike in the model and in the file.
            model, arguments = self.model, tuple(inputs.values())
            torch.onnx.export(
                model,
                arguments,
                path,
                input_names=list(inputs),
                dynamic_axes=axes,
                dynamo=dynamo,
                verbose=False,
                **mode,
            )
        return path

    def locate(self, path):
        """For each float tensor of the model: its name in the file, and whether the file has it transposed."""
        stored = {name: value for name, value in weights_of(onnx.load(path)).items() if value.size > 1}
        places = {}
        for name, tensor in [*self.model.named_parameters(), *self.model.named_buffers()]:
            value = tensor.detach().numpy()
            if not tensor.is_floating_point():
                continue
            if name in stored or np.ptp(value) == 0:
                places[name] = (name, False)
                continue
            places[name] = next(
                (k, flip)
                for k, v in stored.items()
                for flip in (False, True)
                if np.array_equal(v.T if flip else v, value)
            )
        return places


def in_torch_order(values, places):
    return {
        name: values[stored].T if flip else values[stored]
        for name, (stored, flip) in places.items()
        if stored in values
    }
