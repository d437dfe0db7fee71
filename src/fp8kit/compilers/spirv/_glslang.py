"""Runs glslang, Khronos' GLSL compiler."""

import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

_INSTALL = "`conda install -c conda-forge glslang`"


def compile_glsl(text: str) -> bytes:
    """The SPIR-V of a compute shader, for Vulkan 1.0 and later."""
    program = _find()
    with tempfile.TemporaryDirectory() as folder:
        module = Path(folder, "convert.spv")
        command = [program, "-V", "--stdin", "-S", "comp", "-o", str(module)]
        done = subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")
        if done.returncode == 0:
            return module.read_bytes()
    if "extension not supported" in done.stdout:
        raise OSError(
            f"{program} is too old for SPV_EXT_float8: install a newer one with {_INSTALL} "
            "(16.6 has it), or use the portable form"
        )
    raise OSError(f"{program} failed with status {done.returncode}:\n{done.stdout}{done.stderr}")


def _find() -> str:
    """The path of glslang, once named glslangValidator: in Python's environment, or on PATH."""
    for path in (sysconfig.get_path("scripts"), None):
        for name in ("glslang", "glslangValidator"):
            if found := shutil.which(name, path=path):
                return found
    raise FileNotFoundError(
        f"making SPIR-V needs glslang on the PATH: install it with {_INSTALL}, or for the "
        "portable form alone with `apt install glslang-tools`"
    )
