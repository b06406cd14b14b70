"""Random changes to a training image. They follow from the seed, the epoch and the example's number alone."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

KINDS = ("crop", "flip", "colour")
LEAST_SIDE = 0.8
MOST_COLOUR_CHANGE = 0.2
MIDDLE_GREY = 127.5


@dataclass(frozen=True)
class Augmentation:
    box: tuple[float, float, float, float]  # Left, top, right and bottom, as shares of the sides.
    flips: bool
    brightness: float
    contrast: float

    @staticmethod
    def draw(kinds: Collection[str], seed: int, epoch: int, example: int) -> Augmentation:
        side, left, top, flip, *colour = np.random.default_rng([seed, epoch, example]).random(6).tolist()
        spare = (1 - LEAST_SIDE) * side if "crop" in kinds else 0
        box = (left * spare, top * spare, 1 - (1 - left) * spare, 1 - (1 - top) * spare)
        factors = (1 + MOST_COLOUR_CHANGE * (2 * share - 1) * ("colour" in kinds) for share in colour)
        return Augmentation(box, "flip" in kinds and flip < 0.5, *factors)

    def box_in(self, picture: Any) -> list[int]:  # noqa: ANN401
        return [round(share * side) for share, side in zip(self.box, picture.size * 2, strict=True)]

    def flipped(self, picture: Any) -> Any:  # noqa: ANN401
        return picture.transpose(0) if self.flips else picture  # Pillow's FLIP_LEFT_RIGHT.

    def move(self, picture: Any) -> Any:  # noqa: ANN401
        """A mask gets only this."""
        return self.flipped(picture.crop(self.box_in(picture)))

    def recoloured(self, picture: Any) -> Any:  # noqa: ANN401
        if self.brightness == self.contrast == 1:
            return picture
        scale, offset = self.brightness * self.contrast, MIDDLE_GREY * (1 - self.contrast)
        return picture.point(lambda level: level * scale + offset)
