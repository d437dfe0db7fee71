import subprocess
import sys

import fp8kit as fp8


def test_version():
    output = subprocess.check_output([sys.executable, "-m", "fp8kit", "--version"], text=True)
    assert output == f"fp8kit {fp8.__version__}\n"
