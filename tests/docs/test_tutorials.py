"""Runs the tutorials' code as it is written, on made-up data and for two steps. It fetches models from the hub."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import BINARY
from PIL import Image

import onnxfit.prepare

TUTORIALS = Path(__file__).parents[2] / "docs/tutorials"
WORDS = ["card", "payment", "late", "lost", "fee", "refund", "cash", "limit", "transfer"]

# The packages are here already, and the command is this checkout's.
PRELUDE = """
pip() { :; }
onnxfit() {
  case $1 in
    prepare) python -c 'import sys, onnxfit.prepare; sys.exit(onnxfit.prepare.main(sys.argv[2:]))' "$@" ;;
    train) "$ONNXFIT" "$@" --steps 2 --batch-size 2 ;;
    *) "$ONNXFIT" "$@" ;;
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


def write_book(folder, rng):
    (folder / "book.txt").write_text(" ".join(rng.choice(WORDS, 600)))


# What the reader brings, and what the last block prints.
READERS = {
    "text.md": (write_tables, r"topic_\d+"),
    "images.md": (write_photos, r"\[('(cat|dog)' ?){3}\]"),
    "language.md": (write_book, r"Once upon a time.+"),
}


@pytest.mark.parametrize("page", sorted(path.name for path in TUTORIALS.glob("*.md")))
def test_the_tutorial_runs(page, tmp_path, rng):
    bring, expected = READERS[page]
    bring(tmp_path, rng)
    environment = os.environ | {
        "ONNXFIT": BINARY,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(Path(onnxfit.prepare.__file__).parents[2]),
    }
    for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", (TUTORIALS / page).read_text(), re.M | re.S):
        command = ["bash", "-e", "-c", PRELUDE + code] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, code + done.stderr
    assert re.fullmatch(expected, done.stdout.strip(), re.S)
    shutil.rmtree(tmp_path)  # pytest would keep these gigabytes for several runs.
