"""The library's errors and notices."""

import logging


class Error(RuntimeError):
    """Anything that onnxfit could not do."""

    __module__ = "onnxfit"


class UserError(Error, ValueError):
    """A fault in the options, the model or the data. The message names the place and the cure."""

    __module__ = "onnxfit"


def notice(message: str) -> None:
    logging.getLogger("onnxfit").info("%s", message)
