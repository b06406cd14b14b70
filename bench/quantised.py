"""What training a quantised file is worth, scored in ONNX Runtime, and what narrow weights save.

DATA has banking77/. Only `intents` and `moments` read it.
"""

from __future__ import annotations

import csv
import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from huggingface_hub import snapshot_download
from llama import VOCABULARY, write_llama
from media import Figures, onnxfit, outputs_of, run_trials
from media_data import fashion
from onnxruntime import quantization
from tokenizers import Tokenizer


def tune_minilm(data: Path, file: str, *flags: str) -> Path:
    source = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "*.txt", f"onnx/{file}"])
    shutil.rmtree("tuned", ignore_errors=True)
    onnxfit("train", f"{source}/onnx/{file}", f"--data={data}/banking77/train.csv", "--out=tuned/", *flags)
    return next(Path("tuned").rglob(file))


def accuracy_on_intents(data: Path, path: Path) -> str:
    """One text at a time, since a dynamic range depends on the batch."""
    tokenizer, session = Tokenizer.from_file("tuned/tokenizer.json"), onnxruntime.InferenceSession(str(path))
    tokenizer.no_padding()
    names = json.loads(Path("tuned/config.json").read_text())["id2label"]
    with (data / "banking77/test.csv").open(newline="") as file:
        rows = list(csv.reader(file))[1:]
    right = 0
    for text, intent in rows:
        ids = np.array([tokenizer.encode(text).ids])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        right += names[str(session.run(["logits"], inputs)[0].argmax())] == intent
    return f"{right / len(rows):.2%}"


def intents(data: Path, flags: list[str]) -> Figures:
    tuned = tune_minilm(data, "model.onnx", *flags)
    yield "float", accuracy_on_intents(data, tuned)
    quantization.quantize_dynamic(tuned, "quantised.onnx", per_channel=True, reduce_range=True)
    yield "then quantised", accuracy_on_intents(data, Path("quantised.onnx"))
    yield "the int8 file, tuned", accuracy_on_intents(data, tune_minilm(data, "model_quantized.onnx", *flags))


def moments(data: Path, flags: list[str]) -> Figures:
    yield (
        "with bf16 moments",
        accuracy_on_intents(data, tune_minilm(data, "model.onnx", "--optimizer-state=bf16", *flags)),
    )


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterator[Any]) -> None:
        self.batches = batches

    def get_next(self) -> dict[str, Any] | None:
        return next(({"x": x} for x in self.batches), None)


def teacher(data: Path, flags: list[str]) -> Figures:
    """A net of separable convolutions, with 4-bit weights that have one scale for each tensor."""
    (seen, labels), (unseen, answers) = fashion("train", 20000), fashion("t10k", 10000)
    images, tests = (x[:, None].astype(np.float32) / 255 for x in (seen, unseen))
    torch.manual_seed(0)
    nn = torch.nn
    layers: list[torch.nn.Module] = [nn.Conv2d(1, 32, 3, 2, 1), nn.ReLU()]
    for inputs, outputs, stride in [(32, 64, 2), (64, 64, 2)]:
        layers += [nn.Conv2d(inputs, inputs, 3, stride, 1, groups=inputs), nn.Conv2d(inputs, outputs, 1), nn.ReLU()]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))
    torch.onnx.export(
        net, (torch.zeros(2, 1, 28, 28),), "fresh.onnx", input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False
    )
    np.savez("labelled.npz", x=images, labels=labels.astype(np.int64))
    np.savez("unlabelled.npz", x=images)
    common = ["--batch-size=64", "--schedule=cosine"]
    onnxfit(
        "train",
        "fresh.onnx",
        "--data=labelled.npz",
        "--loss=cross-entropy",
        "--lr=5e-3",
        "--epochs=8",
        "--out=float.onnx",
        *common,
    )
    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt4}
    quantization.quantize_static("float.onnx", "quantised.onnx", Calibration(iter(np.split(images[:512], 8))), **types)
    onnxfit(
        "train",
        "quantised.onnx",
        "--teacher=float.onnx",
        "--data=unlabelled.npz",
        "--lr=1e-3",
        "--epochs=2",
        "--out=taught.onnx",
        *common,
        *flags,
    )
    for name in ("float", "quantised", "taught"):
        yield name, f"{np.mean(outputs_of(f'{name}.onnx')(tests).argmax(1) == answers):.2%}"


def lora_step(path: Path, *flags: str) -> str:
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(1, 1024))
    np.savez("tokens.npz", input_ids=ids, attention_mask=np.ones_like(ids))
    options = ["--data=tokens.npz", "--loss=next-token", "--lora=8", "--recompute=all", "--steps=1", "--log=log.jsonl"]
    megabytes = onnxfit("train", path, *options, f"--out={path.parent}/tuned.onnx", *flags)[2]
    return f"{megabytes * 2**20 / 1e9:.2f} GB and {json.loads(Path('log.jsonl').read_text())['seconds']:.1f} s"


def memory(data: Path, flags: list[str]) -> Figures:
    for size, form in [("1B", "int4"), ("1B", "float16"), ("1B", "float32"), ("3B", "int4")]:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            path = write_llama(Path(folder), size, form)
            yield f"{size} {form}", lora_step(path, *flags)
            if size == "3B":
                yield "with --memory-limit 2GB", lora_step(path, "--memory-limit=2GB", *flags)


if __name__ == "__main__":
    logging.getLogger().setLevel(logging.ERROR)
    run_trials(__doc__, [intents, moments, teacher, memory])
