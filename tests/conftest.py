import numpy as np
import pytest
from harness import Onnxfit


@pytest.fixture
def onnxfit(tmp_path):
    return Onnxfit(tmp_path)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
