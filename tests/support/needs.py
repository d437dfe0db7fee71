"""Things that a user's machine may lack. In CI, conftest.py turns these skips into failures."""

import shutil
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the reference data ../shared/data/{name} is absent")
    return path


def tool(name):
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    return found or pytest.skip(f"{name} is not installed")
