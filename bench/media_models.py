"""The models of media.py, and its recipe for ResNet-18 in PyTorch."""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.fx.experimental.optimization import fuse

RESNET, WAV2VEC2 = "timm/resnet18.a1_in1k", "facebook/wav2vec2-base-960h"
MEAN, STD = torch.tensor([0.485, 0.456, 0.406])[:, None, None], torch.tensor([0.229, 0.224, 0.225])[:, None, None]
CROP = 0.95  # Of timm's configuration.


def export(model: nn.Module, sample: torch.Tensor, path: Path, axes: dict[int, str]) -> None:
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": axes, "y": axes}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), (sample,), path, dynamo=False, **names)


def resnet18(folder: Path, size: int) -> nn.Module:
    """With batch norm folded, as an export for inference has it."""
    model = torchvision.models.resnet18()
    model.load_state_dict(load_file(hf_hub_download(RESNET, "model.safetensors")))
    folder.mkdir(exist_ok=True)
    shutil.copyfile(hf_hub_download(RESNET, "config.json"), folder / "config.json")
    export(model, torch.zeros(2, 3, size, size), folder / "model.onnx", {0: "n"})
    return fuse(model)


def wav2vec2(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name in ("config.json", "preprocessor_config.json", "vocab.json"):
        shutil.copyfile(hf_hub_download(WAV2VEC2, name), folder / name)
    model = transformers.Wav2Vec2ForCTC.from_pretrained(WAV2VEC2)
    export(model, torch.zeros(2, 16000), folder / "model.onnx", {0: "n", 1: "length"})


def block(before: int, after: int) -> nn.Module:
    layers = [nn.Conv2d(width, after, 3, padding=1) for width in (before, after)]
    return nn.Sequential(layers[0], nn.BatchNorm2d(after), nn.ReLU(), layers[1], nn.BatchNorm2d(after), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, classes: int, widths: tuple[int, ...] = (16, 32, 64)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.up = nn.ModuleList(block(a + b, a) for a, b in zip(widths[-2::-1], widths[::-1], strict=False))
        self.last = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skipped: list[torch.Tensor] = []
        for layer in self.down:
            skipped.append(x := layer(nn.functional.max_pool2d(x, 2) if skipped else x))
        for layer, earlier in zip(self.up, skipped[-2::-1], strict=True):
            x = layer(torch.cat([earlier, nn.functional.interpolate(x, scale_factor=2.0)], 1))
        return self.last(x)


def unet(path: Path, classes: int) -> None:
    torch.manual_seed(0)
    export(UNet(classes), torch.zeros(2, 3, 64, 64), path, {0: "n"})


def network(path: Path, features: int, classes: int) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(features, 32), nn.ReLU(), nn.Linear(32, classes))
    export(model, torch.zeros(2, features), path, {0: "n"})


def pixels(images: Iterable[NDArray[np.uint8]], size: int, change: Callable[[Any], Any] = lambda x: x) -> torch.Tensor:
    resize = torchvision.transforms.Resize(int(size / CROP), torchvision.transforms.InterpolationMode.BICUBIC)
    steps = torchvision.transforms.Compose(
        [change, resize, torchvision.transforms.CenterCrop(size), torchvision.transforms.ToTensor()]
    )
    return (torch.stack([steps(Image.fromarray(image).convert("RGB")) for image in images]) - MEAN) / STD


def tune_in_pytorch(
    model: Any,  # noqa: ANN401
    images: NDArray[np.uint8],
    labels: NDArray[np.uint8],
    size: int,
    flags: dict[str, str],
) -> Callable[[NDArray[np.float32]], NDArray[np.float32]]:
    """With the options that onnxfit has chosen, and torchvision's nearest augmentation."""
    torch.manual_seed(0)
    change = torchvision.transforms.Compose(
        [torchvision.transforms.RandomResizedCrop(28, (0.64, 1), (1, 1)), torchvision.transforms.ColorJitter(0.2, 0.2)]
    )
    del model.fc
    body, model.fc = list(model.parameters()), nn.Linear(512, 10)
    groups = [{"params": body}, {"params": model.fc.parameters(), "lr": float(flags["--lr-for"].split(":")[1])}]
    optimizer = torch.optim.AdamW(groups, float(flags["--lr"]), weight_decay=float(flags["--weight-decay"]), fused=True)
    epochs, batch_size = int(flags["--epochs"]), int(flags["--batch-size"])
    steps = epochs * -(-len(images) // batch_size)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, int(flags["--warmup"]), steps)
    for batch in (part.numpy() for _ in range(epochs) for part in torch.randperm(len(images)).split(batch_size)):
        logits = model(pixels(images[batch], size, change))
        nn.functional.cross_entropy(logits, torch.tensor(labels[batch]).long()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), float(flags["--clip-norm"]))
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return lambda x: model(torch.from_numpy(x)).detach().numpy()
