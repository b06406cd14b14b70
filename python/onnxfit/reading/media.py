"""What images and sound have in common: each example is a file, which is decoded only when it is needed."""

from __future__ import annotations

import io
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from .augmentation import Augmentation
from .errors import UserError
from .examples import rounded_up
from .model import Model
from .table import Rows, Table

Arrays = dict[str, NDArray[Any]]
Result = TypeVar("Result")

IMAGE, SOUND = "image", "audio"  # Also the names of their columns in a folder's table.
SUFFIXES = {
    IMAGE: (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif"),
    SOUND: (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"),
}
SOUND_SIGNATURES = (b"fLaC", b"OggS", b"ID3", b"FORM", b"\xff\xfb", b"\xff\xf3")
FILES_AT_ONCE = 32
MOST_THREADS = 8


def content_of(cell: object) -> object:
    """Parquet files from the Hugging Face hub hold each file's bytes, beside its name."""
    return cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell


def medium_of(cell: object) -> str | None:
    content = content_of(cell)
    if isinstance(content, bytes):
        return SOUND if content.startswith(SOUND_SIGNATURES) or content[8:12] == b"WAVE" else IMAGE
    return next((kind for kind, suffixes in SUFFIXES.items() if str(content).strip().lower().endswith(suffixes)), None)


@contextmanager
def opened(rows: Rows, row: int, column: str, noun: str) -> Iterator[io.BytesIO]:
    """A cell's file. What goes wrong while it is decoded becomes the user's error."""
    table = rows.table
    content = content_of(rows.one(row).cells(column)[0])
    folder = table.path if table.path.is_dir() else table.path.parent
    path = None if isinstance(content, bytes) else folder / str(content).replace("\\", "/")
    try:
        yield io.BytesIO(path.read_bytes() if path else content)  # type: ignore[arg-type]
    except UserError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = getattr(error, "strerror", None) or str(error).split(" <_io.")[0].rstrip(".")
        complaint = f"cannot read the {noun}: {reason}. Replace or remove it."
        raise UserError(f"{path}: {complaint}") if path else rows.fault(row, column, complaint) from error


def decoding_threads() -> ThreadPoolExecutor:
    """At a lower priority they would linger through the step, and hold it up for longer."""
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_THREADS))


def map_rows(work: Callable[[Rows, int], Result], rows: Rows) -> list[Result]:
    with decoding_threads() as threads:
        return list(threads.map(work, [rows] * len(rows), range(len(rows))))


@dataclass(frozen=True)
class Survey:
    """One pass over a column's files, which finds those that are damaged before training does."""

    places: NDArray[np.int64]
    facts: NDArray[np.float64]  # A row of the medium's own for each file.
    checksum: int

    @staticmethod
    def of(table: Table, column: str, noun: str, examine: Callable[[io.BytesIO], Sequence[float]]) -> Survey:
        def look(rows: Rows, row: int) -> tuple[float, ...]:
            with opened(rows, row, column, noun) as file:
                return rows.places[row], zlib.crc32(file.getbuffer()), *examine(file)

        found = np.concatenate([np.array(map_rows(look, rows), float) for rows in table.parts()])
        return Survey(found[:, 0].astype(int), found[:, 2:], zlib.crc32(found[:, 1].tobytes()))

    def at(self, places: Sequence[int]) -> NDArray[np.float64]:
        return self.facts[np.searchsorted(self.places, places)]


@dataclass
class MediaEncoder(ABC):
    kind: ClassVar[str]
    medium: ClassVar[str]
    noun: ClassVar[str]

    columns: list[str]

    @staticmethod
    @abstractmethod
    def examine(file: io.BytesIO) -> Sequence[float]: ...

    @classmethod
    def column_in(cls, table: Table, columns: list[str]) -> str:
        return table.names[0 if table.path.is_dir() else table.index(columns[0], "--features")]

    @classmethod
    def survey(cls, table: Table, columns: list[str]) -> Survey:
        """Of all the file's rows, also if the table has only some."""
        whole, column = table.whole or table, cls.column_in(table, columns)
        if (cls.medium, column) not in whole.findings:
            whole.findings[cls.medium, column] = Survey.of(whole, column, cls.noun, cls.examine)
        survey: Survey = whole.findings[cls.medium, column]
        return survey

    @abstractmethod
    def extents(self, facts: NDArray[np.float64]) -> NDArray[np.float64]:
        """For files with these facts, numbers in proportion to the sizes of their arrays."""

    @abstractmethod
    def load(self, rows: Rows, row: int, model: Model, augmentation: Augmentation | None = None) -> Arrays:
        """One example's inputs."""

    @abstractmethod
    def describe(self) -> str: ...


def stacked(
    examples: Sequence[Arrays], shapes: Mapping[str, tuple[int, ...]] | None = None, *, repeats: bool = False
) -> Arrays:
    """Pads them to these shapes, or else to their largest: with zeros, or each with its own `repeats`."""
    batch = {}
    for name in examples[0]:
        arrays = [example[name] for example in examples]
        shape = shapes[name] if shapes else tuple(np.max([array.shape for array in arrays], 0))
        batch[name] = np.stack(
            [
                x
                if x.shape == shape
                else np.pad(
                    x, [(0, a - b) for a, b in zip(shape, x.shape, strict=True)], "wrap" if repeats else "constant"
                )
                for x in arrays
            ]
        )
    return batch


def rounded_shapes(examples: Sequence[Arrays], largest: Arrays) -> dict[str, tuple[int, ...]]:
    """One of a few that have room for these examples, since each new shape compiles."""
    shapes = {}
    for name, bound in largest.items():
        needed = np.max([example[name].shape for example in examples], 0).astype(int).tolist()
        shapes[name] = tuple(
            max(size, min(rounded_up(size), most)) for size, most in zip(needed, bound.shape, strict=True)
        )
    return shapes
