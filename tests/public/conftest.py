import pytest


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """These libraries write logs into the working folder."""
    monkeypatch.chdir(tmp_path)
