"""Thunder's tests again, on a torch that Thunder supports without any stand-in."""

import subprocess

import pytest

from support.needs import ROOT, tool


@pytest.mark.slow
def test_on_torch_2_12(tmp_path):
    packages = "python=3.11", "pytorch-cpu=2.12", "pip"
    create = [tool("micromamba"), "create", "-yq", "-p", tmp_path / "env", "-c", "conda-forge"]
    subprocess.run([*create, *packages], check=True)
    python = tmp_path / "env/bin/python"
    needed = ROOT, "lightning-thunder==0.2.6", "gfloat", "hypothesis", "pytest"
    subprocess.run([python, "-m", "pip", "install", "-q", *needed], check=True)
    subprocess.run([python, "-c", "import thunder"], check=True)
    subprocess.run([python, "-m", "pytest", "tests/torch/test_thunder.py"], cwd=ROOT, check=True)
