"""Trains ONNX models: `Model` on arrays in memory, and a function for each command on files."""

from onnxfit import _native
from onnxfit._commands import operators, rank
from onnxfit._data import Batch, Data
from onnxfit._jobs import evaluate, inspect, merge, plan, predict, run, train
from onnxfit._keywords import TrainOptions
from onnxfit._messages import Error, UserError, Warning
from onnxfit._model import Model
from onnxfit._results import Evaluation, StepReport, TrainResult

__version__: str = _native.version()
__all__ = [
    "Batch",
    "Data",
    "Error",
    "Evaluation",
    "Model",
    "StepReport",
    "TrainOptions",
    "TrainResult",
    "UserError",
    "Warning",
    "evaluate",
    "inspect",
    "merge",
    "operators",
    "plan",
    "predict",
    "rank",
    "run",
    "train",
]
