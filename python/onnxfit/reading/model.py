"""What a model takes and gives."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxfit import _native
from onnxfit._commands import inspect
from onnxfit._options import StrPath, encode

from .errors import UserError, quoted
from .folder import Folder
from .freshness import shows_training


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
    def is_scaled(self) -> bool:
        """By the graph itself."""
        return (self.facts["scale"], self.facts["offset"]) != (1, 0)

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        """The dtype that `train` computes in, so that it need not convert."""
        if self.dtype == "string":
            return np.dtype(np.uint64)
        return np.dtype("float32" if self.is_float and self.dtype != "float64" else self.dtype)

    def __str__(self) -> str:
        return f'"{self.name}" ({self.dtype}[{",".join(str(size or "?") for size in self.shape)}])'


class Model:
    """`path` is the graph that trains, and `folder` has the files that came with it."""

    def __init__(self, path: Path, folder: Folder, plugin: Sequence[StrPath] | None = None) -> None:
        inspection = inspect(path, plugin=plugin)
        self.path, self.folder, self.plugin = path, folder, plugin
        signature = inspection["signature"]
        self.all_inputs = [Port.parse(port, signature["inputs"][port["name"]]) for port in inspection["inputs"]]
        self.inputs = [port for port in self.all_inputs if not port.facts["optional"]]
        self.outputs = [Port.parse(port, signature["outputs"][port["name"]]) for port in inspection["outputs"]]
        self.output = Port.parse(signature["scores"], signature["scores"])
        self.classes: list[str] = signature["class_names"] or list(map(str, signature["classes"]))
        self.metadata: dict[str, str] = inspection["metadata"]
        self.parameters: int = inspection["trainable_parameters"]
        levels = [tensor for tensor in inspection["tensors"] if tensor["bits"]]
        self.is_quantised = bool(levels)
        # Its levels are too far apart for a tuning to reach the next, or cannot train at all.
        self.is_coarse = any(tensor["bits"] < 8 or not tensor["trainable"] for tensor in levels)
        self.matrices = [tensor for tensor in inspection["tensors"] if len(tensor["shape"]) == 2]
        if inspection["unsupported"]:
            raise UserError(f"{path}: onnxfit lacks its operators {quoted(inspection['unsupported'])}")
        for port in self.inputs:
            if port.dtype == "unsupported":
                raise UserError(f'{path}: input "{port.name}" is not a tensor of numbers, so it cannot be trained')
            if port.facts["example_axis"] != 0:
                raise UserError(
                    f"{path}: input {port} has no examples on its first axis. Save the arrays with numpy.savez."
                )
        if not self.inputs:
            raise UserError(f"{path}: the model has no inputs, so there is nothing to prepare")

    @cached_property
    def medium_port(self) -> Port | None:
        """The input that could take an image or a sound."""
        return next((x for x in self.inputs if x.role == "pixels" or (x.role == "values" and x.is_float)), None)

    @cached_property
    def has_learned(self) -> bool:
        """False if its weights look as they would when they were first drawn."""
        if self.is_quantised or "onnxfit.preparation" in self.metadata:
            return True
        return any(shows_training(weight) for weight in _native.read_layers(encode(self.path)).values())

    @property
    def output_width(self) -> int | None:
        """How many numbers it gives for each example, if it ends like a classifier or a regressor."""
        shape = self.output.shape
        return 1 if len(shape) == 1 else shape[1] if len(shape) == 2 else None

    @property
    def finds_spans(self) -> bool:
        """Whether it scores each token as an answer's start, and as its end."""
        return [(len(port.shape), port.facts["token_axis"]) for port in self.outputs[:2]] == [(2, 1)] * 2

    @property
    def has_encoder(self) -> bool:
        return self.folder.encoder is not None or [port.role for port in self.inputs].count("ids") == 2

    def own_names(self, width: int | None) -> list[str]:
        """The classes of a last layer of this width, from the model's graph, metadata or config.json."""
        if self.classes:
            return self.classes
        if names := self.tuned_names:
            return names if width in (len(names), 1) else []
        numbered = self.folder.settings("config.json").get("id2label")
        if not isinstance(numbered, dict) or set(numbered) != {str(i) for i in range(width or 0)}:
            return []
        return [str(numbered[str(i)]) for i in range(len(numbered))]

    @property
    def tuned_names(self) -> list[str]:
        """The classes that onnxfit has trained it on."""
        with suppress(ValueError):
            if isinstance(names := json.loads(self.metadata.get("label_names", "")), list):
                return list(map(str, names))
        return []
