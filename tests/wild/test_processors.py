"""Every image processor and feature extractor of Transformers that runs without PyTorch, with its default settings."""

import contextlib
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
import transformers
from PIL import Image
from sketches import sketch

from onnxfit.prepare import prepare


def prepared(settings, name, expected, save):
    axes = ",".join(["n", *map(str, expected.shape[1:])])
    onnx.save(sketch(f"(float[{axes}] {name}) => (float[n,f] y) {{ y = Flatten({name}) }}"), "model.onnx")
    Path("preprocessor_config.json").write_text(settings)
    for label in "ab":
        os.makedirs(f"data/{label}")
        save(f"data/{label}/1")
    return np.load(prepare("model.onnx", "data", "out.npz").data)[name][:1]


@pytest.mark.parametrize("name", [name for name in dir(transformers) if name.endswith("ImageProcessorPil")])
def test_pixels(name, rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image, expected = Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8)).resize((500, 375), 3), None
    with contextlib.suppress(Exception):
        processor = getattr(transformers, name)()
        expected = np.float32(processor(image, return_tensors="np")["pixel_values"])
    if expected is None or expected.shape[:1] != (1,):
        pytest.skip("by itself, it gives no row of pixels for one image")
    found = prepared(processor.to_json_string(), "pixel_values", expected, lambda path: image.save(f"{path}.png"))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", [name for name in dir(transformers) if name.endswith("FeatureExtractor")])
def test_sound(name, rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples, expected = np.float32(rng.normal(0, 0.1, 20000)), None
    with contextlib.suppress(Exception):
        extractor = getattr(transformers, name)()
        rate, key = extractor.sampling_rate, extractor.model_input_names[0]
        expected, again = (extractor(samples, sampling_rate=rate, return_tensors="np")[key] for _ in range(2))
    if expected is None or not np.array_equal(expected, again):
        pytest.skip("by itself, it gives no features for one recording, or random ones")
    settings = extractor.to_json_string()
    found = prepared(settings, key, expected, lambda path: soundfile.write(f"{path}.wav", samples, rate, "FLOAT"))
    np.testing.assert_array_equal(found, np.float32(expected))
