"""From the cells of a CSV file or a worksheet to a table: where its header is, and what its rows are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from .columns import USUAL_NAMES
from .errors import UserError, quoted
from .numerals import is_number
from .options import Options
from .table import Table, plain

Row = tuple[int, list[str]]  # The line that it starts on, and its cells.

SAMPLED_ROWS = 200
MOST_TITLE_ROWS = 20


def filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def find_header(rows: list[Row], options: Options) -> int:
    """The first row that is as full as the data, unless a later one has names that we know."""
    usual = Counter(filled(cells) for _, cells in reversed(rows)).most_common(1)[0][0]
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
        for _, cells in body
    )
    if recurs or (any(map(is_number, names)) and not is_count and 2 * sum(map(is_number, names)) >= filled(names)):
        raise UserError(
            f"{path}, line {line}: this looks like an example, not like the names of columns: {quoted(names)}. "
            "Add a header, or give --no-header and name the columns 1, 2, 3 and so on."
        )


def table_of(path: Path, read: Callable[[], Iterable[Row]], options: Options, unit: str, delimiter: str = "") -> Table:
    """`read` gives the rows that are not blank."""
    start = list(islice(read(), SAMPLED_ROWS))
    if not start:
        return Table(path, [], list)
    skipped, header = 0, []
    if options.no_header:
        names = [str(column + 1) for column in range(len(start[0][1]))]
    else:
        skipped = find_header(start, options)
        line, names = start[skipped]
        header = names
        if skipped > 0:
            options.notice(f"{path}: the header is on {unit} {line}. What stands above it is left out.")
        check_header(path, start[skipped], [row for row in start[skipped + 1 :] if row[1] != header])
    while not names[-1] and not any(any(cells[len(names) - 1 : len(names)]) for _, cells in start[skipped:]):
        names = names[:-1]
    width = len(names)

    def rows() -> Iterator[Row]:
        for line, cells in islice(read(), skipped, None):
            if cells == header:  # Files that were joined repeat it.
                continue
            if len(cells) > width and any(cells[width:]):
                cure = f"Put quotes around a cell that contains {delimiter!r}." if delimiter else "Name the others."
                raise UserError(
                    f"{path}, {unit} {line}: it has {len(cells)} cells, but there are {width} columns, "
                    f"{quoted(names)}. {cure}"
                )
            yield line, cells if len(cells) == width else (cells + [""] * width)[:width]

    return Table(path, names, rows, unit, delimiter)
