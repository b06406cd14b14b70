"""`prepare` on images."""

import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from harness import Refused, declare, make_model, node
from models import floats
from PIL import Image

PHOTOS = Path("photos")


def image_model(rng, shape, dtype=np.float32):
    nodes = [
        node("Cast", ["pixels"], ["x"], to=1),
        node("Flatten", ["x"], ["flat"]),
        node("MatMul", ["flat", "w"], ["y"]),
    ]
    return make_model(
        nodes, [declare("pixels", ["n", *shape], dtype)], [declare("y", ["n", 9])], {"w": floats(rng, 48, 9)}
    )


def save(name, pixels, **options):
    (PHOTOS / name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(PHOTOS / name, **options)


@pytest.fixture
def photos(prepare, rng):
    """A cat and a dog, 8 high and 12 wide."""
    pixels = rng.integers(256, size=(2, 8, 12, 3), dtype=np.uint8)
    save("cat/a.png", pixels[0])
    save("dog/deeper/b.BMP", pixels[1])
    for junk in ("cat/.DS_Store", "cat/._a.png", "dog/notes.txt"):
        (PHOTOS / junk).write_text("junk")
    return pixels


def test_the_preprocessor_is_followed(prepare, onnxfit, rng, photos):
    prepare.use(image_model(rng, ["c", "h", "w"]))
    mean, std = [0.1, 0.2, 0.3], [0.5, 0.25, 2]
    settings = {"size": {"shortest_edge": 8}, "crop_size": 4, "image_mean": mean, "image_std": std}
    Path("hub/preprocessor_config.json").write_text(json.dumps(settings))
    arrays = prepare(PHOTOS)
    expected = (photos[:, 2:6, 4:8] / 255 - mean) / std
    np.testing.assert_allclose(arrays["pixels"], expected.transpose(0, 3, 1, 2), atol=1e-6)
    assert (arrays["labels"].tolist(), arrays["label_names"].tolist()) == ([0, 1], ["cat", "dog"])
    assert '"dog/notes.txt"' in prepare.stderr and "DS_Store" not in prepare.stderr
    onnxfit(*prepare.command)


def test_the_model_gives_size_order_and_dtype(prepare, rng, photos):
    prepare.use(image_model(rng, [8, 12, 3], np.uint8))
    arrays = prepare(PHOTOS)
    assert arrays["pixels"].dtype == np.uint8 and np.array_equal(arrays["pixels"], photos)
    listed = prepare("file,label\nphotos/dog/deeper/b.BMP,dog\nphotos\\cat\\a.png,cat\n")
    assert np.array_equal(listed["pixels"], photos[::-1]) and listed["labels"].tolist() == [1, 0]
    images = [{"bytes": (PHOTOS / name).read_bytes(), "path": None} for name in ("cat/a.png", "dog/deeper/b.BMP")]
    pyarrow.parquet.write_table(pyarrow.table({"image": images, "label": [0, 1]}), "data.parquet")
    assert np.array_equal(prepare(Path("data.parquet"))["pixels"], photos)


def test_turned_and_deep_images_look_as_in_a_viewer(prepare, rng):
    prepare.use(image_model(rng, [1, 2, 3]))
    upright = np.array([[0, 51, 102], [153, 204, 255]], np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    save("a/turned.png", np.rot90(upright).copy(), exif=exif)
    save("b/deep.png", upright.astype(np.uint16) * 257)
    np.testing.assert_allclose(prepare(PHOTOS)["pixels"][:, 0], [upright / 255] * 2, atol=1e-6)


def test_faults_are_named(prepare, rng, photos):
    prepare.use(image_model(rng, [3, "h", "w"]))
    with pytest.raises(Refused, match="--image-size"):
        prepare(PHOTOS)
    with pytest.raises(Refused, match="the files have no labels"):
        prepare(PHOTOS / "cat", image_size=4)
    (PHOTOS / "dog/cut.png").write_bytes((PHOTOS / "cat/a.png").read_bytes()[:100])
    with pytest.raises(Refused, match=r"photos/dog/cut\.png: cannot read the image"):
        prepare(PHOTOS, image_size=4)
    assert not list(Path().glob("train*"))
