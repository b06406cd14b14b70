import pytest
from capped import cap
from preparing import Prepare
from tasking import Command


@pytest.fixture
def prepare(tmp_path, monkeypatch, capsys):
    return Prepare(tmp_path, monkeypatch, capsys)


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    return Command(capfd)


@pytest.fixture
def capped(onnxfit):
    cap(onnxfit)
    return onnxfit
