"""Thunder's tests again, installed from the extra `thunder`, where it needs no stand-in."""

import subprocess
import sys

import pytest

from support.needs import ROOT

FIRST_USE = """
import thunder, torch, fp8kit
rounded = thunder.jit(
    lambda x: fp8kit.round(x, "e4m3fn"), executors=[fp8kit.torch.thunder_executor()]
)
assert rounded(torch.tensor([0.3])).tolist() == [0.3125]
"""


@pytest.mark.slow
def test_the_extra_is_enough(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    python = tmp_path / "env/bin/python"
    install = [python, "-m", "pip", "install", "-q"]
    subprocess.run([*install, f"{ROOT}[thunder]"], check=True)
    # Before the test tools arrive, since they could supply something that the extra lacks.
    subprocess.run([python, "-c", FIRST_USE], cwd=tmp_path, check=True)
    tools = "gfloat", "hypothesis", "pytest", "transformers"  # conftest.py imports the last
    subprocess.run([*install, *tools], check=True)
    tests = "tests/torch/test_thunder.py", "tests/torch/test_thunder_verbs.py"
    subprocess.run([python, "-m", "pytest", "-m", "", *tests], cwd=ROOT, check=True)
