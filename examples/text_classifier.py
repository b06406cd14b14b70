"""Fine-tunes an ONNX text encoder on a labelled CSV, then checks the result in ONNX Runtime.

    ./dev python examples/text_classifier.py train.csv --test test.csv

Any further options go to `onnxfit train` and override the recipe.
"""

from __future__ import annotations

import argparse
import codecs
import csv
import io
import json
import math
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

RECIPE = {"epochs": 3, "batch-size": 32, "lr": 2e-4, "schedule": "linear", "warmup": 50, "weight-decay": 0.01}

Arrays = dict[str, NDArray[np.int64]]


@dataclass
class Table:
    texts: list[str]
    labels: list[str]


def read_rows(path: Path) -> list[list[str]]:
    """The file's non-blank rows, whichever of the usual encodings and delimiters it was saved with."""
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except OSError as error:
        sys.exit(f"error: {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path}: byte {error.start} is not UTF-8. Save the file as UTF-8.")
    header = text.lstrip().partition("\n")[0]
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=max(",;\t|", key=header.count))
    return [[cell.strip() for cell in row] for row in reader if any(cell.strip() for cell in row)]


def read_table(path: Path, text_column: str, label_column: str | None) -> Table:
    rows = read_rows(path)
    if len(rows) < 2:
        sys.exit(f"error: {path}: expected a header and at least one example")
    header = [name.casefold() for name in rows[0]]

    def find(names: list[str], option: str) -> int:
        for name in names:
            if name.casefold() in header:
                return header.index(name.casefold())
        sys.exit(f'error: {path}: no column "{names[0]}" in the first row, {rows[0]}. Name one with {option}.')

    text = find([text_column], "--text-column")
    others = [name for name in header if name and name != header[text]]
    guesses = others if len(others) == 1 else ["label", "category", "class"]
    label = find([label_column] if label_column else guesses, "--label-column")
    for number, row in enumerate(rows[1:], start=1):
        if len(row) <= max(text, label) or not row[label] or any(row[len(header) :]):
            sys.exit(f"error: {path}: example {number} does not fit the header {rows[0]}: {row}")
    return Table([row[text] for row in rows[1:]], [row[label] for row in rows[1:]])


def typical_length(tokenizer: Tokenizer, texts: list[str]) -> int:
    """A multiple of 8 that holds 95% of the texts whole: padding to the longest would waste most of the work."""
    tokenizer.no_padding()
    tokenizer.enable_truncation(512)
    lengths = [len(encoding.ids) for encoding in tokenizer.encode_batch(texts)]
    return 8 * math.ceil(float(np.percentile(lengths, 95)) / 8)


def encode(tokenizer: Tokenizer, table: Table, classes: list[str], length: int) -> Arrays:
    pad = next((token for token in ("[PAD]", "<pad>") if tokenizer.token_to_id(token) is not None), None)
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=tokenizer.token_to_id(pad) if pad else 0)
    encodings = tokenizer.encode_batch(table.texts)
    index = {name: number for number, name in enumerate(classes)}
    if unknown := sorted(set(table.labels) - set(classes)):
        sys.exit(f"error: these test labels never occur in the training file: {unknown}")
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings], np.int64),
        "labels": np.array([index[label] for label in table.labels], np.int64),
    }


def onnxruntime_accuracy(model: Path, arrays: Arrays) -> float:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    predictions = []
    for start in range(0, len(arrays["labels"]), 64):
        feed = {given.name: arrays[given.name][start : start + 64] for given in session.get_inputs()}
        predictions.append(session.run(["logits"], feed)[0].argmax(-1))
    return float((np.concatenate(predictions) == arrays["labels"]).mean())


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("train_csv", type=Path, help="CSV with a header, a text column and a label column")
    parser.add_argument("--test", type=Path, help="held-out CSV of the same form")
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--label-column", help="default: the only other column, or label, category or class")
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2", help="hub name, or a folder laid out alike")
    parser.add_argument("--max-length", type=int, help="tokens per text (default: enough for 95%% of them)")
    parser.add_argument("--folder", type=Path, default=Path("build/text_classifier"), help="where results go")
    parser.add_argument("--prepare-only", action="store_true", help="write the .npz files and stop")
    return parser.parse_known_args()


def model_file(model: str, name: str) -> str:
    return str(Path(model, name)) if Path(model).is_dir() else str(hf_hub_download(model, name))


def main() -> int:
    arguments, train_options = parse_arguments()
    paths = {"train": arguments.train_csv} | ({"test": arguments.test} if arguments.test else {})
    tables = {split: read_table(path, arguments.text_column, arguments.label_column) for split, path in paths.items()}
    classes = sorted(set(tables["train"].labels))
    tokenizer = Tokenizer.from_file(model_file(arguments.model, "tokenizer.json"))
    length = arguments.max_length or typical_length(tokenizer, tables["train"].texts)
    arrays = {split: encode(tokenizer, table, classes, length) for split, table in tables.items()}

    folder: Path = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    for split in arrays:
        np.savez(folder / f"{split}.npz", allow_pickle=False, **arrays[split])
    (folder / "classes.json").write_text(json.dumps(classes, indent=1))
    print(f"{len(tables['train'].texts)} examples of {length} tokens in {len(classes)} classes", flush=True)
    if arguments.prepare_only:
        return 0

    built = Path(__file__).resolve().parents[1] / "build/bin/onnxfit"
    onnxfit = str(built) if built.exists() else shutil.which("onnxfit")
    if not onnxfit:
        sys.exit("error: onnxfit is not built. Run ./dev build.")
    tuned = folder / "tuned.onnx"
    command = [onnxfit, "train", model_file(arguments.model, "onnx/model.onnx"), f"--out={tuned}"]
    command += [f"--data={folder / 'train.npz'}", f"--head=classifier:{len(classes)}", "--loss=cross-entropy"]
    command += [f"--{name}={value}" for name, value in RECIPE.items()]
    if arguments.test:
        command.append(f"--eval-data={folder / 'test.npz'}")
    if status := subprocess.run(command + train_options, check=False).returncode:
        return status
    if arguments.test:
        print(f"ONNX Runtime's test accuracy for {tuned}: {onnxruntime_accuracy(tuned, arrays['test']):.4f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
