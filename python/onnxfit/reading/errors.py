"""Faults in what the user gave us."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Iterable
from typing import Any

from onnxfit._messages import UserError as UserError


def quoted(names: Iterable[object], most: int = 8) -> str:
    """`"a", "b", "c"` for a message, cut short when they are many or long."""
    longest = 60
    texts = [" ".join(str(name).splitlines()) for name in names]
    shown = ", ".join(f'"{text[:longest]}{"..." * (len(text) > longest)}"' for text in texts[:most])
    return (shown or "none") + (f" and {len(texts) - most} more" if len(texts) > most else "")


def import_extra(module: str, extra: str, purpose: str) -> Any:  # noqa: ANN401
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs a package that is missing. Run: pip install 'onnxfit[{extra}]'") from error


def is_about_more_than_pytorch(record: logging.LogRecord) -> bool:
    return "PyTorch was not found" not in record.getMessage()


def import_transformers(extra: str, purpose: str) -> Any:  # noqa: ANN401
    # It laments on import that it has no PyTorch, which its preprocessing does not need.
    logging.getLogger("transformers").addFilter(is_about_more_than_pytorch)
    return import_extra("transformers", extra, purpose)
