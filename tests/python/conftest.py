import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import Onnxfit
from models import linear

PACKAGE = Path(__file__).resolve().parents[2] / "build/python"


@pytest.fixture
def command(tmp_path):
    """The command's driver. Here the name `onnxfit` is the package's."""
    return Onnxfit(tmp_path)


@pytest.fixture
def path(command, rng):
    """model.onnx, a linear layer."""
    return command.model_file(linear(rng))


@pytest.fixture
def python(tmp_path):
    """Runs another interpreter that has the package, and returns the finished process."""

    def run(*arguments, launcher=(), status=0):
        environment = os.environ | {"PYTHONPATH": str(PACKAGE)}
        line = [*launcher, sys.executable, *map(str, arguments)]
        done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run
