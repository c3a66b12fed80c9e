import pytest


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """The default store of each test, and of the programs that it starts."""
    monkeypatch.setenv("TILESCOPE_STORE", str(tmp_path / "samples.sqlite"))
    return tmp_path / "samples.sqlite"
