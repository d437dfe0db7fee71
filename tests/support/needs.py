"""Things that a user's machine may lack. In CI, conftest.py turns these skips into failures."""

import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the reference data ../shared/data/{name} is absent")
    return path


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")
