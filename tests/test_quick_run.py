"""The quick run takes a sample of every test function, and `--all` takes everything."""

import os
import subprocess
import sys

import pytest

from support.needs import ROOT

ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "PYTEST_ADDOPTS"}


def collected(*options):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--collect-only",
        "-q",
        "-o",
        "testpaths=tests/matmul/test_pairs.py",
        *options,
    ]
    lines = subprocess.check_output(command, cwd=ROOT, text=True, env=ENVIRONMENT).splitlines()
    return {line for line in lines if "::" in line}


@pytest.mark.heavy
def test_every_function_has_a_case_in_a_small_sample():
    sample, whole = collected(), collected("--all")
    assert sample < whole
    assert len(sample) < len(whole) / 3
    assert {name.partition("[")[0] for name in sample} == {name.partition("[")[0] for name in whole}
