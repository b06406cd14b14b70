import zlib

import numpy as np
import pytest
from harness import Onnxfit


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, metavar="N", help="run a fixed sample of the tests")


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if zlib.crc32(item.name.encode()) % config.getoption("one_in") == 0]


@pytest.fixture
def onnxfit(tmp_path):
    return Onnxfit(tmp_path)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
