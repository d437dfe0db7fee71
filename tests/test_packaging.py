"""Each kind of install runs the main job, in a new environment outside the checkout."""

import json
import subprocess
import sys

import pytest

from fp8kit._backends.native import _core

from support.needs import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The wheel is built from the sdist, so a file that the sdist lacks is missed in both."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return folder


@pytest.mark.parametrize("kind", ["*.tar.gz", "*-cp311-abi3-*.whl", "git"])
def test_an_install_quantizes_a_real_model(kind, built, tmp_path):
    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    run(sys.executable, "-m", "venv", "env")
    run(
        "env/bin/pip",
        "install",
        f"git+{ROOT.as_uri()}" if kind == "git" else next(built.glob(kind)),
    )
    run("env/bin/fp8kit", "quantize", "HuggingFaceTB/SmolLM2-135M-Instruct", "out")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "compressed-tensors"
    shown = run("env/bin/python", "-c", "import fp8kit; fp8kit.show_config()")
    assert f"{_core.instruction_sets()[0]} (available" in shown
    assert "torch absent" in " ".join(shown.split())
    for name in ("py.typed", "include/fp8kit/fp8.hpp", "compilers/spirv/convert.comp"):
        assert list(tmp_path.glob(f"env/lib/*/site-packages/fp8kit/{name}"))


@pytest.mark.parametrize("numpy", ["numpy==2.4.0", "numpy"])
def test_one_wheel_serves_the_oldest_numpy_and_the_newest(numpy, built, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    packages = next(built.glob("*.whl")), numpy, "hypothesis", "pytest"
    subprocess.run([tmp_path / "bin/pip", "install", *packages], check=True)
    subprocess.run([tmp_path / "bin/pytest", "tests/dtypes"], cwd=ROOT, check=True)
