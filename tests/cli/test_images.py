"""Training on files of images, which are decoded on the way."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import transformers
from harness import Refused, flags, mpirun, run_onnxruntime, weights_of
from PIL import Image
from sketches import sketch
from tasking import weights

import onnxfit as package

POOLED = "r = Relu(c) p = GlobalAveragePool(r) f = Flatten(p) y = Gemm(f, w, b)"


def save_model(text, *, settings=None, metadata=None, **stored):
    model = sketch(text, **stored)
    onnx.helper.set_model_props(model, metadata or {})
    Path("base").mkdir(exist_ok=True)
    onnx.save(model, "base/model.onnx")
    if settings:
        Path("base/preprocessor_config.json").write_text(json.dumps(settings))
    return model


def save_classifier(shape="3,12,12", first="x = Identity(pixels)", kernel=None, **more):
    stored = weights(0, k=(32, 3, 5, 5), w=(32, 2), b=2) | ({} if kernel is None else {"k": kernel})
    text = f"(float[n,{shape}] pixels) => (float[n,2] y) {{ {first} c = Conv(x, k) {POOLED} }}"
    return save_model(text, **stored | more)


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def save_photos(rng, count=20, size=(12, 12)):
    for i in range(count):
        pixels = rng.integers(150, size=(*size, 3), dtype=np.uint8)
        pixels[..., i % 2] += 100
        save(f"photos/{['red', 'green'][i % 2]}/{i}.png", pixels)


def tuned_weights(command, **options):
    command.train("photos", **{"epochs": 2, "batch_size": 6, "lr": 0.01} | options)
    return weights_of(onnx.load("tuned/model.onnx"))


def test_files_train_as_their_prepared_arrays_do(command, rng):
    save_classifier()
    save_photos(rng)
    decoded = tuned_weights(command, augment="none")
    command.prepare("photos")
    options = {"task": "classification", "epochs": 2, "batch_size": 6, "lr": 0.01, "threads": 1}
    command("train", "base", data="data.npz", out="arrays/", **options)
    for name, value in weights_of(onnx.load("arrays/model.onnx")).items():
        np.testing.assert_array_equal(decoded[name], value)
    assert command.train("photos")["accuracy"][1] == 1
    assert [each["label"] for each in command.predict("photos/red/0.png", "photos/green/1.png")] == ["red", "green"]
    assert command.eval("photos")["examples"] == 20
    assert json.loads(command("plan", "base", data="photos", json=True))["trainable_parameters"] > 2400


def test_augmentation_is_the_same_on_resuming_and_on_any_mesh(command, rng):
    save_classifier()
    save_photos(rng)
    options = {"augment": "crop,flip,colour", "schedule": "constant", "warmup": 0}
    whole = tuned_weights(command, **options)
    assert not np.allclose(whole["k"], tuned_weights(command, **options | {"augment": "none"})["k"], atol=1e-4)
    tuned_weights(command, **options, checkpoint="run", steps=3)
    np.testing.assert_array_equal(tuned_weights(command, **options, checkpoint="run", resume=True)["k"], whole["k"])
    assert "not the data" not in command.stderr
    np.testing.assert_allclose(tuned_weights(command, **options, replicas=2, accumulate=2)["k"], whole["k"], atol=2e-4)


def test_a_frozen_part_is_computed_once_and_without_augmentation(command, rng, monkeypatch):
    save_classifier("3,24,24")
    save_photos(rng)
    options = {"freeze": "k", "epochs": 5}
    expected = tuned_weights(command, **options, keep_padding=True)
    opened, read = [], package.reading.pictures.read_picture
    monkeypatch.setattr(package.reading.pictures, "read_picture", lambda *given: opened.append(1) or read(*given))
    np.testing.assert_allclose(tuned_weights(command, **options)["head.weight"], expected["head.weight"], atol=1e-5)
    # For the cache, and for the figures before and after.
    assert "Augmentation" not in command.stderr and len(opened) < 3 * 20 + 5
    tuned_weights(command, **options, augment="flip")
    assert "frozen part" not in command.stderr


NORMAL = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
FAMILIES = {
    "ConvNext": NORMAL | {"size": 32, "crop_pct": 0.875},
    "EfficientNet": NORMAL | {"size": {"height": 20, "width": 28}, "include_top": True},
    "MobileViT": {"size": 40, "crop_size": 32},
    "DeiT": NORMAL | {"size": {"height": 36, "width": 36}, "crop_size": {"height": 32, "width": 32}},
    "CLIP": {"size": {"shortest_edge": 24}, "crop_size": 24},
    "Levit": {"size": {"shortest_edge": 28}, "crop_size": 28},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_pixels_are_those_of_transformers(command, rng, family):
    save_classifier("3,h,w", settings=FAMILIES[family] | {"feature_extractor_type": f"{family}FeatureExtractor"})
    save_photos(rng, 2, (50, 70))
    processor = getattr(transformers, f"{family}ImageProcessorPil").from_pretrained("base")
    expected = processor([Image.open(f"photos/{name}.png") for name in ("green/1", "red/0")], return_tensors="np")
    np.testing.assert_array_equal(command.prepare("photos")["pixels"], expected["pixel_values"])
    assert command.prepare("photos", image_size="10,14")["pixels"].shape == (2, 3, 10, 14)


SMOOTH = np.float32(np.random.default_rng(0).normal(size=(32, 3, 1, 1)) * np.ones((5, 5)))
BGR = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "Normalized_1_1"}


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ({"first": "x = Div(pixels, top)", "top": np.float32(255)}, {}, [255, 51, 0]),
        ({"first": "x = Sub(pixels, mean)", "mean": np.float32([[[124]], [[117]], [[104]]])}, {}, [255, 51, 0]),
        ({"first": "x = Sub(pixels, mean)", "mean": np.float32(0.45)}, {}, [1, 0.2, 0]),
        ({"metadata": BGR}, {}, [-1, -0.6, 1]),
        ({}, {"image_mean": 0.5, "image_std": 0.25}, [2, -1.2, -2]),
        ({}, {"image_scale": 1, "bgr": True}, [0, 51, 255]),
        ({}, {}, None),
    ],
)
def test_a_trained_model_never_gets_guessed_pixels(command, model, options, expected):
    save_classifier(kernel=SMOOTH, **model)
    for name in "ab":
        save(f"photos/{name}/1.png", np.full((12, 12, 3), (255, 51, 0), np.uint8))
    if expected is None:
        with pytest.raises(
            Refused, match=r"error: base has been trained, but nothing shows on what pixels.*--image-mean"
        ):
            command.prepare("photos")
    else:
        np.testing.assert_allclose(command.prepare("photos", **options)["pixels"][0, :, 0, 0], expected, atol=1e-6)


@pytest.mark.parametrize("settings", [None, {"image_processor_type": "ViTImageProcessor", "do_normalize": False}])
@pytest.mark.parametrize(("dtype", "white"), [(np.uint16, 4095), (np.uint16, 65535), (np.float32, 1)])
def test_deep_images_keep_their_levels(command, dtype, white, settings):
    save_classifier("3,32,32", settings=settings)
    levels = (np.linspace(0, 1, 1024).reshape(32, 32) * white).astype(dtype)
    save("photos/a/1.tif", levels)
    save("photos/b/1.tif", (levels / 64).astype(dtype))
    pixels = command.prepare("photos")["pixels"]
    np.testing.assert_allclose(pixels[:, 1], [levels / white, (levels / 64).astype(dtype) / white], atol=1e-6)


def test_a_drawing_on_nothing_stays_visible(command):
    save_classifier()
    for name, ink in (("black", 0), ("white", 255)):
        drawing = np.full((12, 12, 4), (ink, ink, ink, 0), np.uint8)
        drawing[3, :, 3] = 255
        save(f"photos/{name}/1.png", drawing)
    assert command.prepare("photos")["pixels"][:, 0, 2:5, 0].tolist() == [[1, 0, 1], [0, 1, 0]]


def test_a_damaged_photo_is_found_before_training(command, rng):
    save_classifier()
    save_photos(rng)
    save("photos/red/cut.jpg", rng.integers(256, size=(200, 200, 3), dtype=np.uint8))
    Path("photos/red/cut.jpg").write_bytes(Path("photos/red/cut.jpg").read_bytes()[:5000])
    with pytest.raises(Refused, match=r"photos/red/cut\.jpg: cannot read the image: image file is truncated") as fault:
        command.train("photos")
    assert "Training" not in str(fault.value)


def save_segmenter(channels, stride=1):
    text = f"""(float[n,3,h,w] pixels) => (float[n,{channels},a,b] y) {{
      c = Conv<strides=[{stride},{stride}]>(pixels, k, o) r = Relu(c) y = Conv(r, last, b) }}"""
    save_model(text, **weights(0, k=(8, 3, 1, 1), o=8, last=(channels, 8, 1, 1), b=channels))


def save_shapes(rng, values, suffix="png"):
    """Class i is a square in which channel i is bright."""
    classes = np.zeros((12, 32, 48), int)
    for i, own in enumerate(classes):
        for number in range(1, len(values)):
            top, left = 2 * rng.integers(8, size=2)
            own[top : top + 16, left : left + 24] = number
        save(f"shapes/images/{i}.png", (np.eye(3)[own] * 200 + rng.integers(50, size=(32, 48, 3))).astype(np.uint8))
        save(f"shapes/masks/{i}_mask.{suffix}", np.array(values, np.uint8)[own])
    return classes


@pytest.mark.parametrize(
    ("channels", "values", "options"),
    [
        (1, [0, 255], {}),
        (1, [0, 1], {"loss": "dice"}),
        (3, [0, 1, 2], {"loss": "dice"}),
        (5, [[0, 0, 0], [0, 128, 0], [255, 0, 0]], {}),
    ],
)
def test_masks_are_learned(command, rng, channels, values, options):
    save_segmenter(channels)
    classes = save_shapes(rng, values)
    assert command.train("shapes", epochs=60, augment="crop,flip", **options)["iou"][1] > 0.97
    pixels = np.float32(Image.open("shapes/images/0.png")).transpose(2, 0, 1)[None] / 255
    scores = next(iter(run_onnxruntime(onnx.load("tuned/model.onnx"), {"pixels": pixels}).values()))[0]
    found = scores.argmax(0) if len(scores) > 1 else scores[0] > 0
    assert (found == classes[0]).mean() > 0.99
    (answer,) = command.predict("shapes/images/0.png", mask_out="out")
    np.testing.assert_array_equal(Image.open(answer["mask"]), np.array(values)[found.astype(int)])
    with pytest.raises(Refused, match=r"out/0\.png is there already"):
        command.predict("shapes/images/0.png", mask_out="out")


def test_masks_take_the_outputs_size_and_the_figures_the_images(command, rng):
    save_segmenter(2, stride=2)
    classes = save_shapes(rng, [0, 255], "jpg")
    labels = command.prepare("shapes")["labels"]
    np.testing.assert_array_equal(labels[:2], classes[:2, ::2, ::2])
    save_model("(float[n,3,h,w] pixels) => (float[n,1,h,w] y) { y = Conv(pixels, k) }", k=np.ones((1, 3, 1, 1), "f"))
    figures, share = command.eval("shapes", "base"), classes.mean()
    assert (figures["iou"], figures["dice"]) == pytest.approx((share, 2 * share / (1 + share)))


def test_unlabelled_pixels_do_not_count_and_faults_are_named(command, rng):
    save_segmenter(1)
    classes = save_shapes(rng, [0, 1, 255])
    np.testing.assert_array_equal(command.prepare("shapes")["labels"][0], np.array([0, 1, -100])[classes[0]])
    save("shapes/masks/3_mask.png", np.zeros((48, 32), np.uint8))
    with pytest.raises(Refused, match="the mask is 32x48, but its image is 48x32"):
        command.prepare("shapes")
    Path("shapes/masks/3_mask.png").unlink()
    with pytest.raises(Refused, match=r'there is no mask of the same name for "images/3\.png"'):
        command.prepare("shapes")


def test_a_launched_job_learns_what_one_process_does(command, rng):
    save_segmenter(5)
    save_shapes(rng, [0, 100, 200])
    options = {"data": "shapes", "epochs": 2, "lr": 0.01, "threads": 1}
    command("train", "base", **options, out="one.onnx")
    line = [*mpirun(2), sys.executable, "-m", "onnxfit", "train", "base", *flags(options), "--out=two.onnx"]
    subprocess.run(line, check=True, env=os.environ | {"PYTHONPATH": str(Path(package.__file__).parents[1])})
    one, two = (weights_of(onnx.load(name)) for name in ("one.onnx", "two.onnx"))
    np.testing.assert_allclose(two["head.weight"], one["head.weight"], atol=1e-5)


def test_a_teacher_labels_loose_images(command, rng):
    save_classifier()
    save_photos(rng)
    command("train", "base", data="photos", out="teacher/", epochs=9, batch_size=6, lr=0.01)
    command("train", "base", data="photos", out="student/", lr=0)
    Path("loose").mkdir()
    for photo in Path("photos").glob("*/*.png"):
        Path("loose", photo.name).write_bytes(photo.read_bytes())
    command("train", "student", data="loose", teacher="teacher", out="tuned/", steps=40, batch_size=6, lr=0.01)
    assert command.eval("photos")["accuracy"] == 1
