"""Turns tables, plain text and folders of images into data files for `onnxfit train`. See docs/data.md."""

from .command import main
from .errors import PrepareError
from .files import Prepared, prepare

__all__ = ["PrepareError", "Prepared", "main", "prepare"]
