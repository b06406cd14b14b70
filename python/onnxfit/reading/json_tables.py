"""Tables in JSON: objects one after another or in a list, the other forms that pandas writes, and SQuAD's."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from .errors import UserError
from .lines import read_lines
from .options import Options
from .table import Row, Table, is_blank

Records = Iterable[tuple[int, Any]]  # Each with its place.

BETWEEN_VALUES = re.compile(r"[\s,]*")
PIECE = 1 << 16


def read_values(path: Path, options: Options) -> Iterator[tuple[int, Any]]:
    """The file's values with their lines, or those of the list that it is. Only one at a time is in memory."""
    pieces = read_lines(path, options.encoding, PIECE)
    decoder, text, at, line = json.JSONDecoder(), "", 0, 1
    is_list: bool | None = None

    def read_more() -> bool:
        nonlocal text, at
        more, wanted = [], max(PIECE, len(text) - at)
        for piece in pieces:
            more.append(piece)
            if (wanted := wanted - len(piece)) <= 0:
                break
        text, at = text[at:] + "".join(more), 0
        return bool(more)

    while at < len(text) or read_more():
        start, at = at, BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", start, at)
        if at == len(text):
            continue
        if is_list is None and (is_list := text[at] == "["):
            at += 1
        elif is_list and text[at] == "]":
            is_list, at = False, at + 1
        else:
            try:
                value, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                # No value goes on over a line break that follows its fault.
                if "\n" not in text[getattr(error, "pos", at) :] and read_more():
                    continue
                fault = getattr(error, "msg", "it nests too deeply")
                raise UserError(f"{path}, line {line}: this is not valid JSON: {fault}. Correct it.") from error
            yield line, value
            line, at = line + text.count("\n", at, end), end
    if is_list:
        raise UserError(f"{path}, line {line}: the list does not end. Check whether the file was cut short.")


def questions_in(articles: list[Any]) -> Iterator[dict[str, Any]]:
    for article in articles:
        for paragraph in article["paragraphs"]:
            for entry in paragraph["qas"]:
                yield {"question": entry["question"], "context": paragraph["context"], "answers": entry["answers"]}


def records_in(whole: dict[str, Any], is_one_record: bool) -> list[Any] | None:
    """The rows of a file that is one object, or None if the object is itself the only row."""
    values = list(whole.values())
    lists = [value for value in values if isinstance(value, list)]
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        return [dict(zip(whole["columns"], row, strict=True)) for row in whole["data"]]
    if len(lists) == 1 and lists[0] and isinstance(first := lists[0][0], dict) and not {"role", "from"} & set(first):
        if "paragraphs" in first:
            return list(questions_in(lists[0]))
        if "data" in whole or not is_one_record:
            return lists[0]
    if is_one_record:
        return None
    if values and len(lists) == len(values):
        return [dict(zip(whole, row, strict=True)) for row in zip(*lists, strict=True)]
    if values and all(isinstance(value, dict) for value in values):
        # pandas numbers the rows, on the inside by default.
        if all(map(str.isdigit, whole)) and not all(key.isdigit() for key in values[0]):
            return values
        rows = dict.fromkeys(key for column in values for key in column)
        return [{name: column.get(row) for name, column in whole.items()} for row in rows]
    return None


def table_of(path: Path, read: Callable[[], Records], unit: str) -> Table:
    names: dict[str, None] = {}
    for place, record in read():
        if not isinstance(record, dict):
            raise UserError(f'{path}, {unit} {place}: this is not an object, such as {{"text": ..., "label": ...}}')
        names.update(dict.fromkeys(record))

    def rows() -> Iterator[Row]:
        for place, record in read():
            if not all(map(is_blank, cells := [record.get(name) for name in names])):
                yield place, cells

    return Table(path, list(map(str, names)), rows, unit)


def read_json_table(path: Path, options: Options) -> Table:
    start = list(islice(read_values(path, options), 2))
    if len(start) == 1 and isinstance(start[0][1], dict):
        try:
            records = records_in(start[0][1], is_one_record=bool({".jsonl", ".ndjson"} & set(path.suffixes)))
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(
                f"{path}: its columns differ in length, or lack a key ({error}). Save a list of records."
            ) from error
        if records is not None:
            return table_of(path, lambda: enumerate(records, 1), "record")
    if start and all(isinstance(value, list) for _, value in start):
        # Rows without names, as `orient="values"` gives them.
        def numbered() -> Records:
            for number, (_, row) in enumerate(read_values(path, options), 1):
                yield number, dict(enumerate(row, 1)) if isinstance(row, list) else row

        return table_of(path, numbered, "record")
    if len(start) == 2 and start[0][0] == start[1][0]:
        return table_of(path, lambda: enumerate((value for _, value in read_values(path, options)), 1), "record")
    return table_of(path, lambda: read_values(path, options), "line")
