"""Runs the tutorials' code as it is written, on made-up data and for two steps. It fetches models from the hub."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image

ROOT = Path(__file__).parents[2]
TUTORIALS = ROOT / "docs/tutorials"
WORDS = ["card", "payment", "late", "lost", "fee", "refund", "cash", "limit", "transfer"]

# The packages are here already, and the command is this checkout's.
PRELUDE = """
pip() { :; }
onnxfit() {
  case $1 in
    train) python -m onnxfit "$@" --steps 2 --batch-size 2 ;;
    *) python -m onnxfit "$@" ;;
  esac
}
"""


def write_tables(folder, rng):
    for name, count in (("train.csv", 231), ("test.csv", 10)):
        rows = [f"{' '.join(rng.choice(WORDS, 5))},topic_{i % 77}\n" for i in range(count)]
        (folder / name).write_text("text,category\n" + "".join(rows))


def write_photos(folder, rng):
    for place in ("photos/cat", "photos/dog", "unsorted"):
        (folder / place).mkdir(parents=True)
        for i in range(3):
            Image.fromarray(rng.integers(256, size=(60, 80, 3), dtype=np.uint8)).save(folder / place / f"{i}.jpg")
    hf_hub_download("microsoft/resnet-50", "preprocessor_config.json", local_dir=folder / "resnet")
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    names = {"input_names": ["pixels"], "output_names": ["logits"], "dynamic_axes": {"pixels": {0: "batch"}}}
    torch.onnx.export(model, (torch.zeros(2, 3, 224, 224),), folder / "resnet/model.onnx", dynamo=False, **names)


def write_chats(folder, rng):
    (folder / "model").symlink_to(ROOT / "build/wild/smol")
    turns = [[{"role": role, "content": rng.choice(WORDS)} for role in ("user", "assistant")] for _ in range(4)]
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))


# What the reader brings, and what the last block prints.
READERS = {
    "text.md": (write_tables, r"topic_\d+"),
    "images.md": (write_photos, r"((cat|dog)\s?){3}"),
    "language.md": (write_chats, r"[\w']+ \w+.*"),
}


@pytest.mark.parametrize("page", sorted(path.name for path in TUTORIALS.glob("*.md")))
def test_the_tutorial_runs(page, tmp_path, rng):
    bring, expected = READERS[page]
    bring(tmp_path, rng)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT / "build/python"),
    }
    for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", (TUTORIALS / page).read_text(), re.M | re.S):
        command = ["bash", "-e", "-c", PRELUDE + code] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, code + done.stderr
    assert re.fullmatch(expected, done.stdout.strip(), re.S)
    shutil.rmtree(tmp_path)  # pytest would keep these gigabytes for several runs.
