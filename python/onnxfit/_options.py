"""From keywords to a command line, so that one table declares, reads and checks the options of both."""

from __future__ import annotations

import difflib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from onnxfit import _native

StrPath: TypeAlias = str | os.PathLike[str]


class Option(NamedTuple):
    flag: str
    placeholder: str  # Empty if it takes no value.
    is_repeatable: bool


@functools.cache
def options_of(command: str) -> dict[str, Option]:
    """By keyword."""
    options = [Option(*fields) for fields in _native.options_of(command)]
    return {option.flag[2:].replace("-", "_"): option for option in options if option.flag != "--json"}


def encode(text: StrPath) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError(f"{text!r} contains a null character")
    return encoded


def words_for(name: str, option: Option, value: object) -> Iterator[str]:
    if not option.placeholder:
        if value not in (True, False):
            raise TypeError(f"`{name}` must be True or False, not {value!r}")
        yield from [option.flag] if value else []
        return
    if isinstance(value, bool | bytes | Mapping):
        raise TypeError(f"`{name}` cannot be {value!r}")
    is_list = isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
    texts = [text_of(item) for item in value] if is_list else [text_of(value)]  # type: ignore[attr-defined]
    if option.is_repeatable and "" in texts:
        raise ValueError(f"`{name}` cannot be an empty string")
    for text in texts if option.is_repeatable else [",".join(texts)]:
        yield from [f"{option.flag}={text}"] if text else []


def text_of(value: object) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def command_line(command: str, model: StrPath, keywords: Mapping[str, object]) -> list[bytes]:
    """None stands for an option's default."""
    options = options_of(command)
    words = [command]
    for name, value in keywords.items():
        if name not in options:
            guesses = difflib.get_close_matches(name, options, n=1)
            raise TypeError(f"there is no option `{name}`" + "".join(f". Did you mean `{x}`?" for x in guesses))
        if value is not None:
            words += words_for(name, options[name], value)
    return [*map(encode, words), b"--", encode(model)]
