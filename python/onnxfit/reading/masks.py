"""From the mask of an image to the class of each pixel."""

from __future__ import annotations

import io
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import pictures
from .errors import UserError
from .examples import IGNORED_LABEL
from .media import content_of, map_rows, opened
from .table import Rows, Table

COLOURED = 1 << 24  # Added to a colour's three bytes, to tell it from a grey level or an index.
UNLABELLED = 255
MOST_CLASSES = 255
BLUR = 32


def read_values(file: io.BytesIO) -> NDArray[np.int32]:
    """A palette's indices, grey levels, or colours."""
    picture = pictures.open_upright(file)
    if picture.mode in ("P", "L") or pictures.is_deep(picture):
        values = np.asarray(picture)
        if picture.mode == pictures.DEEP and (values != values.round()).any():
            raise ValueError("it has fractions, and not class numbers")
        return values.astype(np.int32)
    red, green, blue, alpha = np.asarray(picture.convert("RGBA"), np.int32).transpose(2, 0, 1)
    colours = np.where((red == green) & (red == blue), red, COLOURED | red << 16 | green << 8 | blue)
    # On a transparent ground, what was drawn is the mask, also if it is black.
    return np.where(alpha < 128, 0, np.where((colours == 0) & (alpha.min() < 128), UNLABELLED, colours)).astype(
        np.int32
    )


def name_of(value: int) -> str:
    return f"#{value - COLOURED:06x}" if value >= COLOURED else str(value)


def are_blurred(counts: Counter[int]) -> bool:
    """Whether these are the levels of black and white masks whose edges have become grey."""
    greys = [count for value, count in counts.items() if BLUR <= value < 256 - BLUR]
    whites = [value for value in counts if value >= 256 - BLUR]
    has_grey_area = max(greys, default=0) > max(sum(greys) / 5, counts.total() / 1000)
    return max(counts) < 256 and len(whites) > 2 and sum(greys) < counts.total() / 10 and not has_grey_area


@dataclass
class MaskCodes:
    values: list[int]  # By class number.
    unlabelled: int | None = None
    is_blurred: bool = False  # Black and white, with greys between them from JPEG or from resizing.

    @staticmethod
    def of(table: Table, column: str, sizes: NDArray[np.float64]) -> MaskCodes:
        """`sizes` has the height and width of each row's image."""

        def count(rows: Rows, row: int) -> tuple[tuple[int, ...], dict[int, int]]:
            with opened(rows, row, column, "mask") as file:
                values = read_values(file)
            return values.shape, dict(zip(*(x.tolist() for x in np.unique(values, return_counts=True)), strict=True))

        counts: Counter[int] = Counter()
        remaining = iter(sizes.tolist())
        for rows in table.parts():
            for row, (((height, width), found), (high, wide)) in enumerate(
                zip(map_rows(count, rows), remaining, strict=False)
            ):
                if abs(height * wide / (width * high) - 1) > 0.02 + 1 / min(height, width):
                    complaint = f"the mask is {width}x{height}, but its image is {wide:.0f}x{high:.0f}. Correct it."
                    raise rows.fault(row, column, complaint)
                counts.update(found)
        values = sorted(counts)
        if are_blurred(counts):
            return MaskCodes([0, 255], is_blurred=True)
        if str(content_of(table.start.raw(column)[0])).lower().endswith((".jpg", ".jpeg")) and values[2:]:
            raise UserError(f"{table.path}: JPEG blurs masks, so only black and white ones can be read. Use PNG.")
        if not 1 < len(values) <= MOST_CLASSES:
            cure = "Save them as PNG, and resize them by the nearest pixel." if values[1:] else "Check them."
            raise UserError(f"{table.path}: the masks have {len(values)} different values, and not classes. {cure}")
        # As Pascal VOC and Cityscapes have it, 255 beside class numbers marks what nobody has labelled.
        if len(values) > 2 and values[-1] == UNLABELLED and values[-2] < min(UNLABELLED - 1, 3 * len(values)):
            return MaskCodes(values[:-1], UNLABELLED)
        return MaskCodes(values)

    def classes(self, rows: Rows, row: int, column: str) -> NDArray[np.int32]:
        with opened(rows, row, column, "mask") as file:
            values = read_values(file)
            if self.is_blurred:
                return (values > 127).astype(np.int32)
            found, places = np.unique(values, return_inverse=True)
            numbers = {value: number for number, value in enumerate(self.values)} | {self.unlabelled: IGNORED_LABEL}
            for value in set(found.tolist()) - set(numbers):
                raise ValueError(f"it has the value {name_of(value)}, which the training data's masks do not")
            return np.array([numbers[value] for value in found.tolist()], np.int32)[places].reshape(values.shape)

    def picture(self, classes: NDArray[Any]) -> Any:  # noqa: ANN401
        """A mask like those that were read."""
        values = np.array(self.values)[classes]
        if max(self.values) < COLOURED:
            return pictures.pillow().fromarray(values.astype(np.uint8 if max(self.values) < 256 else np.uint16))
        colours = np.where(values >= COLOURED, values, values * 0x010101)
        return pictures.pillow().fromarray(np.stack([colours >> bits for bits in (16, 8, 0)], -1).astype(np.uint8))
