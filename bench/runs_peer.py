"""The files of runs.py's workloads, and PyTorch's side of them."""

from __future__ import annotations

import argparse
import csv
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers

BUILD = Path(__file__).resolve().parents[1] / "build"
MINILM, SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTRUCTION = (
    "You work in the customer service of a bank. Read the customer's message, decide what it is about, and answer with "
    "the name of the one category that fits it best. Do not explain your answer, do not greet the customer, and do not "
    "add any other words."
)


def padded(rows: list[list[int]], fill: int) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([row + [fill] * (width - len(row)) for row in rows])


def exported_chat_model() -> Path:
    folder = BUILD / "wild/smol"
    if not folder.exists():
        exporter = [str(BUILD / "wild_optimum/bin/python"), "-m", "optimum.exporters.onnx"]
        subprocess.run([*exporter, "-m", SMOL, "--task", "text-generation-with-past", str(folder)], check=True)
    return folder / "model.onnx"


def prepare_images(folder: Path, examples: int) -> list[str]:
    import torchvision

    rng, path = np.random.default_rng(0), folder / "resnet18.onnx"
    axes = {"x": {0: "n"}, "y": {0: "n"}}
    model, sample = torchvision.models.resnet18().eval(), (torch.zeros(2, 3, 224, 224),)
    torch.onnx.export(model, sample, path, input_names=["x"], output_names=["y"], dynamic_axes=axes, dynamo=False)
    np.savez(
        folder / "train.npz", x=rng.random((examples, 3, 224, 224), np.float32), labels=rng.integers(10, size=examples)
    )
    return [str(path), "--head=classifier:10", "--freeze=*"]


def prepare_texts(workload: str, folder: Path, banking77: Path, examples: int | None) -> list[str]:
    from huggingface_hub import hf_hub_download

    with (banking77 / "train.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    names = sorted({row["category"] for row in rows})
    rows = [rows[i] for i in np.random.default_rng(0).permutation(len(rows))[:examples]]
    if workload == "classify":
        tokens = transformers.AutoTokenizer.from_pretrained(MINILM)([row["text"] for row in rows], padding=True)
        np.savez(folder / "train.npz", **tokens, labels=[names.index(row["category"]) for row in rows])
        return [
            hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
            "--head=classifier:77",
            "--weight-decay=0.01",
        ]

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    system = INSTRUCTION + (f" The categories are: {', '.join(names)}." if workload == "chat-labels" else "")
    ids, labels = [], []
    for row in rows:
        turns = [{"role": "system", "content": system}, {"role": "user", "content": row["text"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        answer = tokenizer(row["category"] + tokenizer.eos_token)["input_ids"]
        ids.append(prompt + answer)
        labels.append([-100] * len(prompt) + answer)
    mask = padded([[1] * len(row) for row in ids], 0)
    np.savez(folder / "train.npz", input_ids=padded(ids, 0), attention_mask=mask, labels=padded(labels, -100))
    return [str(exported_chat_model()), "--loss=next-token", "--lora=8", "--batch-size=8", "--weight-decay=0.01"]


def batches(folder: Path, size: int, grouped: bool) -> Iterator[dict[str, torch.Tensor]]:
    """Each is cut to its longest text. Grouping sorts 50 batches at a time, as Transformers' `group_by_length` does."""
    arrays = {name: torch.from_numpy(array) for name, array in np.load(folder / "train.npz").items()}
    lengths = arrays["attention_mask"].sum(1)
    order = torch.arange(len(lengths))
    if grouped:
        order = torch.cat([part[lengths[part].argsort(descending=True)] for part in order.split(50 * size)])
    for chosen in order.split(size):
        yield {name: x[chosen, : lengths[chosen].max()] if x.ndim > 1 else x[chosen] for name, x in arrays.items()}


def train_classifier(folder: Path, grouped: bool, autocast: bool) -> None:
    encoder = transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False).eval()
    model = torch.nn.ModuleList([encoder, head := torch.nn.Linear(encoder.config.hidden_size, 77)])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for batch in batches(folder, 32, grouped):
        labels, mask = batch.pop("labels"), batch["attention_mask"][..., None]
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            pooled = (encoder(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
        torch.nn.functional.cross_entropy(head(pooled), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(model.state_dict(), folder / "tuned.pt")


def train_chat(folder: Path, autocast: bool) -> None:
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=8, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-4, fused=True)
    for batch in batches(folder, 8, grouped=False):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.merge_and_unload().save_pretrained(folder / "tuned")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["prepare", "train"])
    parser.add_argument("workload")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--banking77", type=Path)
    parser.add_argument("--examples", type=int)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--grouped", action="store_true")
    parser.add_argument("--autocast", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if options.action == "prepare" and options.workload == "frozen":
        flags = prepare_images(options.folder, options.examples or 1024)
    elif options.action == "prepare":
        flags = prepare_texts(options.workload, options.folder, options.banking77, options.examples)
    else:
        return (
            train_classifier(options.folder, options.grouped, options.autocast)
            if options.workload == "classify"
            else train_chat(options.folder, options.autocast)
        )
    (options.folder / "flags.json").write_text(json.dumps(flags))
    return None


if __name__ == "__main__":
    main()
