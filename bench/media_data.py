"""The images of media.py: drawn here, or from Debian's dataset-fashion-mnist."""

from __future__ import annotations

import gzip
import random
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

FASHION = Path("/usr/share/datasets/fashion-mnist")
BLACKLETTER = "/usr/share/fonts/truetype/blankenburg/Blankenburg_UNZ1A.ttf"


def fashion(split: str, count: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    def read(name: str, header: int) -> NDArray[np.uint8]:
        return np.frombuffer(gzip.decompress((FASHION / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8)[header:]

    return read("images-idx3", 16).reshape(-1, 28, 28)[:count], read("labels-idx1", 8)[:count]


def draw_lines(folder: Path, count: int, seed: int) -> dict[str, str]:
    """Made-up words in Fraktur. Returns each file's text."""
    rng, font, texts = random.Random(seed), ImageFont.truetype(BLACKLETTER, 30), {}
    folder.mkdir(exist_ok=True)
    for i in range(count):
        text = " ".join("".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 7))).title() for _ in range(2))
        image = Image.new("RGB", (int(font.getlength(text)) + 12, 44), (rng.randint(200, 255), 230, 210))
        ImageDraw.Draw(image).text((6, 4), text, (rng.randint(0, 60), 20, 20), font)
        image.save(folder / f"{i}.png")
        texts[f"{folder}/{i}.png"] = text
    return texts


def draw_shapes(count: int, seed: int) -> Iterator[tuple[Any, Any]]:
    """A disc and a box of any colour on noise, and their mask."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        image, mask = Image.fromarray(rng.integers(90, size=(64, 64, 3), dtype=np.uint8)), Image.new("L", (64, 64))
        for number, shape in enumerate(("ellipse", "rectangle"), 1):
            side = rng.integers(12, 24)
            left, top = rng.integers(64 - side, size=2)
            for picture, fill in ((image, tuple(rng.integers(100, 256, 3).tolist())), (mask, number)):
                getattr(ImageDraw.Draw(picture), shape)((left, top, left + side, top + side), fill)
        yield image, mask


def save_photos(folder: Path, count: int) -> None:
    """As large as ImageNet's usually are, and with about as much detail."""
    rng = np.random.default_rng(0)
    grain = rng.normal(0, 8, (375, 500, 3))
    for i in range(count):
        smooth = Image.fromarray(rng.integers(256, size=(24, 32, 3), dtype=np.uint8)).resize((500, 375), 3)
        (folder / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray((np.asarray(smooth) + grain).clip(0, 255).astype(np.uint8)).save(
            folder / f"{'ab'[i % 2]}/{i}.jpg", quality=90
        )
