"""Reads files and folders into tables."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from .delimited import read_delimited
from .errors import UserError, import_extra, quoted
from .options import Options
from .table import Table, is_blank

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif")


def read_start(path: Path, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise UserError(f"{path}: cannot open it: {error.strerror}. Check the path.") from error


def read_text(path: Path, encoding: str | None) -> str:
    """With \\n for every kind of line break."""
    raw = read_start(path)
    if raw.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise UserError(f"{path}: this is a workbook or an archive. Save it as CSV, or unpack it.")
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), encoding or json.detect_encoding(raw)).read()
    except LookupError as error:
        raise UserError(f'--encoding: there is no encoding "{encoding}". Examples are cp1252 and utf-16.') from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: this is not {error.encoding.upper()} text. Save the file as UTF-8, or name its "
            "encoding, as in --encoding cp1252."
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(
            f"{path}, line {line}: it has a NUL character. Remove that, or give a CSV, TSV, JSON Lines, Parquet or "
            "text file."
        )
    return text.removeprefix("\ufeff").removesuffix("\x1a")


def tidy(cell: object) -> object:
    return cell.strip() if isinstance(cell, str) else cell


def read_json_records(path: Path, text: str) -> Table:
    """One object after another, as in JSON Lines, or one list of them."""
    records: list[Any] = []
    places = []
    decoder, at, line = json.JSONDecoder(), 0, 1
    while True:
        start = at
        while at < len(text) and text[at].isspace():
            at += 1
        if at == len(text):
            break
        places.append(line + text.count("\n", start, at))
        try:
            record, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {places[-1]}: this is not valid JSON: {error}. Correct it.") from error
        records.append(record)
        line += text.count("\n", start, at)
    unit = "line"
    if len(records) == 1 and isinstance(records[0], list):
        records, places, unit = records[0], list(range(1, len(records[0]) + 1)), "record"
    for place, record in zip(places, records, strict=True):
        if not isinstance(record, dict):
            raise UserError(f'{path}, {unit} {place}: this is not an object, such as {{"text": ..., "label": ...}}')
    names = list(dict.fromkeys(name for record in records for name in record))
    return Table(path, names, [[tidy(record.get(name)) for name in names] for record in records], places, unit)


def read_parquet(path: Path) -> Table:
    parquet = import_extra("pyarrow.parquet", "tables", f"{path}: reading Parquet")
    try:
        table = parquet.ParquetFile(path).read()
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: the Parquet file is cut short or damaged ({error}). Save it again.") from error
    rows = zip(*(map(tidy, column.to_pylist()) for column in table.columns), strict=True)
    return Table(path, table.column_names, list(rows), list(range(1, table.num_rows + 1)), "row")


def read_table(path: Path, options: Options) -> Table:
    """The format is told from the content."""
    if read_start(path, 4) == b"PAR1":
        table = read_parquet(path)
    else:
        text = read_text(path, options.encoding)
        start = "".join(text[:1000].split())
        is_json = start.startswith(('{"', '[{"')) or path.suffix.lower() in (".json", ".jsonl", ".ndjson")
        table = read_json_records(path, text) if is_json else read_delimited(path, text, options)
    table = table.take([i for i, row in enumerate(table.rows) if not all(map(is_blank, row))])
    if not table.rows:
        raise UserError(f"{path}: there are no examples. A table needs the names of its columns, and then rows.")
    return table


def files_under(folder: Path, suffixes: Collection[str], options: Options) -> list[Path]:
    """In order, and without those that systems hide among the user's."""

    def is_shown(name: str) -> bool:
        return not name.startswith(".") and name.casefold() not in ("__macosx", "thumbs.db", "desktop.ini")

    def complain(error: OSError) -> None:
        raise UserError(f"{error.filename}: cannot open it: {error.strerror}") from error

    files = []
    for parent, folders, names in os.walk(folder, onerror=complain, followlinks=True):
        folders[:] = filter(is_shown, folders)
        files += [Path(parent, name) for name in names if is_shown(name)]
    if others := [file.relative_to(folder) for file in sorted(files) if file.suffix.lower() not in suffixes]:
        options.notice(f"{folder}: these files are of another kind, and are left out: {quoted(others)}.")
    files = sorted(file for file in files if file.suffix.lower() in suffixes)
    if not files:
        raise UserError(f"{folder}: it has no files that end in {', '.join(suffixes)}")
    return files


def read_image_folder(folder: Path, options: Options) -> Table:
    """The columns "image" and, if the images are in a folder for each class, "label"."""
    files = [file.relative_to(folder) for file in files_under(folder, IMAGE_SUFFIXES, options)]
    places = list(range(1, len(files) + 1))
    loose = [file for file in files if len(file.parts) == 1]
    if len(loose) == len(files):
        return Table(folder, ["image"], [[str(file)] for file in files], places, "image")
    if loose:
        raise UserError(f"{folder}: these images are in no class's folder: {quoted(loose)}. Move them into one.")
    if split := next((f.parts[0] for f in files if f.parts[0].casefold() == "train" and len(f.parts) > 2), None):
        raise UserError(f"{folder}: its folders are splits, not classes. Give --data {folder / split}.")
    return Table(folder, ["image", "label"], [[str(file), file.parts[0]] for file in files], places, "image")


def read_documents(path: Path, options: Options) -> list[str]:
    """A text file, or each of a folder's."""
    files = files_under(path, (".txt", ".md"), options) if path.is_dir() else [path]
    return [read_text(file, options.encoding) for file in files]
