"""From an image file to the picture that a viewer shows, without losing what the file has."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import import_extra

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
DEEP = "F"  # Pillow's mode for grey floats. We keep them from 0 to 255.
BIT_DEPTHS = (8, 10, 12, 14, 16)
ORIENTATION = 0x0112  # EXIF's tag.
NEARLY_WHITE = 200


def pillow() -> Any:  # noqa: ANN401
    return import_extra("PIL.Image", "images", "reading images")


def open_upright(file: io.BytesIO, *, may_shrink: bool = False) -> Any:  # noqa: ANN401
    try:
        picture = pillow().open(file)
    except pillow().DecompressionBombError as error:
        raise ValueError(error) from error
    if may_shrink:
        picture.draft(None, (1, 1))
    picture.load()
    if picture.getexif().get(ORIENTATION, 1) == 1:
        return picture
    return import_extra("PIL.ImageOps", "images", "reading images").exif_transpose(picture)


def is_deep(picture: Any) -> bool:  # noqa: ANN401
    return bool(picture.mode.startswith("I") or picture.mode == DEEP)


def deep_values(picture: Any) -> NDArray[np.float32]:  # noqa: ANN401
    values = np.asarray(picture, np.float32)
    if not np.isfinite(values).all():
        raise ValueError("it has pixels that are NaN or infinite")
    return values


def examine(file: io.BytesIO) -> tuple[float, float, float, float]:
    """Its height and width, and if it has more than 8 bits, its least and greatest values."""
    # A JPEG file is checked several times faster at an eighth of its size.
    picture = open_upright(file, may_shrink=True)
    header = pillow().open(file)
    is_turned = header.getexif().get(ORIENTATION, 1) > 4
    height, width = header.size if is_turned else header.size[::-1]
    if is_deep(picture):
        values = deep_values(picture)
        return height, width, float(values.min()), float(values.max())
    # Pillow reads only the upper 8 bits of colours.
    if any(";16" in str(tile[3]) for tile in header.tile) and 0 < np.asarray(picture)[..., :3].max() < 16:
        raise ValueError("it has colours of 12 bits or fewer in 16. Scale them to all 16")
    return height, width, math.nan, math.nan


def levels_for(least: float, greatest: float) -> list[float]:
    """The values of black and white in deep images with this range."""
    whites = [white for white in (1, *(2**bits - 1 for bits in BIT_DEPTHS)) if least >= 0 and greatest <= white]
    return [0.0, float(whites[0])] if whites else [least, max(greatest, least + 1)]


def on_ground(picture: Any) -> Any:  # noqa: ANN401
    """What is transparent becomes white, or black if the rest is white."""
    picture = picture.convert("RGBA")
    shown = np.asarray(picture.convert("L"))[np.asarray(picture.getchannel("A")) > 0]
    ground = "black" if shown.size and shown.min() > NEARLY_WHITE else "white"
    return pillow().alpha_composite(pillow().new("RGBA", picture.size, ground), picture)


def read_picture(file: io.BytesIO, channels: int, levels: list[float] | None) -> Any:  # noqa: ANN401
    picture = open_upright(file)
    if is_deep(picture):
        values = deep_values(picture)
        black, white = levels or levels_for(float(values.min()), float(values.max()))
        return pillow().fromarray((values - np.float32(black)) * np.float32(255 / (white - black)))
    if picture.has_transparency_data and channels < 4:
        picture = on_ground(picture)
    return picture if picture.mode == MODES[channels] else picture.convert(MODES[channels])
