"""The .npz file that `prepare` writes. No array is ever in memory whole."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from .errors import UserError
from .examples import Examples, Sequences

VERSION = 1
PART_BYTES = 8 << 20
LEAST_UNPADDED_BYTES = 64 << 20
ACCESS_LIST = "system.posix_acl_access"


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


@contextmanager
def new_entry(archive: zipfile.ZipFile, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Iterator[IO[bytes]]:
    """Without a date, so that equal data gives equal bytes."""
    with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
        np.lib.format.write_array_header_1_0(entry, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        yield entry


class Spool:
    """An array's parts wait in a temporary file, since a zip file takes one entry at a time."""

    def __init__(self, file: IO[bytes], first: NDArray[Any] | Sequences) -> None:
        self.file = file
        self.dtype = np.dtype(first.dtype)
        self.padding = first if isinstance(first, Sequences) else None
        self.row_shape = () if isinstance(first, Sequences) else first.shape[1:]
        self.lengths: list[NDArray[np.int32]] = []
        self.count = 0

    def add(self, part: NDArray[Any] | Sequences) -> None:
        self.count += len(part)
        if isinstance(part, Sequences):
            self.lengths.append(np.fromiter(map(len, part.rows), np.int32))
            part = np.fromiter(chain.from_iterable(part.rows), self.dtype)
        self.file.write(np.ascontiguousarray(part, self.dtype).tobytes())

    def store(self, archive: zipfile.ZipFile, name: str) -> None:
        shape = (
            (self.file.tell() // self.dtype.itemsize,) if self.padding is not None else (self.count, *self.row_shape)
        )
        self.file.seek(0)
        with new_entry(archive, name, self.dtype, shape) as entry:
            shutil.copyfileobj(self.file, entry)

    def store_padded(self, archive: zipfile.ZipFile, name: str, width: int, fill: int) -> None:
        lengths, step = np.concatenate(self.lengths), max(1, PART_BYTES // (width * self.dtype.itemsize))
        self.file.seek(0)
        with new_entry(archive, name, self.dtype, (self.count, width)) as entry:
            for first in range(0, self.count, step):
                is_real = np.arange(width) < lengths[first : first + step, None]
                part = np.full(is_real.shape, fill, self.dtype)
                part[is_real] = np.frombuffer(self.file.read(int(is_real.sum()) * self.dtype.itemsize), self.dtype)
                entry.write(part.data)


def store_arrays(archive: zipfile.ZipFile, spools: dict[str, Spool]) -> dict[str, Any]:
    """Returns the note on the arrays that it has left unpadded. Plain arrays are easier to use elsewhere, so only a
    large file that is mostly padding has any."""
    sequences = {name: (spool, spool.padding) for name, spool in spools.items() if spool.padding is not None}
    widths: dict[str, int] = {}
    for spool, padding in sequences.values():
        longest = padding.width or max(int(part.max(initial=1)) for part in spool.lengths)
        widths[padding.axis] = max(widths.get(padding.axis, 0), longest)
    forms = {name: {"width": widths[padding.axis], "fill": padding.fill} for name, (_, padding) in sequences.items()}
    real = sum(spools[name].file.tell() for name in forms)
    padded = sum(spools[name].count * form["width"] * spools[name].dtype.itemsize for name, form in forms.items())
    keeps_padding = padded < max(LEAST_UNPADDED_BYTES, 3 * real)
    for name, spool in spools.items():
        if name not in forms:
            spool.store(archive, name)
        elif keeps_padding:
            spool.store_padded(archive, name, **forms[name])
        else:
            spool.store(archive, f"{name}.values")
            with new_entry(archive, f"{name}.lengths", np.dtype(np.int32), (spool.count,)) as entry:
                entry.write(np.concatenate(spool.lengths).data)
    return {} if keeps_padding else {"version": 1, "arrays": forms}


def preparation_of(notes: dict[str, Any]) -> str:
    return json.dumps({"version": VERSION, **notes})


def write_archive(
    path: Path, parts: Iterable[Examples], label_names: Sequence[str], preparation: dict[str, Any]
) -> int:
    """Without compression, so that `train` can stream it. Returns the number of examples."""
    notes = {"preparation": np.array(preparation_of(preparation))}
    if label_names:
        notes["label_names"] = np.array(label_names)
    with ExitStack() as stack:
        spools: dict[str, Spool] = {}
        for part in parts:
            for name, array in part.items():
                if name not in spools:
                    spools[name] = Spool(stack.enter_context(tempfile.TemporaryFile(dir=path.parent)), array)
                spools[name].add(array)
        archive = stack.enter_context(zipfile.ZipFile(path, "w"))
        if forms := store_arrays(archive, spools):
            notes["unpadded"] = np.array(json.dumps(forms))
        for name, note in notes.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as entry:
                np.save(entry, note)
    return next(iter(spools.values())).count


def count_examples(path: Path) -> int:
    """Of a file that `write_archive` wrote."""
    read_notes(path)
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if not name.endswith(".values.npy"))
        with archive.open(name) as entry:
            np.lib.format.read_magic(entry)
            return int(np.lib.format.read_array_header_1_0(entry)[0][0])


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
        raise UserError(f"{path}: this needs an .npz file that `onnxfit prepare` wrote") from error
    if version != VERSION:
        raise UserError(f"{path}: it has format {version}, and this onnxfit reads {VERSION}. Upgrade onnxfit.")
    return names, preparation
