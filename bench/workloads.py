"""The models and batches that the benchmark times, described once for both sides."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download

Batch = dict[str, torch.Tensor]

CLASSES = 77


class PooledClassifier(torch.nn.Module):
    """What `--head classifier:N --pool mean` builds on an encoder."""

    def __init__(self, encoder: transformers.PreTrainedModel, classes: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = torch.nn.Linear(encoder.config.hidden_size, classes)

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor
    ) -> torch.Tensor:
        hidden = self.encoder(input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)[0]
        mask = attention_mask.unsqueeze(-1).to(hidden.dtype)
        return self.head((hidden * mask).sum(1) / mask.sum(1))


class LanguageModel(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, attention_mask=attention_mask).logits


def pretrained_minilm() -> transformers.PreTrainedModel:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return transformers.AutoModel.from_pretrained(name, add_pooling_layer=False).eval()


def text_batch() -> Batch:
    ids = torch.randint(1000, 30000, (16, 128))
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "token_type_ids": torch.zeros_like(ids),
        "labels": torch.randint(CLASSES, (16,)),
    }


def next_token_loss(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    # Shifting the labels spares PyTorch a copy of the logits.
    labels = torch.nn.functional.pad(batch["input_ids"][:, 1:], (0, 1), value=-100)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def class_loss(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits, batch["labels"])


@dataclass(frozen=True)
class Workload:
    model: Callable[[], torch.nn.Module]
    batch: Callable[[], Batch]
    loss: Callable[[torch.Tensor, Batch], torch.Tensor]
    options: list[str]
    hub_file: tuple[str, str] | None = None

    def build(self) -> tuple[torch.nn.Module, Batch]:
        torch.manual_seed(0)
        batch = self.batch()
        return self.model(), batch

    def onnx_file(self, path: Path) -> Path:
        """The published file where there is one, otherwise an export to `path`."""
        if self.hub_file:
            return Path(hf_hub_download(*self.hub_file))
        model, batch = self.build()
        inputs = model_inputs(batch)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                model,
                tuple(inputs.values()),
                path,
                input_names=list(inputs),
                dynamic_axes={name: {0: "batch"} for name in inputs},
                dynamo=False,
                training=torch.onnx.TrainingMode.PRESERVE,
                do_constant_folding=not model.training,
            )
        return path


def model_inputs(batch: Batch) -> Batch:
    return {name: array for name, array in batch.items() if name != "labels"}


# eval() turns dropout off. ResNet has none, and stays in training mode for its batch norm.
WORKLOADS = {
    "minilm": Workload(
        model=lambda: PooledClassifier(pretrained_minilm(), CLASSES).eval(),
        batch=text_batch,
        loss=class_loss,
        options=["--loss=cross-entropy", f"--head=classifier:{CLASSES}"],
        hub_file=("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    ),
    "distilgpt2": Workload(
        model=lambda: LanguageModel("distilbert/distilgpt2").eval(),
        batch=lambda: {
            "input_ids": torch.randint(50257, (4, 128)),
            "attention_mask": torch.ones(4, 128, dtype=torch.long),
        },
        loss=next_token_loss,
        options=["--loss=next-token"],
    ),
    "resnet18": Workload(
        model=lambda: torchvision.models.resnet18().train(),
        batch=lambda: {"x": torch.randn(16, 3, 224, 224), "labels": torch.randint(1000, (16,))},
        loss=class_loss,
        options=["--loss=cross-entropy"],
    ),
}
