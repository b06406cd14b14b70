"""The library's errors and notices, in Python's words."""

import logging
import re

from onnxfit._options import options_of


class Error(RuntimeError):
    """Anything that onnxfit could not do."""

    __module__ = "onnxfit"


class UserError(Error, ValueError):
    """A fault in the options, the model or the data. The message names the place and the cure."""

    __module__ = "onnxfit"


def with_keywords(message: str) -> str:
    """Spells the flags in a message as keywords."""
    keywords = {option.flag: name for command in ("train", "run") for name, option in options_of(command).items()}
    message = re.sub(r" See `onnxfit \w+ --help`\.$", "", message)
    return re.sub(r"(?<![^\s(])--[a-z0-9-]+", lambda m: f"`{keywords[m[0]]}`" if m[0] in keywords else m[0], message)


def notice(message: str) -> None:
    logging.getLogger("onnxfit").info("%s", with_keywords(message))
