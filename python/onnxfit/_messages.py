"""The library's errors, warnings and notices."""

import inspect
import logging
import sys
import traceback
import warnings

from onnxfit import _native


def printable(text: str) -> str:
    """With its control codes spelt out, so that names from a file cannot steer a terminal."""
    return _native.printable(text.encode(errors="backslashreplace"))


class Error(RuntimeError):
    """Anything that onnxfit could not do."""

    __module__ = "onnxfit"

    def __str__(self) -> str:
        return printable(super().__str__())


class UserError(Error, ValueError):
    """A fault in the options, the model or the data. The message names the place and the cure."""

    __module__ = "onnxfit"


class Warning(UserWarning):
    """The result may not be the one that was meant, or there is something to do."""

    __module__ = "onnxfit"


def notice(message: str) -> None:
    logging.getLogger("onnxfit").info("%s", printable(message))


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    """Points at the line that called into the package."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    level = next((level for level, name in enumerate(modules, 1) if not name.startswith("onnxfit.")), 1)
    warnings.warn(printable(message), Warning, stacklevel=level)
