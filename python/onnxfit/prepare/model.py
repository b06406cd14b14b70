"""What a model takes and gives, and the files that came with it."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxfit._commands import inspect

from .errors import UserError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path}: cannot open it: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: this is not valid JSON ({error}). Download it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path}: this is not a JSON object. Download it again.")
    return content


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    shape: tuple[int | None, ...]  # None is a dynamic axis. An unknown rank has no axes.
    facts: dict[str, Any]  # What the model's Signature says of it.

    @staticmethod
    def parse(port: dict[str, str], facts: dict[str, Any]) -> Port:
        axes = [axis for axis in port["shape"][1:-1].split(",") if axis not in ("", "...")]
        return Port(port["name"], port["dtype"], tuple(int(axis) if axis.isdecimal() else None for axis in axes), facts)

    @property
    def role(self) -> str | None:
        role: str | None = self.facts["role"]
        return role

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        """The dtype that `train` computes in, so that it need not convert."""
        return np.dtype("float32" if self.is_float and self.dtype != "float64" else self.dtype)

    def __str__(self) -> str:
        return f'"{self.name}" ({self.dtype}[{",".join(str(size or "?") for size in self.shape)}])'


class Model:
    def __init__(self, path: Path) -> None:
        inspection = inspect(path)
        self.path = path
        signature = inspection["signature"]
        inputs = [Port.parse(port, signature["inputs"][port["name"]]) for port in inspection["inputs"]]
        self.inputs = [port for port in inputs if not port.facts["optional"]]
        self.output = Port.parse(signature["scores"], signature["scores"])
        self.classes: list[int] = signature["classes"]
        self.matrices = [tensor for tensor in inspection["tensors"] if len(tensor["shape"]) == 2]
        for port in self.inputs:
            if port.dtype == "unsupported":
                raise UserError(f'{path}: input "{port.name}" is not a tensor of numbers, so it cannot be trained')
            if port.facts["example_axis"] != 0:
                raise UserError(
                    f"{path}: input {port} has no examples on its first axis. Save the arrays with numpy.savez."
                )
        if not self.inputs:
            raise UserError(f"{path}: the model has no inputs, so there is nothing to prepare")

    def companion(self, name: str) -> Path | None:
        """A file beside the model, or one folder up as on the Hugging Face hub, whose links must not be followed."""
        places = (Path(os.path.normpath(self.path.parent / up / name)) for up in (".", ".."))
        return next((place for place in places if place.is_file()), None)

    def settings(self, name: str) -> dict[str, Any]:
        path = self.companion(name)
        return read_json(path) if path else {}

    @property
    def output_width(self) -> int | None:
        """How many numbers it gives for each example, if it ends like a classifier or a regressor."""
        shape = self.output.shape
        return 1 if len(shape) == 1 else shape[1] if len(shape) == 2 else None
