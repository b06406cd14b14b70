"""The machine that these tests see: a GPU, or the stand-ins of mock/ that `./dev test cuda` puts in its place."""

import os
import subprocess
from pathlib import Path

import pytest

MOCKS = Path(__file__).resolve().parents[2] / "build/mock"
IS_MOCKED = str(MOCKS) in os.environ.get("LD_LIBRARY_PATH", "")

needs_mocks = pytest.mark.skipif(not IS_MOCKED, reason="it looks into the stand-ins")


def need_gpus(count):
    if not IS_MOCKED and len(subprocess.check_output(["nvidia-smi", "--list-gpus"]).splitlines()) < count:
        pytest.skip(f"it needs {count} GPUs")


def library_path(*mocks):
    """These stand-ins, and the real libraries for the rest."""
    return ":".join(str(MOCKS / name) for name in mocks)
