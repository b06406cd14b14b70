"""Peak memory when the data is ten times larger. With -s, the figures are printed."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import safetensors.numpy
from harness import declare, make_model, measured, node, resident_bytes
from PIL import Image
from preparing import save_tokenizer, text_model

import onnxfit as package

ALLOWANCE = 12e6
OPTIONS = {"loss": "cross-entropy", "threads": 1, "batch_size": 256}


@pytest.fixture(autouse=True)
def clean_up(tmp_path):
    """pytest would keep these gigabytes for several runs."""
    yield
    shutil.rmtree(tmp_path)


def classifier(*shape):
    nodes = [node("Flatten", ["x"], ["flat"]), node("MatMul", ["flat", "w"], ["y"])]
    weights = {"w": np.zeros((np.prod(shape), 2), np.float32)}
    return make_model(nodes, [declare("x", ["n", *shape])], [declare("y", ["n", 2])], weights)


def rows(megabytes, width=1000, dtype=np.float32):
    count = megabytes * 10**6 // (width * np.dtype(dtype).itemsize)
    return classifier(width), {"x": np.ones((count, width), dtype), "labels": np.arange(count) % 2}


def tokens(megabytes):
    nodes = [node("Gather", ["table", "input_ids"], ["y"])]
    weights = {"table": np.array([[0.3, -0.1], [0.7, 0.2]], np.float32)}
    model = make_model(nodes, [declare("input_ids", ["n", "t"], np.int64)], [declare("y", ["n", "t", 2])], weights)
    ids = np.ones((megabytes * 10**6 // 2048, 128), np.int64)
    return model, {"input_ids": ids, "labels": np.where(np.arange(128) < 20, ids, -100)}


CASES = {
    "npz": (rows, ".npz"),
    "safetensors": (rows, ".safetensors"),
    "float64": (lambda megabytes: rows(megabytes, dtype=np.float64), ".npz"),
    "short_rows": (lambda megabytes: rows(megabytes, width=8), ".npz"),
    "tokens": (tokens, ".npz"),
}


@pytest.mark.parametrize("case", CASES)
def test_an_epoch_takes_no_more_memory(onnxfit, tmp_path, case):
    make, suffix = CASES[case]
    path, peaks = tmp_path / f"data{suffix}", []
    for megabytes in (40, 400):
        model, data = make(megabytes)
        np.savez(path, **data) if suffix == ".npz" else safetensors.numpy.save_file(data, path)
        more = {"eval_data": path, "checkpoint": tmp_path / f"run{megabytes}"}
        peaks.append(resident_bytes(onnxfit, model, path, **OPTIONS, **more))
    print(f"\n{case}: {peaks[0] / 1e6:.0f} MB for 40 MB of data, {peaks[1] / 1e6:.0f} MB for 400 MB")
    assert peaks[1] < peaks[0] + ALLOWANCE


def test_a_file_may_be_larger_than_memory(onnxfit, tmp_path):
    """It is all zeros, and so takes no room on the disk."""
    width = 10_000
    count = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (4 * width)
    end = count * (8 + 4 * width)
    labels = {"dtype": "I64", "shape": [count], "data_offsets": [0, 8 * count]}
    header = json.dumps(
        {"labels": labels, "x": {"dtype": "F32", "shape": [count, width], "data_offsets": [8 * count, end]}}
    )
    path = tmp_path / "data.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode())
    os.truncate(path, 8 + len(header) + end)
    peak = resident_bytes(onnxfit, classifier(width), path, **OPTIONS | {"batch_size": 32, "steps": 300})
    print(f"\n{peak / 1e6:.0f} MB for {end / 1e9:.0f} GB of data")
    assert peak < 100e6


def test_a_compressed_file_says_how_to_stream(onnxfit, tmp_path):
    model, data = rows(120)
    np.savez_compressed(tmp_path / "data.npz", **data)
    onnxfit.train(model, tmp_path / "data.npz", **OPTIONS, steps=1)
    assert '120 MB are held in memory, for "x"' in onnxfit.stderr and "numpy.savez, not" in onnxfit.stderr


def test_prepare_holds_few_images_at_a_time(onnxfit, tmp_path):
    model, peaks = onnxfit.model_file(classifier(3, 224, 224)), []
    environment = os.environ | {"PYTHONPATH": os.path.dirname(package.__path__[0])}
    for count in (60, 600):
        for i in range(count):
            (tmp_path / f"photos/{i % 2}").mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (32, 32), (i % 256, 0, 0)).save(tmp_path / f"photos/{i % 2}/{i}.png")
        command = [*measured(), sys.executable, "-m", "onnxfit", "prepare", model, "--data=photos", "--out=data.npz"]
        peaks.append(int(subprocess.check_output(command, cwd=tmp_path, env=environment).split()[-1]))
    print(f"\nprepare: {peaks[0] / 1e6:.0f} MB for 60 images, {peaks[1] / 1e6:.0f} MB for 600")
    assert (tmp_path / "data.npz").stat().st_size > 360e6 and peaks[1] < peaks[0] + 2 * ALLOWANCE


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet"])
def test_a_million_rows_take_under_300_mb(onnxfit, tmp_path, rng, suffix):
    model = onnxfit.model_file(text_model(rng))
    save_tokenizer(tmp_path / "tokenizer.json")
    table = pyarrow.table({"text": [f"red green {i} blue, café" for i in range(10**6)], "label": ["a", "b"] * 500_000})
    path = tmp_path / f"data.{suffix}"
    if suffix.startswith("json"):
        records = map(json.dumps, table.to_pylist())
        path.write_text("\n".join(records) if suffix == "jsonl" else f"[{','.join(records)}]")
    else:
        (pyarrow.csv.write_csv if suffix == "csv" else pyarrow.parquet.write_table)(table, path)
    environment = os.environ | {"PYTHONPATH": os.path.dirname(package.__path__[0])}
    command = [*measured(), sys.executable, "-m", "onnxfit", "prepare", model, f"--data={path}", "--out=data.npz"]
    peak = int(subprocess.check_output([*command, "--holdout=0.01"], cwd=tmp_path, env=environment).split()[-1])
    print(f"\nprepare: {peak / 1e6:.0f} MB for a million rows of {suffix}")
    with np.load(tmp_path / "data.npz") as arrays:
        assert len(arrays["labels"]) == 990_000 and peak < 300e6
