"""Opens files and folders as tables."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from .delimited import read_delimited
from .errors import UserError, import_extra, quoted
from .grid import table_of
from .json_tables import read_json_table
from .lines import read_lines, read_start
from .options import AnyPath, Options
from .table import Row, Table, is_blank

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", *JSON_SUFFIXES, *CONLL_SUFFIXES)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def holds_arrays(data: AnyPath) -> bool:
    """Whether it is for the engine as it is. So is a path that cannot be read, which the engine then explains."""
    path = Path(data)
    if (
        path.suffix in (".npz", ".npy", ".safetensors")
        or not os.access(path, os.R_OK)
        or not (path.is_file() or path.is_dir())
    ):
        return path.suffix.lower() not in TABLE_SUFFIXES
    if path.is_dir():
        return False
    if zipfile.is_zipfile(path):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return any(name.endswith(".npy") for name in archive.namelist())
    return read_start(path, 9)[7:] == b"\0{" and read_start(path, 7)[4:] == bytes(3)


def read_parquet(path: Path) -> Table:
    parquet = import_extra("pyarrow.parquet", "tables", f"{path}: reading Parquet")
    rows_at_once = 256

    def rows() -> Iterator[Row]:
        number = 0
        try:
            with parquet.ParquetFile(path, buffer_size=1 << 20) as file:
                yield 0, file.schema_arrow.names
                for batch in file.iter_batches(rows_at_once, use_threads=False):
                    for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                        number += 1
                        if not all(map(is_blank, cells)):
                            yield number, cells
        except (OSError, ValueError) as error:
            raise UserError(f"{path}: the Parquet file is cut short or damaged ({error}). Save it again.") from error

    return Table(path, list(next(rows())[1]), lambda: islice(rows(), 1, None), "row")


def read_workbook(path: Path, options: Options) -> Table:
    openpyxl = import_extra("openpyxl", "tables", f"{path}: reading a workbook")

    def rows() -> Iterator[tuple[int, list[str]]]:
        with path.open("rb") as file:
            try:
                sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            except (OSError, ValueError, LookupError, SyntaxError, zipfile.BadZipFile) as error:
                raise UserError(
                    f"{path}: this is an archive, or a workbook that is damaged. Save it as CSV, or unpack it."
                ) from error
            for sheet in sheets:
                sheet.reset_dimensions()  # Some programs state too few rows.
            filled = {sheet.title: sheet for sheet in sheets if any(map(any, sheet.values))}
            if options.sheet not in filled and (options.sheet or len(filled) > 1):
                raise UserError(f"{path}: its sheets are {quoted(filled)}. Choose one with --sheet.")
            for sheet in [filled[options.sheet]] if options.sheet else filled.values():
                for number, values in enumerate(sheet.values, 1):
                    if any(cells := ["" if value is None else str(value).strip() for value in values]):
                        yield number, cells

    return table_of(path, rows, options, "row")


def looks_like_conll(lines: list[str]) -> bool:
    """A word and its tags on each line, and most tags are of entities."""
    tags = [line.split()[-1] for line in lines if len(line.split()) > 1]
    usual = sum(tag == "O" or tag.startswith(("B-", "I-")) for tag in tags)
    return any(map(str.isspace, lines)) and len(tags) > 1 and usual > 0.9 * len(tags)


def read_conll(path: Path, options: Options) -> Table:
    """The columns "tokens" and "tags", with a list for each sentence. The tag comes last, or is CoNLL-U's UPOS."""
    is_universal = suffix_of(path) == ".conllu"

    def sentences() -> Iterator[Row]:
        first, tokens, tags = 0, list[str](), list[str]()
        for number, line in enumerate(read_lines(path, options.encoding), 1):
            fields = [field.strip() for field in line.strip().split("\t")] if "\t" in line.strip() else line.split()
            is_comment = not tokens and line.startswith("# ") and (is_universal or "=" in line or ":" in line)
            if not line.strip():
                if tokens:
                    yield first, (tokens, tags)
                tokens, tags = [], []
            elif not (is_comment or fields[0] == "-DOCSTART-" or (is_universal and not fields[0].isdigit())):
                if len(fields) < (4 if is_universal else 2):
                    raise UserError(f"{path}, line {number}: {quoted(fields)} has no tag. Give each word one.")
                first = first if tokens else number
                tokens.append(fields[1] if is_universal else fields[0])
                tags.append(fields[3] if is_universal else fields[-1])
        if tokens:
            yield first, (tokens, tags)

    return Table(path, ["tokens", "tags"], sentences)


def open_table(path: Path, options: Options) -> Table:
    """The format is told from the content, where the name leaves it open."""
    start, suffix = read_start(path, 4), suffix_of(path)
    if start == b"PAR1":
        return read_parquet(path)
    if start == b"PK\3\4":
        return read_workbook(path, options)
    lines = list(islice(read_lines(path, options.encoding, 1000), 500))
    if suffix in JSON_SUFFIXES or "".join("".join(lines[:9]).split()).startswith(('{"', '[{"')):
        return read_json_table(path, options)
    is_conll = suffix in CONLL_SUFFIXES or looks_like_conll(lines) or (options.task == "tagging" and suffix == ".txt")
    return read_conll(path, options) if is_conll else read_delimited(path, options)


def read_table(path: Path, options: Options) -> Table:
    table = open_table(path, options)
    if not table.start:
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
