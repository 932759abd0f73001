import pytest


@pytest.fixture
def skip_plots(monkeypatch):
    """Rendering would take most of the time of a test that writes a report."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path: path.touch())
