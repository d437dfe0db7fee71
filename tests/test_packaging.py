"""Each kind of install works, with old dependencies and beside other tools."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from fp8kit._backends.native import _core

from support.needs import ROOT, tool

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
    report = "torch/_evaluation/report.html.jinja", "torch/_evaluation/report.css"
    for name in ("py.typed", "include/fp8kit/fp8.hpp", "compilers/spirv/convert.comp", *report):
        assert list(tmp_path.glob(f"env/lib/*/site-packages/fp8kit/{name}"))


def test_the_wheel_works_with_every_dependency_at_its_floor(built):
    subprocess.run([ROOT / ".ci/floors", next(built.glob("*.whl"))], check=True)


def test_models_work_with_the_oldest_transformers(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (floor,) = (
        each for each in project["optional-dependencies"]["models"] if "transformers" in each
    )
    install = [sys.executable, "-m", "pip", "install", "--target", tmp_path]
    subprocess.run([*install, floor.replace(">=", "==")], check=True)
    tests = [f"tests/torch/test_{name}.py" for name in ("calibrate", "evaluate", "export", "load")]
    tests += [
        "tests/checkpoint/test_verdicts.py",
        "-k",
        "not do_not_fit_the_config",
    ]  # 5.17 differs
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-p", "no:huggingface_hub"]  # an old Hub has none
    subprocess.run([*command, *tests], cwd=ROOT, env=environment, check=True)


# SGLang's own kernels and helpers. Some indexes lack them, so their requirements are not checked.
NOT_EVERYWHERE = """nccl-extensions sgl-deep-ep sgl-deep-gemm sgl-deepseek-recipe sgl-fa3
sgl-flash-mla sglang-kernel tml-renderers"""


def resolve(requirements, python, *options):
    """Pinned lines, found from metadata alone."""
    target = "--python-version", python, "--python-platform", "x86_64-manylinux_2_34"
    command = [tool("uv"), "pip", "compile", "--no-annotate", "--no-header", *target, *options, "-"]
    return subprocess.check_output(command, input=requirements, cwd=ROOT, text=True)


@pytest.mark.parametrize("python", ["3.11", "3.12"])
@pytest.mark.parametrize("neighbour", ["vllm", "sglang", "llmcompressor", "ComfyUI"])
def test_we_install_beside_the_tools_that_we_write_for(neighbour, python, tmp_path):
    if neighbour == "ComfyUI":
        checkout = os.environ.get("COMFYUI") or pytest.skip("COMFYUI does not name its checkout")
        theirs = Path(checkout, "requirements.txt").read_text()
    else:  # pinned to the newest, or the resolver could escape to an old release
        theirs = resolve(neighbour, python, "--no-deps")
    (left_out := tmp_path / "left_out.txt").write_text("\n".join(NOT_EVERYWHERE.split()))
    options = "--prerelease=allow", "--excludes", left_out, "--extra=models", "pyproject.toml"
    assert "ml-dtypes==" in resolve(theirs, python, *options)
