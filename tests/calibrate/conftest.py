import pytest

from calibrate import load
from calibrate.refine import selection
from calibrate.summary import advice


@pytest.fixture(autouse=True)
def one_worker(monkeypatch):
    """For these tiny models, the forks are most of the cost."""
    monkeypatch.setattr(load, "available_cores", lambda: 1)


@pytest.fixture
def always_refined(monkeypatch):
    """Make every comparison a tie, which the refined model wins: a few held-out samples may favour either."""
    monkeypatch.setattr(selection, "is_clearly_better", lambda *_: False)


@pytest.fixture
def no_advice(monkeypatch):
    """For a result that is meant to be poor: trying fixes would take most of the test's time."""
    monkeypatch.setattr(advice, "_advice", lambda *_: "")
