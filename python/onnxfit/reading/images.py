"""From image files to a model's input."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from . import pictures
from .augmentation import Augmentation
from .errors import UserError
from .media import IMAGE, Arrays, MediaEncoder, opened
from .model import Model, Port
from .options import Options
from .pixel_settings import BILINEAR, Settings, pixel_settings
from .processors import family_of, image_processor
from .table import Rows, Table


def has_channels_last(port: Port) -> bool:
    return bool(port.facts["class_axis"] == 3)


def image_shape(port: Port) -> tuple[int, int | None, int | None]:
    """Channels, height and width. An input of three axes is grey."""
    if len(port.shape) == 3:
        return 1, port.shape[1], port.shape[2]
    axes = port.shape[-3:] or (3, None, None)
    channels, height, width = (axes[2], *axes[:2]) if has_channels_last(port) else axes
    return channels or 3, height, width


def geometry(settings: Settings) -> tuple[list[int] | None, float | None]:
    """The height and width, and the share of the shorter side that a central crop keeps, or None to stretch."""

    def sides(size: Any) -> list[int]:  # noqa: ANN401
        if isinstance(size, dict):
            return [int(size.get(side) or size["shortest_edge"]) for side in ("height", "width")]
        return [int(side) for side in size] if isinstance(size, list) else [int(size)] * 2

    size, crop = (
        each if not isinstance(each, dict) or each.get("height") or each.get("shortest_edge") else None
        for each in (settings.get("size"), settings.get("crop_size"))
    )
    if crop and settings.get("do_center_crop", True):
        return sides(crop), min(1, min(sides(crop)) / min(sides(size or crop)))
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
class ImageEncoder(MediaEncoder):
    kind: ClassVar[str] = "images"
    medium: ClassVar[str] = IMAGE
    noun: ClassVar[str] = "image"

    size: list[int]  # Height and width.
    crop: float | None  # See `geometry`.
    resample: int
    is_bgr: bool
    scale: float  # The model sees (pixel * scale - mean) / std.
    mean: list[float]
    std: list[float]
    processor: Settings | None = None  # If Transformers' does the scaling, and the rest if `is_resized_by_it`.
    is_resized_by_it: bool | None = None
    levels: list[float] | None = None  # Black and white, in files of more than 8 bits.
    is_line_of_text: bool | None = None  # It keeps its proportions, and `size` has its least width.

    @staticmethod
    def examine(file: io.BytesIO) -> Sequence[float]:
        return pictures.examine(file)

    @staticmethod
    def fit(
        columns: list[str], table: Table | None, model: Model, options: Options, *, is_whole: bool = False
    ) -> ImageEncoder:
        """With `is_whole`, each picture is stretched to the size, so that it lines up with its mask."""
        port = model.medium_port
        if not port or len(port.shape) in (1, 2) or image_shape(port)[0] not in pictures.MODES:
            inputs = ", ".join(map(str, model.inputs))
            raise UserError(f"{model.path}: images need a model with an input of pixels, but it takes {inputs}")
        channels, *fixed = image_shape(port)
        try:
            settings = pixel_settings(model, port, options)
            size, crop = geometry(settings)
            scale = float(settings.get("rescale_factor") or 1 / 255) if settings.get("do_rescale", True) else 1.0
            resample = range(6)[BILINEAR if settings.get("resample") is None else settings["resample"]]
        except UserError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise UserError(f"{model.path}: its preprocessor's settings are not understood ({error!r})") from error
        if family_of(settings) and len(port.shape) == 3:
            channels = np.size(settings.get("image_mean") or [0] * 3)  # Its rows may be patches.
        normal = settings if settings.get("do_normalize", True) else {}
        encoder = ImageEncoder(
            columns,
            size or [0, 0],
            None if is_whole else crop,
            resample,
            is_bgr=bool(settings.get("do_flip_channel_order")),
            scale=scale,
            mean=per_channel(normal.get("image_mean") or 0, channels, "--image-mean"),
            std=per_channel(normal.get("image_std") or 1, channels, "--image-std"),
            is_line_of_text=settings.get("is_line_of_text"),
        )
        facts = ImageEncoder.survey(table, columns).facts if table else np.zeros((0, 4))
        if len(deep := facts[~np.isnan(facts[:, 2])]):
            encoder.levels = pictures.levels_for(float(deep[:, 2].min()), float(deep[:, 3].max()))
        asked = options.image_sides
        if asked and any(side not in (None, wanted) for side, wanted in zip(fixed, asked, strict=True)):
            raise UserError(f"--image-size is {asked[0]},{asked[1]}, but {model.path} takes {port}")
        wanted = asked or fixed
        sizes = np.unique(facts[:, :2].astype(int), axis=0).tolist()
        if family_of(settings):
            encoder.processor = settings | ({"image_mean": encoder.mean, "image_std": encoder.std} if normal else {})
            if not is_whole:
                encoder.follow_processor(wanted, sizes, model)
        own = encoder.size if all(encoder.size) else sizes[0] if is_whole and len(sizes) == 1 else [0, 0]
        encoder.size = [side or default for side, default in zip(wanted, own, strict=True)]
        if not all(encoder.size):
            raise UserError(f"{model.path} takes images of any size. Choose one with --image-size.")
        return encoder

    def follow_processor(self, wanted: Sequence[int | None], sizes: list[list[int]], model: Model) -> None:
        """It resizes too, unless that would not give the wanted size."""

        def result_for(height: int, width: int) -> list[int]:
            blank = pictures.pillow().new(pictures.MODES[len(self.mean)], (width, height))
            return list(next(iter(self.processed(blank).values())).shape)

        first = result_for(*(sizes or [[480, 640]])[0])
        if all(result_for(*size) == first for size in ([200, 300], [301, 199])):
            sizes = []
        are_alike = all(result_for(*size) == first for size in sizes[1:])
        if not are_alike and not all(wanted):
            raise UserError(
                f"{model.folder.shown}: its preprocessor gives these images several sizes, but a batch needs one. "
                "Choose it with --image-size."
            )
        if are_alike and all(side in (None, found) for side, found in zip(wanted, first[-2:], strict=True)):
            self.size, self.is_resized_by_it = first[-2:], True
        elif sizes:
            self.crop = None

    def stretched(self) -> ImageEncoder:
        return replace(self, crop=None, is_resized_by_it=None)

    def width_for(self, height: float, width: float) -> int:
        return math.ceil(self.size[0] * width / height)

    def extents(self, facts: NDArray[np.float64]) -> NDArray[np.float64]:
        widths = [self.width_for(*size) if self.is_line_of_text else 0 for size in facts[:, :2].tolist()]
        return np.array(widths, float).clip(self.size[1])

    def resize(self, picture: Any, port: Port) -> Any:  # noqa: ANN401
        height, width = self.size
        if self.is_line_of_text:
            width = min(self.width_for(picture.height, picture.width), image_shape(port)[2] or 1 << 16)
        if self.crop is None:
            return picture.resize((width, height), self.resample)
        # Sizes are rounded down, as Transformers and torchvision do.
        factor = max(int(height / self.crop + 1e-6) / picture.height, int(width / self.crop + 1e-6) / picture.width)
        picture = picture.resize([int(side * factor + 1e-6) for side in picture.size], self.resample)
        left, top = (picture.width - width) // 2, (picture.height - height) // 2
        return picture.crop((left, top, left + width, top + height))

    def processed(self, picture: Any, **changes: object) -> Arrays:  # noqa: ANN401
        assert self.processor is not None
        changes |= {} if len(self.mean) == 3 else {"do_convert_rgb": False}
        process = image_processor(self.processor)
        try:
            results = process(picture, return_tensors="np", **changes)
        except (ValueError, TypeError, LookupError, NameError, ImportError) as error:
            raise UserError(f"the model's preprocessor fails on an image ({error}). Check --preprocessor.") from error
        arrays = {
            name: np.asarray(each)[0] for name, each in results.items() if isinstance(each, np.ndarray) and each.ndim
        }
        return {"pixel_values": arrays["pixel_values"]} | arrays if "pixel_values" in arrays else arrays

    def arrays(self, picture: Any, port: Port) -> Arrays:  # noqa: ANN401
        """The pixels come first, and have their channels first."""
        # Transformers would round deep pictures to 8 bits as it resizes them.
        if self.is_resized_by_it and picture.mode != pictures.DEEP:
            return self.processed(picture)
        planes = np.atleast_3d(np.asarray(self.resize(picture, port))).transpose(2, 0, 1)
        pixels = np.broadcast_to(planes, (len(self.mean), *planes.shape[1:])).astype(np.float32, order="C")
        if self.processor:
            kept = {name: False for name in ("do_resize", "do_center_crop", "do_pad") if self.processor.get(name)}
            return self.processed(pixels, input_data_format="channels_first", do_convert_rgb=False, **kept)
        for plane, mean, std in zip(pixels, self.mean, self.std, strict=True):
            plane *= self.scale / std
            plane -= mean / std
        if pixels.shape[2] < self.size[1]:
            pixels = np.pad(pixels, [(0, 0), (0, 0), (0, self.size[1] - pixels.shape[2])])
        return {"pixel_values": pixels[::-1] if self.is_bgr else pixels}

    def augmented(self, picture: Any, port: Port, changes: Augmentation) -> Arrays:  # noqa: ANN401
        if self.is_resized_by_it or self.is_line_of_text:
            changed = changes.recoloured(changes.move(picture))
            arrays = self.arrays(changed, port)
            # A processor that keeps each image's proportions may have rounded them otherwise.
            is_off = self.is_resized_by_it and list(next(iter(arrays.values())).shape[-2:]) != self.size
            return self.arrays(changed.resize(picture.size, self.resample), port) if is_off else arrays
        # Both crops and the resizing are one pass, so that the rest has fewer pixels to change.
        box, sides = np.array(changes.box_in(picture), float), np.array(self.size[::-1])
        if self.crop:
            room = box[2:] - box[:2]
            spare = np.maximum(room - sides * self.crop * (room / sides).min(), 0) / 2
            box += np.concatenate([spare, -spare])
        picture = picture.resize(tuple(self.size[::-1]), self.resample, tuple(box.tolist()))
        return self.stretched().arrays(changes.recoloured(changes.flipped(picture)), port)

    def load(self, rows: Rows, row: int, model: Model, augmentation: Augmentation | None = None) -> Arrays:
        port = model.medium_port
        assert port is not None
        with opened(rows, row, self.column_in(rows.table, self.columns), self.noun) as file:
            picture = pictures.read_picture(file, len(self.mean), self.levels)
        arrays = self.augmented(picture, port, augmentation) if augmentation else self.arrays(picture, port)
        pixels = arrays.pop(next(iter(arrays)))
        if pixels.ndim == len(port.shape):
            pixels = pixels[0]
        elif has_channels_last(port):
            pixels = pixels.transpose(1, 2, 0)
        if not port.is_float:
            pixels = pixels.round().clip(0, 255)
        # Such as a mask of the pixels that are no padding, of which there is none unless the processor says so.
        others = {
            other.name: np.asarray(arrays.get(other.name, np.ones(self.size)), other.stored_dtype)
            for other in model.inputs
            if other is not port and (other.name in arrays or other.name == "pixel_mask")
        }
        return {port.name: np.asarray(pixels, port.stored_dtype)} | others

    def describe(self) -> str:
        how = "stretched" if self.crop is None else "scaled and cropped"
        how = "scaled and padded" if self.is_line_of_text else "processed" if self.is_resized_by_it else how
        mean, std = (",".join(f"{x:g}" for x in dict.fromkeys(each)) for each in (self.mean, self.std))
        text = f"Images: {how} to {self.size[0]} high and {self.size[1]} wide, from 0 to {255 * self.scale:g}"
        text += f", less {mean} and over {std}" * ((mean, std) != ("0", "1")) + ", in BGR order" * self.is_bgr
        return text + (f". Deep files go from {self.levels[0]:g} to {self.levels[1]:g}." if self.levels else ".")
