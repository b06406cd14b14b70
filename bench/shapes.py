"""Looks for slow corners: an SGD step through one layer of a seeded random shape, beside PyTorch's, in float32.

A trained scale stands in front of the layer, so that both sides compute its input's gradient too. Each side's time is
its best of several turns, and their first losses must agree.
"""

from __future__ import annotations

import argparse
import math
import os
import random
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean

# PyTorch's threads would spin for 200 ms after each turn. This is still far longer than the gaps within a turn.
os.environ.setdefault("KMP_BLOCKTIME", "5")

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "build/python"))

import onnxfit

Case = tuple[nn.Module, list[int]]
MOST_ELEMENTS, MOST_PRODUCTS = 3e6, 1e9


class Call(nn.Module):
    def __init__(self, name: str, **settings: object) -> None:
        super().__init__()
        self.name, self.settings = name, settings

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        function = getattr(nn.functional, self.name, None) or getattr(torch, self.name)
        return function(x, **self.settings)

    def extra_repr(self) -> str:
        return f"{self.name}, {self.settings}"


class Scaled(nn.Module):
    def __init__(self, layer: nn.Module, shape: list[int]) -> None:
        super().__init__()
        self.layer, self.scale = layer, nn.Parameter(1 + torch.rand([shape[1]] + [1] * (len(shape) - 2)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x * self.scale)


def images(pick: random.Random, rank: int, channels: int) -> list[int]:
    sides = {1: [50, 333, 1000, 4000, 16000], 2: [7, 14, 28, 33, 56, 86, 112, 264], 3: [4, 8, 16, 23, 32]}[rank]
    return [pick.choice([1, 2, 8, 32]), channels, *pick.choices(sides, k=rank)]


def convolution(
    pick: random.Random, rank: int = 0, kind: str = "Conv", groups: int = 1, dilation: int = 1, few: bool = False
) -> Case:
    rank = rank or pick.choice([1, 2, 2, 3])
    widths = [1, 2, 4, 8, 16, 32] if groups > 1 else [1, 2, 3, 4, 8] if few else [8, 16, 24, 40, 64, 128, 256]
    inputs, outputs = (groups * width for width in pick.choices(widths, k=2))
    if few and pick.random() < 0.6:
        inputs, outputs = pick.sample([inputs, pick.choice([16, 32, 64])], 2)
    sizes = {1: [1, 3, 5, 10, 31, 128], 2: [1, 2, 3, 3, 5, 7], 3: [1, 3, 3, 5]}[rank]
    window = pick.choices(sizes, k=rank) if pick.random() < 0.4 else [pick.choice(sizes)] * rank
    if rank == 2 and pick.random() < 0.1:
        window = [3, 39]
    padding = [size // 2 * dilation * pick.choice([0, 1, 1]) for size in window]
    stride = pick.choice([1, 1, 2] if kind == "Conv" else [1, 2, 2, 4])
    layer = getattr(nn, f"{kind}{rank}d")(inputs, outputs, window, stride, padding, groups=groups, dilation=dilation)
    return layer, images(pick, rank, inputs)


def depthwise(pick: random.Random) -> Case:
    rank, channels, size = pick.choice([1, 2, 2, 3]), pick.choice([3, 16, 72, 240]), pick.choice([3, 5, 7])
    layer = getattr(nn, f"Conv{rank}d")(channels, channels, size, pick.choice([1, 2]), size // 2, groups=channels)
    return layer, images(pick, rank, channels)


def pooling(pick: random.Random) -> Case:
    rank, size = pick.choice([1, 2, 2, 3]), pick.choice([2, 3, 5, 9])
    kind = pick.choice(["MaxPool", "AvgPool", "AdaptiveAvgPool", "AdaptiveMaxPool"])
    settings = [1] if "Adaptive" in kind else [size, pick.choice([1, 2, size]), pick.choice([0, size // 2])]
    return getattr(nn, f"{kind}{rank}d")(*settings), images(pick, rank, pick.choice([1, 3, 16, 64, 200]))


def resizing(pick: random.Random) -> Case:
    rank = pick.choice([1, 2, 2, 2, 3])
    modes = ["nearest", *{1: ["linear"], 2: ["bilinear", "bilinear", "bicubic"], 3: ["trilinear"]}[rank]]
    layer = Call("interpolate", scale_factor=pick.choice([0.5, 2.0, 2.0, 4.0]), mode=pick.choice(modes))
    return layer, images(pick, rank, pick.choice([1, 3, 16, 64]))


def norm(pick: random.Random) -> Case:
    rank, channels = pick.choice([1, 2, 2, 3]), pick.choice([4, 16, 64, 200])
    shape = images(pick, rank, channels)
    layers = [
        getattr(nn, f"BatchNorm{rank}d")(channels),
        getattr(nn, f"InstanceNorm{rank}d")(channels, affine=True),
        nn.GroupNorm(pick.choice([1, 4]), channels),
        nn.LayerNorm(shape[-1]),
        Call("normalize", dim=1),
        Call("softmax", dim=pick.choice([1, -1])),
    ]
    return pick.choice(layers), shape


def thin_product(pick: random.Random) -> Case:
    sides = [pick.choice([1, 2, 3, 4, 8, 16]), *pick.choices([4, 16, 64, 300, 1024, 4096, 30000], k=2)]
    rows, inputs, outputs = pick.sample(sides, 3)
    return nn.Linear(inputs, outputs), [rows, inputs]


KINDS: dict[str, Callable[[random.Random], Case]] = {
    "1-D": lambda pick: convolution(pick, rank=1),
    "2-D": lambda pick: convolution(pick, rank=2),
    "3-D": lambda pick: convolution(pick, rank=3),
    "grouped": lambda pick: convolution(pick, groups=pick.choice([2, 4, 8, 32])),
    "depthwise": depthwise,
    "dilated": lambda pick: convolution(pick, dilation=pick.choice([2, 3, 6])),
    "transposed": lambda pick: convolution(pick, kind="ConvTranspose"),
    "few-channels": lambda pick: convolution(pick, few=True),
    "pooling": pooling,
    "resizing": resizing,
    "norms": norm,
    "thin": thin_product,
}


def draw(kind: str, seed: int) -> tuple[Scaled, torch.Tensor, torch.Tensor]:
    """The first case of this seed that is possible, and quick enough to time."""
    pick = random.Random(f"{kind} {seed}")
    while True:
        try:
            with torch.device("meta"):
                state = pick.getstate()
                layer, shape = KINDS[kind](pick)
                result = layer(torch.empty(shape)).shape
        except (RuntimeError, ValueError):
            continue
        weights = sum(each.numel() for each in layer.parameters())
        positions = shape[0] * math.prod(shape[2:] if kind == "transposed" else result[2:])
        sizes = math.prod(shape), math.prod(result), weights / 2
        if min(sizes[:2]) > 0 and max(sizes) <= MOST_ELEMENTS and weights * positions <= MOST_PRODUCTS:
            pick.setstate(state)
            torch.manual_seed(seed)
            return Scaled(*KINDS[kind](pick)), torch.randn(shape), torch.randn(result)


def wait_until_idle() -> None:
    """Threads that spin after one side's turn would take the other side's cores."""
    used = -math.inf
    while time.process_time() - used > 0.0005:
        used = time.process_time()
        time.sleep(0.005)


def best_times(steps: Sequence[Callable[[], object]], turns: int = 5) -> list[float]:
    best = [math.inf] * len(steps)
    for _ in range(turns):
        for side, step in enumerate(steps):
            wait_until_idle()
            end = time.perf_counter() + 0.015
            while (start := time.perf_counter()) < end:
                step()
                best[side] = min(best[side], time.perf_counter() - start)
    return best


def export(module: nn.Module, x: torch.Tensor, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        training = torch.onnx.TrainingMode.PRESERVE
        torch.onnx.export(
            module,
            (x,),
            path,
            input_names=["x"],
            dynamo=False,
            training=training,
            do_constant_folding=not module.training,
        )


def compare(module: nn.Module, x: torch.Tensor, labels: torch.Tensor, path: Path, threads: int) -> list[float]:
    """The seconds of our step and of PyTorch's."""
    model = onnxfit.Model(
        path,
        loss="mse",
        optimizer="sgd",
        lr=1e-5,
        threads=threads,
        train=[name for name, _ in module.named_parameters()],
    )
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-5)
    batch = {"x": x.numpy(), "labels": labels.numpy()}

    def theirs() -> float:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(module(x), labels)
        loss.backward()
        optimizer.step()
        return float(loss.item())

    for _ in range(2):
        if not math.isclose(found := model.step(batch).loss, expected := theirs(), rel_tol=1e-3):
            sys.exit(f"error: the loss of {module} on {list(x.shape)} is {found}, but PyTorch's is {expected}")
    return best_times([lambda: model.step(batch), theirs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND[:SEED]", help=f"any of {', '.join(KINDS)} (all)")
    parser.add_argument("--seeds", default="0:26", metavar="FIRST:COUNT", help="for each kind")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--below", type=float, default=0.7, help="list the shapes with a lower ratio")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the models")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    first, count = map(int, options.seeds.split(":"))
    print("| Kind | Shapes | Speed over PyTorch's: least | Geometric mean |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for kind, _, only in (name.partition(":") for name in options.kinds or KINDS):
            ratios = []
            for seed in [int(only)] if only else range(first, first + count):
                module, x, labels = draw(kind, seed)
                export(module, x, path := Path(options.keep or scratch, f"{kind}-{seed}.onnx"))
                ours, theirs = compare(module, x, labels, path, options.threads)
                ratios.append(theirs / ours)
                if ratios[-1] < options.below:
                    case = f"{kind}:{seed} {module.layer} on {list(x.shape)}"
                    print(f"{ratios[-1]:.2f}x, {1000 * ours:.2f} ms: {case}", file=sys.stderr)
            print(f"| {kind} | {len(ratios)} | {min(ratios):.2f}x | {geometric_mean(ratios):.2f}x |", flush=True)


if __name__ == "__main__":
    main()
