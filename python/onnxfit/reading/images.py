"""From image files to a model's input, as its preprocessor_config.json describes."""

from __future__ import annotations

import io
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .errors import UserError, import_extra
from .examples import Examples
from .folder import read_json
from .model import Model, Port
from .options import Options
from .table import Rows

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
BILINEAR, BICUBIC = 2, 3  # Pillow's numbers, which the configurations use too.


def has_channels_last(port: Port) -> bool:
    return bool(port.facts["class_axis"] == 3)


def image_shape(port: Port) -> tuple[int, int | None, int | None]:
    """Channels, height and width. An input of three axes is grey."""
    if len(port.shape) == 3:
        return 1, port.shape[1], port.shape[2]
    axes = port.shape[1:] or (3, None, None)
    channels, height, width = (axes[2], *axes[:2]) if has_channels_last(port) else axes
    return channels or 3, height, width


def read_settings(model: Model, options: Options) -> tuple[Path | None, dict[str, Any]]:
    """In the words of Transformers' preprocessor_config.json, also if they come from timm's config.json."""
    path = Path(options.preprocessor) if options.preprocessor else model.folder.companion("preprocessor_config.json")
    path = path or model.folder.companion("config.json")
    if path is None:
        return None, {}
    path = path / "preprocessor_config.json" if path.is_dir() else path
    settings = read_json(path)
    if timm := settings.get("pretrained_cfg"):
        resample = BICUBIC if timm.get("interpolation") == "bicubic" else BILINEAR
        own = {"image_mean": timm["mean"], "image_std": timm["std"], "resample": resample}
        return path, own | {"size": timm["input_size"][-1], "crop_pct": timm.get("crop_pct", 1)}
    return (None, {}) if path.name == "config.json" and not options.preprocessor else (path, settings)


def geometry(settings: dict[str, Any]) -> tuple[list[int] | None, float | None]:
    """The height and width, and the share of the shorter side that a central crop keeps, or None to stretch."""

    def sides(size: Any) -> list[int]:  # noqa: ANN401
        if isinstance(size, dict):
            return [int(size.get(side) or size["shortest_edge"]) for side in ("height", "width")]
        return [int(side) for side in size] if isinstance(size, list) else [int(size)] * 2

    size, crop = settings.get("size"), settings.get("crop_size")
    if crop and settings.get("do_center_crop", True):
        return sides(crop), min(sides(crop)) / min(sides(size or crop))
    if not size:
        return None, None
    if settings.get("crop_pct"):
        return sides(size), float(settings["crop_pct"])
    return sides(size), 1.0 if isinstance(size, dict) and size.get("shortest_edge") else None


def per_channel(values: Any, channels: int, flag: str) -> list[float]:  # noqa: ANN401
    numbers = np.array(values, float).ravel().tolist()
    if len(numbers) not in (1, channels):
        raise UserError(f"the model takes {channels} channels, but {flag} has {len(numbers)} values")
    return [float(number) for number in numbers] * (channels // len(numbers))


@dataclass
class ImageEncoder:
    kind: ClassVar[str] = "images"

    columns: list[str]
    size: list[int]  # Height and width.
    crop: float | None  # See `geometry`.
    resample: int
    is_bgr: bool
    scale: float  # The model sees (pixel * scale - mean) / std.
    mean: list[float]
    std: list[float]

    @staticmethod
    def fit(columns: list[str], model: Model, options: Options) -> ImageEncoder:
        port = model.inputs[0]
        if len(model.inputs) > 1 or len(port.shape) not in (0, 3, 4) or image_shape(port)[0] not in MODES:
            inputs = ", ".join(map(str, model.inputs))
            raise UserError(f"{model.path}: images need a model with one input of pixels, but it takes {inputs}")
        channels, height, width = image_shape(port)
        try:
            path, settings = read_settings(model, options)
            size, crop = geometry(settings)
            scale = float(settings.get("rescale_factor", 1 / 255)) if settings.get("do_rescale", True) else 1.0
            resample = range(6)[settings.get("resample", BILINEAR)]
        except (LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise UserError(f"{model.path}: its preprocessor's settings are not understood ({error!r})") from error
        if not port.is_float or not settings.get("do_normalize", True):
            settings = settings | {"image_mean": 0, "image_std": 1}
        if options.image_size:
            size = [options.image_size] * 2
            if (height or size[0], width or size[1]) != tuple(size):
                raise UserError(f"--image-size is {size[0]}, but {model.path} takes {port}")
        size = [height, width] if height and width else size
        if size is None:
            raise UserError(f"{model.path} takes images of any size. Choose one with --image-size.")
        if path:
            options.notice(f"Preprocessor: {path}")
        elif port.is_float and not options.image_mean and not options.image_std:
            options.notice(
                "There is no preprocessor_config.json, so pixels go from 0 to 1. A pretrained model may need "
                "--image-mean and --image-std."
            )
        return ImageEncoder(
            columns,
            size,
            crop,
            resample,
            is_bgr=bool(settings.get("do_flip_channel_order")),
            scale=scale if port.is_float else 1.0,
            mean=per_channel(options.image_mean or settings.get("image_mean", 0), channels, "--image-mean"),
            std=per_channel(options.image_std or settings.get("image_std", 1), channels, "--image-std"),
        )

    def resize(self, image: Any) -> Any:  # noqa: ANN401
        height, width = self.size
        if self.crop is None:
            return image.resize((width, height), self.resample)
        # Sizes are rounded down, as Transformers and torchvision do.
        factor = max(int(height / self.crop + 1e-6) / image.height, int(width / self.crop + 1e-6) / image.width)
        image = image.resize([int(side * factor + 1e-6) for side in image.size], self.resample)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return image.crop((left, top, left + width, top + height))

    def pixels(self, source: Path | io.BytesIO) -> NDArray[np.float32]:
        """With the channels last."""
        pillow = import_extra("PIL.Image", "images", "reading images")
        with pillow.open(source) as stored:
            image = import_extra("PIL.ImageOps", "images", "reading images").exif_transpose(stored)
        if image.mode.startswith("I"):
            # Pillow would clip 16 bits to 8.
            image = pillow.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.mode == "P":
            image = image.convert("RGBA")
        pixels = np.atleast_3d(np.asarray(self.resize(image.convert(MODES[len(self.mean)])), np.float32))
        pixels = (pixels * self.scale - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        return np.asarray(pixels[..., ::-1] if self.is_bgr else pixels, np.float32)

    def encode(self, rows: Rows, model: Model) -> Examples:
        pillow = import_extra("PIL.Image", "images", "reading images")
        port = model.inputs[0]
        table = rows.table
        column = table.names[0 if table.path.is_dir() else table.index(self.columns[0], "--features")]
        cells = rows.cells(column)
        folder = table.path if table.path.is_dir() else table.path.parent

        def load(row: int) -> NDArray[np.float32]:
            # Parquet files from the Hugging Face hub hold each image's bytes.
            cell = cells[row].get("bytes") or cells[row].get("path") if isinstance(cells[row], dict) else cells[row]
            source = io.BytesIO(cell) if isinstance(cell, bytes) else folder / str(cell).replace("\\", "/")
            try:
                pixels = self.pixels(source)
            except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
                complaint = f"cannot read the image: {getattr(error, 'strerror', None) or error}. Replace or remove it."
                if isinstance(source, Path):
                    raise UserError(f"{source}: {complaint}") from error
                raise rows.fault(row, column, complaint) from error
            return pixels if has_channels_last(port) else pixels.transpose(2, 0, 1)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            pixels = np.stack(list(pool.map(load, range(len(rows))))).astype(port.stored_dtype)
        return {port.name: pixels.reshape(-1, *self.size) if len(port.shape) == 3 else pixels}

    def describe(self) -> str:
        return f"Images: {'stretched' if self.crop is None else 'scaled and cropped'} to {self.size[1]}x{self.size[0]}."
