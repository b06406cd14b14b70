"""The .npz file that `prepare` writes, a part of an array at a time."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import UserError

VERSION = 1
PART_BYTES = 8 << 20
LEAST_UNPADDED_BYTES = 64 << 20
ACCESS_LIST = "system.posix_acl_access"


@dataclass(frozen=True)
class LazyArray:
    """An array that need never be in memory whole."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    rows: Callable[[slice], NDArray[Any]]
    unpadded: tuple[Sequence[NDArray[Any]], int] | None = None  # If it is padded: its rows, and what fills them up.

    @staticmethod
    def of(array: NDArray[Any]) -> LazyArray:
        return LazyArray(array.shape, array.dtype, array.__getitem__)

    def parts(self) -> Iterator[NDArray[Any]]:
        count = max(1, PART_BYTES // (self.dtype.itemsize * int(np.prod(self.shape[1:]))))
        for first in range(0, self.shape[0], count):
            yield np.ascontiguousarray(self.rows(slice(first, first + count)), self.dtype)


Arrays = dict[str, LazyArray]


def copy_permissions(old: Path, new: Path) -> None:
    """As far as this user and the file system allow. Another group gets only what everyone had."""
    status = old.stat()
    for owner in (-1, status.st_uid):
        with suppress(OSError):
            os.chown(new, owner, status.st_gid)
    with suppress(OSError):
        os.setxattr(new, ACCESS_LIST, os.getxattr(old, ACCESS_LIST))
    allowed = 0o777 if new.stat().st_gid == status.st_gid else 0o707 | (status.st_mode & 0o7) << 3
    with suppress(OSError):
        new.chmod(status.st_mode & allowed)


@contextmanager
def partial_file(path: Path) -> Iterator[Path]:
    """A place to write to, which becomes `path` if all goes well."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        partial.touch(0o600 if path.is_file() else 0o666)
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror}. Choose a folder that exists and that you may write to."
        ) from error
    try:
        yield partial
        if path.is_file():
            copy_permissions(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def without_padding(arrays: Arrays) -> tuple[Arrays, dict[str, Any]]:
    """The arrays to store, and the note from which `train` restores them. Plain arrays are easier to use elsewhere, so
    only a large file that is mostly padding changes."""
    ragged = {name: array.unpadded for name, array in arrays.items() if array.unpadded}
    real = sum(len(row) * arrays[name].dtype.itemsize for name, (rows, _) in ragged.items() for row in rows)
    padded = sum(int(np.prod(arrays[name].shape)) * arrays[name].dtype.itemsize for name in ragged)
    if padded < max(LEAST_UNPADDED_BYTES, 3 * real):
        return arrays, {}
    stored = {name: array for name, array in arrays.items() if name not in ragged}
    for name, (rows, _) in ragged.items():
        stored[f"{name}.values"] = LazyArray.of(np.concatenate(rows).astype(arrays[name].dtype))
        stored[f"{name}.lengths"] = LazyArray.of(np.array([len(row) for row in rows], np.int32))
    forms = {name: {"width": arrays[name].shape[1], "fill": int(fill)} for name, (_, fill) in ragged.items()}
    return stored, {"version": 1, "arrays": forms}


def write_archive(path: Path, arrays: Arrays, label_names: Sequence[str], preparation: dict[str, Any]) -> None:
    """Without compression, so that `train` can stream it, and without dates, so that equal data gives equal bytes."""
    notes = {"preparation": np.array(json.dumps({"version": VERSION, **preparation}))}
    if label_names:
        notes["label_names"] = np.array(label_names)
    arrays, forms = without_padding(arrays)
    if forms:
        notes["unpadded"] = np.array(json.dumps(forms))
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(entry, header)
                for part in array.parts():
                    entry.write(part.data)
        for name, note in notes.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as entry:
                np.save(entry, note)


def read_notes(path: Path) -> tuple[list[str], dict[str, Any]]:
    """The label names and the preparation that `write_archive` was given."""
    try:
        with path.open("rb") as file:
            archive = np.load(file)
            preparation = json.loads(str(archive["preparation"]))
            names = archive["label_names"].tolist() if "label_names" in archive else []
            version = preparation.pop("version")
    except OSError as error:
        raise UserError(f"{path}: cannot open it: {error.strerror}. Check the path.") from error
    except (ValueError, LookupError, EOFError, AttributeError, TypeError, RecursionError, zipfile.BadZipFile) as error:
        raise UserError(f"{path}: --like needs an .npz file that `onnxfit prepare` wrote") from error
    if version != VERSION:
        raise UserError(f"{path}: it has format {version}, and this onnxfit reads {VERSION}. Upgrade onnxfit.")
    return names, preparation
