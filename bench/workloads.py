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
IMAGE_CLASSES = 1000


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
    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits


class VisionTransformer(torch.nn.Module):
    """ViT-B/16, which is the library's default configuration."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=IMAGE_CLASSES))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits


def pretrained_minilm() -> transformers.PreTrainedModel:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return transformers.AutoModel.from_pretrained(name, add_pooling_layer=False).eval()


def random_smollm2() -> transformers.PreTrainedModel:
    """SmolLM2-135M's shape. A step takes as long with any weights."""
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def image_batch(examples: int) -> Batch:
    return {"x": torch.randn(examples, 3, 224, 224), "labels": torch.randint(IMAGE_CLASSES, (examples,))}


def token_batch(examples: int, tokens: int, vocabulary: int) -> Batch:
    ids = torch.randint(vocabulary, (examples, tokens))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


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


# eval() turns dropout off. The convolutional networks have none, and stay in training mode for their batch norm.
WORKLOADS = {
    "minilm": Workload(
        model=lambda: PooledClassifier(pretrained_minilm(), CLASSES).eval(),
        batch=text_batch,
        loss=class_loss,
        options=["--loss=cross-entropy", f"--head=classifier:{CLASSES}"],
        hub_file=("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    ),
    "bert-base": Workload(
        model=lambda: PooledClassifier(transformers.BertModel(transformers.BertConfig(), False), CLASSES).eval(),
        batch=text_batch,
        loss=class_loss,
        options=["--loss=cross-entropy"],
    ),
    "distilgpt2": Workload(
        model=lambda: LanguageModel(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")).eval(),
        batch=lambda: token_batch(4, 128, vocabulary=50257),
        loss=next_token_loss,
        options=["--loss=next-token"],
    ),
    "gpt2": Workload(
        model=lambda: LanguageModel(transformers.GPT2LMHeadModel(transformers.GPT2Config())).eval(),
        batch=lambda: token_batch(4, 128, vocabulary=50257),
        loss=next_token_loss,
        options=["--loss=next-token"],
    ),
    "resnet18": Workload(
        model=lambda: torchvision.models.resnet18().train(),
        batch=lambda: image_batch(16),
        loss=class_loss,
        options=["--loss=cross-entropy"],
    ),
    "vit": Workload(
        model=lambda: VisionTransformer().eval(),
        batch=lambda: image_batch(8),
        loss=class_loss,
        options=["--loss=cross-entropy"],
    ),
    "mobilenet": Workload(
        model=lambda: torchvision.models.mobilenet_v3_large(dropout=0.0).train(),
        batch=lambda: image_batch(32),
        loss=class_loss,
        options=["--loss=cross-entropy"],
    ),
    "smollm2": Workload(
        model=lambda: LanguageModel(random_smollm2()).eval(),
        batch=lambda: token_batch(1, 1024, vocabulary=49152),
        loss=next_token_loss,
        options=["--loss=next-token"],
    ),
}
