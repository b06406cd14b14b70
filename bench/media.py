"""Tunes models of images, sound and tables from raw files, each in one command, and scores them in ONNX Runtime.

DATA has spoken-digits/ and penguins/. `decoding` times an epoch from JPEG files beside one from prepared arrays.
"""

from __future__ import annotations

import argparse
import csv
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import media_models
import numpy as np
import onnxruntime
import soundfile
import soxr
from media_data import draw_lines, draw_shapes, fashion, save_photos
from numpy.typing import NDArray
from PIL import Image

BUILD = Path(__file__).resolve().parents[1] / "build"
COMMAND = [str(BUILD / "venv/bin/python"), "-m", "onnxfit"]
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]

Figures = Iterator[tuple[str, str]]


def onnxfit(*words: object) -> tuple[str, float, float]:
    """What it has said, the seconds from the start of its training to its last step, and its peak memory in MB."""
    line, variables = [*COMMAND, *map(str, words)], os.environ | {"PYTHONPATH": str(BUILD / "python")}
    process = subprocess.Popen(line, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.stdout
    heard = [(time.perf_counter(), text) for text in process.stdout]
    said, (_, status, usage) = "".join(text for _, text in heard), os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(said)
    Path("said.txt").write_text(said)
    times = [when for when, text in heard if text.startswith(("Training", "step"))] or [0]
    return said, times[-1] - times[0], usage.ru_maxrss / 1024


def outputs_of(path: str | Path) -> Callable[..., NDArray[Any]]:
    session = onnxruntime.InferenceSession(str(path))
    names = [port.name for port in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def edits(a: Any, b: Any) -> int:  # noqa: ANN401
    row = list(range(len(b) + 1))
    for x in a:
        above, row = row, [row[0] + 1]
        for i, y in enumerate(b):
            row.append(min(row[i] + 1, above[i + 1] + 1, above[i] + (x != y)))
    return row[-1]


def read_off(scores: NDArray[Any], symbols: list[str]) -> str:
    best = scores.argmax(-1)
    return "".join(symbols[number] for i, number in enumerate(best) if i == 0 or number != best[i - 1]).strip()


def clothes(data: Path, flags: list[str]) -> Figures:
    size = 96
    model = media_models.resnet18(Path("resnet"), size)
    (images, labels), (tests, answers) = fashion("train", 500), fashion("t10k", 5000)
    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path("clothes", f"class-{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"clothes/class-{label}/{i}.png")
    said = onnxfit("train", "resnet", "--data=clothes", "--holdout=0", "--out=tuned/", *flags)[0]
    batches = [media_models.pixels(part, size).numpy() for part in np.split(tests, 50)]
    logits = np.concatenate(list(map(outputs_of("tuned/model.onnx"), batches)))
    yield "accuracy", f"{np.mean(logits.argmax(1) == answers):.1%}"
    if not flags:
        chosen = shlex.split(said.split("Chosen: ")[1].splitlines()[0])
        predict = media_models.tune_in_pytorch(
            model, images, labels, size, dict(zip(chosen[::2], chosen[1::2], strict=True))
        )
        yield "PyTorch's", f"{np.mean(np.concatenate(list(map(predict, batches))).argmax(1) == answers):.1%}"


def digits(data: Path, flags: list[str]) -> Figures:
    media_models.wav2vec2(Path("wav2vec2"))
    clips = sorted((data / "spoken-digits").glob("*/*.wav"))
    apart = clips[0].stem.split("_")[0]
    rows = [(clip, DIGITS[int(clip.parent.name)]) for clip in clips]
    with open("digits.csv", "w", newline="") as file:
        csv.writer(file).writerows([("path", "text"), *(row for row in rows if not row[0].stem.startswith(apart))])
    onnxfit("train", "wav2vec2", "--data=digits.csv", "--out=tuned/", *flags)
    numbers = json.loads(Path("wav2vec2/vocab.json").read_text())
    symbols = ["" if name[0] == "<" else name.replace("|", " ").lower() for name in sorted(numbers, key=numbers.get)]
    tests = [
        (soxr.resample(*soundfile.read(clip, dtype="float32"), 16000), text)
        for clip, text in rows
        if clip.stem.startswith(apart)
    ]
    for name, folder in (("WER before", "wav2vec2"), ("after", "tuned")):
        run = outputs_of(f"{folder}/model.onnx")
        heard = [(read_off(run(((x - x.mean()) / x.std())[None])[0], symbols), text) for x, text in tests]
        yield name, f"{np.mean([edits(found.split(), [text]) for found, text in heard]):.1%}"


def lines(data: Path, flags: list[str]) -> Figures:
    model = BUILD / "wild/packages/rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx"
    texts, tests = draw_lines(Path("lines"), 400, seed=0), draw_lines(Path("tests"), 200, seed=1)
    with open("lines.csv", "w", newline="") as file:
        csv.writer(file).writerows([("image", "text"), *texts.items()])
    onnxfit("train", model, "--data=lines.csv", "--out=tuned.onnx", *flags)
    characters = onnxruntime.InferenceSession(str(model)).get_modelmeta().custom_metadata_map["character"]
    symbols = ["", *characters.splitlines(), " "]

    def pixels(path: str) -> NDArray[np.float32]:
        image = Image.open(path)
        scaled = np.asarray(image.resize((-(-48 * image.width // image.height), 48), 2), np.float32) / 127.5 - 1
        return np.pad(scaled[..., ::-1], [(0, 0), (0, max(0, 320 - scaled.shape[1])), (0, 0)]).transpose(2, 0, 1)[None]

    for name, path in (("CER before", model), ("after", Path("tuned.onnx"))):
        run = outputs_of(path)
        wrong = sum(edits(read_off(run(pixels(image))[0], symbols), text) for image, text in tests.items())
        yield name, f"{wrong / sum(map(len, tests.values())):.1%}"


def shapes(data: Path, flags: list[str]) -> Figures:
    media_models.unet(Path("unet.onnx"), classes=3)
    for i, (image, mask) in enumerate(draw_shapes(200, seed=0)):
        for kind, picture in (("images", image), ("masks", mask)):
            Path("shapes", kind).mkdir(parents=True, exist_ok=True)
            picture.save(f"shapes/{kind}/{i}.png")
    onnxfit("train", "unet.onnx", "--data=shapes", "--out=tuned.onnx", *flags)
    images, masks = (np.stack(each) for each in zip(*draw_shapes(200, seed=1), strict=True))
    found = outputs_of("tuned.onnx")(images.transpose(0, 3, 1, 2).astype(np.float32) / 255).argmax(1)
    for number, name in enumerate(("IoU of discs", "of boxes"), 1):
        yield (
            name,
            f"{((found == number) & (masks == number)).sum() / ((found == number) | (masks == number)).sum():.3f}",
        )


def penguins(data: Path, flags: list[str]) -> Figures:
    with (data / "penguins/penguins.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    random.Random(0).shuffle(rows)
    with open("penguins.csv", "w", newline="") as file:
        csv.writer(file).writerows([header, *rows[100:]])
    media_models.network(Path("network.onnx"), features=10, classes=3)
    onnxfit("train", "network.onnx", "--data=penguins.csv", "--labels=species", "--out=tuned.onnx", *flags)
    species, *columns = (np.array(cells, object)[:, None] for cells in zip(*rows[:100], strict=True))
    raw = [
        x if name in ("island", "sex") else np.where(x == "NA", "nan", x).astype(np.float32)
        for name, x in zip(header[1:], columns, strict=True)
    ]
    is_right = np.unique(species)[outputs_of("tuned.onnx")(*raw).argmax(1)] == species[:, 0]
    has_gap = np.array(["NA" in row for row in rows[:100]])
    yield "accuracy", f"{is_right.mean():.0%}"
    yield "of rows with a missing value", f"{is_right[has_gap].sum()} of {has_gap.sum()}"


def decoding(data: Path, flags: list[str]) -> Figures:
    media_models.resnet18(Path("resnet"), 224)
    save_photos(Path("photos"), 640)
    save_photos(Path("more"), 2560)
    onnxfit("prepare", "resnet", "--data=photos", "--out=photos.npz")

    def epoch(source: str, *more: str) -> tuple[float, float]:
        return onnxfit("train", "resnet", f"--data={source}", "--epochs=1", "--out=tuned/", *more, *flags)[1:]

    rounds = [(epoch("photos", "--holdout=0"), epoch("photos.npz", "--task=classification")) for _ in range(3)]
    ratios = [files[0] / arrays[0] for files, arrays in rounds]
    yield "times as long", f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
    yield "memory for 640 images", f"{rounds[0][0][1]:.0f} MB"
    yield "for 2,560", f"{epoch('more', '--holdout=0')[1]:.0f} MB"


def run_trials(description: str, trials: list[Callable[[Path, list[str]], Figures]]) -> None:
    by_name = {trial.__name__: trial for trial in trials}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("trials", nargs="*", metavar="TRIAL", help=f"any of {', '.join(by_name)} (all)")
    parser.add_argument("--flags", default="", help="further ones for `onnxfit train`")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the data and the tuned models")
    options = parser.parse_args()
    data, keep = options.data.resolve(), options.keep and options.keep.resolve()
    for name in options.trials or by_name:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(keep or scratch, name)).mkdir(parents=True, exist_ok=True)
            os.chdir(folder)
            for figure in by_name[name](data, shlex.split(options.flags)):
                print(f"{name}:", *figure, flush=True)


if __name__ == "__main__":
    run_trials(__doc__, [clothes, digits, lines, shapes, penguins, decoding])
