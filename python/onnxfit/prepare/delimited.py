"""CSV and TSV, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from .columns import USUAL_NAMES
from .errors import UserError, quoted
from .numerals import is_number
from .options import Options
from .table import Table, plain

Row = tuple[int, list[str]]  # The line that it starts on, and its cells.

# Of two that fit equally well, the first wins: commas also occur inside numbers and sentences.
DELIMITERS = "\t;|,"
SAMPLED_ROWS = 200
MOST_TITLE_ROWS = 20


class BadQuotes(Exception):
    """Its argument is the line."""


def split_rows(text: str, delimiter: str, *, has_quotes: bool = True, strict: bool = True) -> Iterator[Row]:
    """The rows that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadQuotes(line) from error


def choose_delimiter(text: str) -> str:
    """The one that splits the most rows into the same number of cells."""

    def agreement(delimiter: str) -> int:
        rows = islice(split_rows(text[:1_000_000], delimiter, strict=False), SAMPLED_ROWS)
        widths = Counter(len(cells) for _, cells in rows)
        most = max((count for width, count in widths.items() if width > 1), default=0)
        return most if most >= widths[1] or widths[1] <= MOST_TITLE_ROWS else 0

    best = max(DELIMITERS, key=agreement)
    return best if agreement(best) > 1 else ","


def filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def find_header(rows: list[Row], options: Options) -> int:
    """The first row that is as full as the data, unless a later one has names that we know."""
    usual = Counter(filled(cells) for _, cells in reversed(rows[:SAMPLED_ROWS])).most_common(1)[0][0]
    # A column of row numbers often has no name.
    least = min(usual, max(2, usual - 1))
    tops = [(i, cells) for i, (_, cells) in enumerate(rows[:MOST_TITLE_ROWS])]
    full = [i for i, cells in tops if filled(cells) >= least or (not cells[0] and filled(cells) == least - 1)]
    asked = [options.text, options.text_pair, *options.labels, *options.features]
    known = USUAL_NAMES | {plain(name) for name in asked if name}
    named = [i for i in full if len(known & {plain(cell) for cell in rows[i][1]}) >= min(2, usual)]
    return (named or full or [0])[0]


def check_header(path: Path, header: Row, body: list[Row]) -> None:
    """Rejects a first row that is an example: it has only numbers, or a value that recurs below it."""
    line, names = header
    is_count = [name for name in names if name][:2] in (["0", "1"], ["1", "2"]) and len(set(names)) == len(names)
    recurs = any(
        name and not name.isdigit() and plain(name) not in USUAL_NAMES and cells[column : column + 1] == [name]
        for column, name in enumerate(names)
        for _, cells in body[:SAMPLED_ROWS]
    )
    if recurs or (any(map(is_number, names)) and not is_count and 2 * sum(map(is_number, names)) >= filled(names)):
        raise UserError(
            f"{path}, line {line}: this looks like an example, not like the names of columns: {quoted(names)}. "
            "Add a header, or give --no-header and name the columns 1, 2, 3 and so on."
        )


def read_rows(path: Path, text: str, delimiter: str) -> list[Row]:
    try:
        return list(split_rows(text, delimiter))
    except BadQuotes as error:
        # Many TSV files have no quoting, so that a quote is a character like any other.
        if delimiter == "\t":
            return list(split_rows(text, delimiter, has_quotes=False))
        raise UserError(
            f"{path}, line {error.args[0]}: a quote that opens a cell does not close it. "
            'Write a quote inside a cell as "", or check whether the file was cut short.'
        ) from error


def read_delimited(path: Path, text: str, options: Options) -> Table:
    delimiter = choose_delimiter(text)
    rows = read_rows(path, text, delimiter)
    if not rows:
        return Table(path, [], [], [])
    if options.no_header:
        names = [str(column + 1) for column in range(len(rows[0][1]))]
    else:
        start = find_header(rows, options)
        line, names = header = rows[start]
        if start > 0:
            options.notice(f"{path}: the header is on line {line}. What stands above it is left out.")
        # Files that were joined repeat their header.
        rows = [row for row in rows[start + 1 :] if row[1] != names]
        check_header(path, header, rows)
    while not names[-1] and not any(cells[len(names) - 1 :] != [""] and cells[len(names) - 1 :] for _, cells in rows):
        names = names[:-1]
    for line, cells in rows:
        if any(cells[len(names) :]):
            raise UserError(
                f"{path}, line {line}: it has {len(cells)} cells, but there are {len(names)} columns, {quoted(names)}. "
                f"Put quotes around a cell that contains {delimiter!r}."
            )
        cells[:] = (cells + [""] * len(names))[: len(names)]
    return Table(path, names, [cells for _, cells in rows], [line for line, _ in rows], delimiter=delimiter)
