import pytest

from fp8kit.checkpoint._checks import completeness


@pytest.fixture
def fragments(monkeypatch):
    """For tests of layouts and rules, whose checkpoints hold a layer or two of a model."""
    monkeypatch.setattr(completeness, "missing_tensors", lambda source, tensors: [])
