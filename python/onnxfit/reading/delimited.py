"""CSV and TSV, as people and spreadsheets save them. Python's reader does the parsing, since it tells the lines."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from .errors import UserError
from .grid import MOST_TITLE_ROWS, SAMPLED_ROWS, Row, table_of
from .lines import read_lines
from .options import Options
from .table import Table

# Of two that fit equally well, the first wins: commas also occur inside numbers and sentences.
DELIMITERS = "\t;|,"
LONGEST_CELL = 1 << 30


class BadQuotes(UserError):
    pass


def split_rows(
    path: Path, lines: Iterable[str], delimiter: str, *, has_quotes: bool = True, strict: bool = True
) -> Iterator[Row]:
    """The rows that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    spaced_end = re.compile(rf'(?<!")((?:"")*") +(?=[{delimiter}]|$)')
    reader = csv.reader(
        (spaced_end.sub(r"\1", line) if has_quotes and '" ' in line else line for line in lines),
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
        raise BadQuotes(
            f"{path}, line {line}: a quote that opens a cell does not close it. "
            'Write a quote inside a cell as "", or check whether the file was cut short.'
        ) from error


def choose_delimiter(path: Path, start: list[str]) -> str:
    """The one that splits the most rows into the same number of cells."""

    def agreement(delimiter: str) -> int:
        rows = islice(split_rows(path, start, delimiter, strict=False), SAMPLED_ROWS)
        widths = Counter(len(cells) for _, cells in rows)
        most = max((count for width, count in widths.items() if width > 1), default=0)
        return most if most >= widths[1] or widths[1] <= MOST_TITLE_ROWS else 0

    best = max(DELIMITERS, key=agreement)
    return best if agreement(best) > 1 else ","


def quotes_cells(path: Path, lines: Callable[[], Iterable[str]]) -> bool:
    """Many TSV files have no quoting. Their quotes then do not pair up, or do so across lines that are whole rows."""
    widths = Counter(line.count("\t") for line in lines() if line.strip())
    try:
        spans_lines = [any("\n" in cell for cell in cells) for _, cells in split_rows(path, lines(), "\t")]
    except BadQuotes:
        return False
    return not any(spans_lines) or len(widths) > 1


def read_delimited(path: Path, options: Options) -> Table:
    lines = partial(read_lines, path, options.encoding)
    start = list(islice(lines(), 5 * SAMPLED_ROWS))
    delimiter = choose_delimiter(path, start)
    # A quote that opens no cell of its own may have hidden the tabs.
    if delimiter == "," and len(start) > 1 and all("\t" in line for line in start if line.strip()):
        delimiter = "\t"
    has_quotes = delimiter != "\t" or quotes_cells(path, lines)
    return table_of(
        path, lambda: split_rows(path, lines(), delimiter, has_quotes=has_quotes), options, "line", delimiter
    )
