"""Hands keywords to the library, whose table of options reads and checks them."""

from __future__ import annotations

import difflib
import functools
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from onnxfit import _native

StrPath: TypeAlias = str | os.PathLike[str]
Keywords: TypeAlias = dict[str, bytes | list[bytes]]


class Option(NamedTuple):
    flag: str
    placeholder: str  # Empty if it takes no value.
    is_repeatable: bool
    annotation: str
    heading: str
    help: str
    on_resume: str
    is_required: bool


@functools.cache
def options_of(command: str) -> dict[str, Option]:
    """By keyword."""
    options = [Option(*fields) for fields in _native.options_of(command)]
    return {option.flag[2:].replace("-", "_"): option for option in options}


def encode(text: StrPath) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError(f"{text!r} contains a null character")
    return encoded


def texts_for(name: str, option: Option, value: object) -> list[str]:
    if not option.placeholder:
        if value not in (True, False):
            raise TypeError(f"`{name}` must be True or False, not {value!r}")
        return ["true" if value else "false"]
    if isinstance(value, bool | bytes | Mapping):
        raise TypeError(f"`{name}` cannot be {value!r}")
    is_list = isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
    texts = [text_of(item) for item in value] if is_list else [text_of(value)]  # type: ignore[attr-defined]
    if option.is_repeatable and "" in texts:
        raise ValueError(f"`{name}` cannot be an empty string")
    return [text for text in (texts if option.is_repeatable else [",".join(texts)]) if text]


def text_of(value: object) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def as_flags(keywords: Mapping[str, object]) -> list[str]:
    """Those of `train`, as the command takes them."""
    words = []
    for name, value in keywords.items():
        option = options_of("train")[name]
        if not option.placeholder:
            words += [option.flag] if value else []
        elif value is not None:
            words += [word for text in texts_for(name, option, value) for word in (option.flag, text)]
    return words


def for_native(command: str, model: StrPath, keywords: Mapping[str, object]) -> Keywords:
    """None stands for an option's default."""
    options = options_of(command)
    native: Keywords = {"model": encode(model)}
    for name, value in keywords.items():
        if name not in options:
            guesses = difflib.get_close_matches(name, options, n=1)
            raise TypeError(f"there is no option `{name}`" + "".join(f". Did you mean `{x}`?" for x in guesses))
        if value is not None:
            native[name] = [encode(text) for text in texts_for(name, options[name], value)]
    return native
