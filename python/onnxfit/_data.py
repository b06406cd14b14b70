"""From the forms in which Python holds data to arrays by name."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxfit import _native
from onnxfit._messages import UserError
from onnxfit._options import StrPath, encode


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> object: ...


Batch: TypeAlias = Mapping[str, Any] | Sequence[Any] | SupportsDLPack
"""Arrays by name; or the model's inputs in order, and then the labels; or the only input."""

Data: TypeAlias = StrPath | Batch | Iterable[Batch]
"""A data file, all examples in the form of one batch, or an iterable of batches."""

Arrays: TypeAlias = dict[str, Any]
NativeData: TypeAlias = bytes | Arrays | tuple[Callable[[], Iterator[Arrays]], int | None]


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__array__")


def codes_of(strings: Iterable[str]) -> NDArray[np.uint64]:
    """The numbers that the engine computes with in their place."""
    return _native.string_codes([text.encode(errors="replace") for text in strings])


class Codes(np.ndarray[Any, Any]):
    stands_for_strings = True


def as_contiguous(name: str, value: Any) -> object:  # noqa: ANN401
    """The native module's second try at a value whose memory it cannot share. The result has a `dtype`."""
    if hasattr(value, "detach") and hasattr(value, "contiguous"):
        if value.device.type != "cpu":
            raise UserError(f'array "{name}" is on {value.device}. Move it to the CPU.')
        return value.detach().contiguous()
    try:
        is_foreign = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.from_dlpack(value) if is_foreign else np.asarray(value)
    except ValueError:  # Lists of unequal lengths.
        return np.empty(0, object)
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32, order="C")
    if name in ("label_names", "preparation") and array.dtype.kind == "U":
        text = json.dumps(array.tolist()) if name == "label_names" else "".join(map(str, array.flat))
        return np.frombuffer(text.encode(), np.uint8)
    if array.dtype.kind in "UO" and array.size and all(isinstance(item, str) for item in array.flat):
        return codes_of(map(str, array.flat)).reshape(array.shape).view(Codes)
    if array.dtype.kind not in "biuf":
        return np.empty(0, array.dtype)
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def length_of(batches: Any) -> int | None:  # noqa: ANN401
    try:
        return len(batches)
    except (TypeError, NotImplementedError):  # A DataLoader has a __len__ even if its data set has none.
        return None


@dataclass(frozen=True)
class Names:
    """Names the arrays that are given by position."""

    inputs: list[str]
    labels: str

    def batch(self, batch: object) -> Arrays:
        if isinstance(batch, dict | Mapping):
            return dict(batch)
        if is_array(batch):
            batch = (batch,)
        if not isinstance(batch, tuple | list):
            raise TypeError(f"a batch must be a dict, a tuple or an array, not {type(batch).__name__}")
        if len(batch) == 2 and isinstance(batch[0], Mapping):
            return {**batch[0], self.labels: batch[1]}
        if len(batch) == 2 and len(self.inputs) > 1 and isinstance(batch[0], tuple | list) and are_arrays(batch[0]):
            batch = (*batch[0], batch[1])
        if len(batch) - len(self.inputs) not in (0, 1):
            raise UserError(
                f"a batch has {len(batch)} arrays, but needs the model's inputs, {self.inputs}, and then perhaps the "
                "labels. A dict can name them instead."
            )
        return dict(zip([*self.inputs, self.labels], batch, strict=False))

    def data(self, data: object) -> NativeData:
        if isinstance(data, str | os.PathLike):
            return encode(data)
        if isinstance(data, list) and len(self.inputs) == 1 and len(data) > 1 and look_alike(data):
            raise UserError(
                "a list of like arrays could be batches of the input, or the input and its labels. For the former, "
                "give a list of tuples or an iterator; for the latter, a tuple."
            )
        if isinstance(data, Mapping | tuple) or is_array(data) or is_listed_batch(data):
            return self.batch(data)
        if not isinstance(data, Iterable):
            raise TypeError(f"data must be a path, arrays or an iterable of batches, not {type(data).__name__}")
        return lambda: map(self.batch, data), length_of(data)


def are_arrays(values: Sequence[object]) -> bool:
    return len(values) > 0 and all(map(is_array, values))


def look_alike(values: Sequence[Any]) -> bool:
    return are_arrays(values) and len({(str(x.dtype), tuple(x.shape[1:])) for x in values}) == 1


def is_listed_batch(data: object) -> bool:
    """A DataLoader gives each batch as a list, which ends in an array. A list of batches does not."""
    return isinstance(data, list) and len(data) > 0 and is_array(data[-1])
