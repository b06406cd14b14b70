"""Runs the command under caps on memory, processor time and stack, for files that try to pass them."""

from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import BINARY, Refused
from onnx import numpy_helper

X = {"x": np.ones((2, 4), np.float32)}
OPSETS = 'opset_import: ["": 21, "local": 1, "com.microsoft": 1]'


@cache
def is_sanitised():
    return b"__asan_init" in Path(BINARY).read_bytes()


def cap(onnxfit, megabytes=600, seconds=10):
    """A command that passes a cap ends with a signal or status 1, which fails the test."""
    memory = [f"--as={megabytes << 20}", f"--stack={512 << 10}"]
    # AddressSanitizer reserves terabytes of addresses, and is slower.
    limits = [f"--cpu={20 * seconds}"] if is_sanitised() else [f"--cpu={seconds}", *memory]
    onnxfit.launcher = ["env", "OMP_NUM_THREADS=1", "prlimit", "--core=0", *limits]


def refusal(onnxfit, model, arrays=X, command="run", **options):
    with pytest.raises(Refused) as caught:
        getattr(onnxfit, command)(model, arrays, threads=1, **options)
    return str(caught.value)


def parse(body, functions=(), inputs="float[n, 4] x", **stored):
    """A model from "x" to "y" in ONNX's text form. The keywords are its initializers."""
    text = f"<ir_version: 10, {OPSETS}> test ({inputs}) => (float[] y) {{ {body} }}"
    model = onnx.parser.parse_model(text + "".join(f'<domain: "local", {OPSETS}> {each}' for each in functions))
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in stored.items())
    return model
