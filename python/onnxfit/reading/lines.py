"""The lines of a text file."""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .errors import UserError

UNREADABLE = re.compile("[\0\udc80-\udcff]")


def open_bytes(path: Path) -> IO[bytes] | gzip.GzipFile:
    try:
        return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")
    except OSError as error:
        raise UserError(f"{path}: cannot open it: {error.strerror}. Check the path.") from error


def read_start(path: Path, count: int) -> bytes:
    with open_bytes(path) as file:
        try:
            return file.read(count)
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"{path}: it is cut short or damaged ({error}). Save it again.") from error


def read_lines(path: Path, encoding: str | None, longest: int = -1) -> Iterator[str]:
    """Each ends in \\n, whichever line break the file has. One of more than `longest` characters comes in pieces."""
    start = read_start(path, 4)
    if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise UserError(
            f"{path}: this is an archive, or a workbook of another form than xlsx. Save it as CSV, or unpack it."
        )
    encoding = encoding or json.detect_encoding(start)
    number = 1
    try:
        with open_bytes(path) as raw, io.TextIOWrapper(raw, encoding, "surrogateescape") as file:
            while line := file.readline(longest):
                if fault := UNREADABLE.search(line):
                    if fault[0] != "\0":
                        raise UnicodeError
                    raise UserError(f"{path}, line {number}: it has a NUL character. Remove that, or give a text file.")
                yield (line.removeprefix("\ufeff") if number == 1 else line).removesuffix("\x1a")
                number += line.endswith("\n")
    except LookupError as error:
        raise UserError(f'--encoding: there is no encoding "{encoding}". Examples are cp1252 and utf-16.') from error
    except UnicodeError as error:
        raise UserError(
            f"{path}, line {number}: this is not {encoding.upper().removesuffix('-SIG')} text. "
            "Save the file as UTF-8, or name its "
            "encoding, as in --encoding cp1252."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path}, line {number}: the file is cut short or damaged ({error}). Save it again.") from error
