"""Whether a model's weights are still as they were drawn at random."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

# In standard deviations of what independent draws give. One of a thousand tests goes beyond once in a million models.
BEYOND_CHANCE = 6
FEWEST_ELEMENTS = 48
MOST_ELEMENTS = 1 << 20


def shows_training(weight: NDArray[Any]) -> bool:
    """Training makes neighbours alike along some axis: in their values, or in their sizes."""
    weight = weight[: max(2, MOST_ELEMENTS * len(weight) // max(weight.size, 1))].astype(float)
    if weight.size < FEWEST_ELEMENTS:
        return False
    for values in (weight, np.abs(weight)):
        centred = (values - values.mean()) / (values.std() or 1)
        for axis in np.flatnonzero(np.array(weight.shape) > 1).tolist():
            lines = np.moveaxis(centred, axis, 0)
            products = lines[1:] * lines[:-1]
            if abs(products.sum()) > BEYOND_CHANCE * np.sqrt(products.size):
                return True
    return False
