"""Times an AdamW step in bf16 on one GPU, beside PyTorch on the same card.

Both sides copy the batch to the GPU and read the loss in every step. A figure is the median step after a warm-up.
The first losses must agree, and a second run of ours must repeat its losses bit for bit.
"""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torchvision
import transformers
from workloads import (
    CLASSES,
    WORKLOADS,
    Batch,
    LanguageModel,
    PooledClassifier,
    Workload,
    image_batch,
    model_inputs,
    token_batch,
)

BINARY = Path(__file__).resolve().parents[1] / "build/bin/onnxfit"
WARM_UP = 5


def bert_batch() -> Batch:
    batch = token_batch(32, 128, vocabulary=30522)
    return batch | {"token_type_ids": torch.zeros_like(batch["input_ids"]), "labels": torch.randint(CLASSES, (32,))}


def gpu_workloads(layers: int = 12) -> dict[str, Workload]:
    bert = transformers.BertConfig(num_hidden_layers=layers)
    gpt2 = transformers.GPT2Config(n_layer=layers)
    return {
        "bert-base": replace(
            WORKLOADS["bert-base"],
            model=lambda: PooledClassifier(transformers.BertModel(bert, False), CLASSES).eval(),
            batch=bert_batch,
        ),
        "gpt2": replace(
            WORKLOADS["gpt2"],
            model=lambda: LanguageModel(transformers.GPT2LMHeadModel(gpt2)).eval(),
            batch=lambda: token_batch(8, 1024, vocabulary=50257),
        ),
        "resnet50": replace(
            WORKLOADS["resnet18"], model=lambda: torchvision.models.resnet50().train(), batch=lambda: image_batch(128)
        ),
    }


def prepare(workload: Workload, folder: Path, batches: int) -> list[str]:
    """Writes the model, and so many copies of its batch. Returns the arguments of `onnxfit train`."""
    batch = workload.batch()
    np.savez(folder / "data.npz", **{name: torch.cat([array] * batches).numpy() for name, array in batch.items()})
    # The batch axis is dynamic, so two examples are enough to trace the model.
    model = replace(workload, batch=lambda: {name: array[:2] for name, array in batch.items()})
    size = len(next(iter(batch.values())))
    arguments = [str(model.onnx_file(folder / "model.onnx")), f"--data={folder / 'data.npz'}", f"--batch-size={size}"]
    return [*arguments, *workload.options, "--device=cuda", "--precision=bf16", "--lr=1e-5", "--weight-decay=0.01"]


def time_onnxfit(workload: Workload, steps: int, dropout: bool, profile: bool) -> tuple[float, float]:
    """A step's seconds, and the first loss."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [str(BINARY), "train", *prepare(workload, folder, batches=8), "--no-shuffle"]
        command += [f"--out={folder / 'tuned.onnx'}", f"--log={folder / 'log.jsonl'}", *["--dropout=0.1"] * dropout]

        def run(*more: str) -> list[dict[str, float]]:
            done = subprocess.run([*command, *more], capture_output=True, text=True, check=False)
            if done.returncode != 0:
                sys.exit(done.stderr)
            slow = [line for line in done.stderr.splitlines() if "will be slow" in line]
            print(*slow, done.stdout if "--profile" in more else "", sep="\n", file=sys.stderr)
            return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]

        log, again = run(f"--steps={WARM_UP + steps}"), run(f"--steps={WARM_UP}", *["--profile"] * profile)
        if any(first["loss"] != second["loss"] for first, second in zip(log, again, strict=False)):
            sys.exit("error: a second run has other losses")
        return median(step["seconds"] for step in log[WARM_UP:]), log[0]["loss"]


def time_pytorch(workload: Workload, steps: int, dropout: bool, compiled: bool) -> tuple[float, float]:
    model, batch = workload.build()
    model = (model.train() if dropout else model).to("cuda", memory_format=torch.channels_last)
    pinned = {name: array.pin_memory() for name, array in batch.items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.01, fused=True)

    def loss(arrays: Batch) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return workload.loss(model(**model_inputs(arrays)), arrays)

    compute_loss = torch.compile(loss) if compiled else loss
    seconds, losses = [], []
    for _ in range(WARM_UP + steps):
        start = time.perf_counter()
        value = compute_loss({name: array.to("cuda", non_blocking=True) for name, array in pinned.items()})
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(value.item())
        seconds.append(time.perf_counter() - start)
    return median(seconds[WARM_UP:]), losses[0]


def main() -> None:
    workloads = gpu_workloads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(workloads)} (all)")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--dropout", action="store_true", help="of 0.1, on both sides")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--profile", action="store_true", help="also list our slowest kernels")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no GPU")
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Workload | onnxfit, ms | Eager, ms | Compiled, ms | Over eager | Over compiled |\n" + "|---" * 6 + "|")
    for name in options.workloads or workloads:
        torch.cuda.empty_cache()
        ours, loss = time_onnxfit(workloads[name], options.steps, options.dropout, options.profile)
        eager, expected = time_pytorch(workloads[name], options.steps, options.dropout, compiled=False)
        if not math.isclose(loss, expected, rel_tol=0.1 if options.dropout else 0.02):
            sys.exit(f"error: the first loss of {name} is {loss}, but PyTorch's is {expected}")
        theirs = [
            eager,
            math.nan
            if options.no_compile
            else time_pytorch(workloads[name], options.steps, options.dropout, compiled=True)[0],
        ]
        cells = [f"{1000 * seconds:.1f}" for seconds in (ours, *theirs)] + [f"{each / ours:.2f}x" for each in theirs]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
