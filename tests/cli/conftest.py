import pytest
from capped import cap
from preparing import Prepare


@pytest.fixture
def prepare(tmp_path, monkeypatch, capsys):
    return Prepare(tmp_path, monkeypatch, capsys)


@pytest.fixture
def capped(onnxfit):
    cap(onnxfit)
    return onnxfit
