"""Examples as a model takes them, a part of a table at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Ids = Sequence[int]

IGNORED_LABEL = -100


def rounded_up(length: int) -> int:
    """8, 16, 24, 32, 48, 64, 96 and so on, since each new shape compiles."""
    step = max(8, 1 << max(0, (length - 1).bit_length() - 2))
    return max(8, -(-length // step) * step)


@dataclass(frozen=True)
class Sequences:
    """An array whose rows differ in length, and are padded on the right."""

    rows: Sequence[Ids]
    fill: int
    dtype: DTypeLike = np.int64
    width: int | None = None  # If the model sees how much padding there is.
    axis: str = "tokens"  # The arrays of one axis are padded alike.

    def __len__(self) -> int:
        return len(self.rows)

    def padded(self, chosen: Sequence[int], width: int) -> NDArray[Any]:
        array = np.full((len(chosen), self.width or width), self.fill, self.dtype)
        for target, row in zip(array, chosen, strict=True):
            target[: len(self.rows[row])] = self.rows[row]
        return array


Examples = dict[str, NDArray[Any] | Sequences]
