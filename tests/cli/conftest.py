import pytest
from preparing import Prepare


@pytest.fixture
def prepare(tmp_path, monkeypatch, capsys):
    return Prepare(tmp_path, monkeypatch, capsys)
