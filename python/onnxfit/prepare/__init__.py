"""Turns tables, plain text and folders of images into data files for `onnxfit train`. See docs/data.md."""

from .command import main
from .errors import UserError
from .files import Prepared, prepare

__all__ = ["Prepared", "UserError", "main", "prepare"]
