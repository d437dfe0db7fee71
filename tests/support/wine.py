"""A Python for Windows under Wine, with fp8kit's wheel for Windows."""

import os
import subprocess
import sys

from support.needs import ROOT, tool

PYTHON = ROOT / "build/windows/python/python.exe"
# Wine 8 runs no later NumPy. pip judges markers by this system, so it would leave out colorama.
PACKAGES = "numpy==2.2.*", "colorama", "gfloat", "hypothesis", "pytest"
# Code in Rust, as in safetensors, takes its random numbers from a DLL that Wine 8 lacks.
RANDOM_NUMBERS = """
extern "C" unsigned char SystemFunction036(void*, unsigned);
extern "C" __declspec(dllexport) int ProcessPrng(void* to, unsigned long long size) {
  return SystemFunction036(to, size);
}
"""


class Wine:
    def __init__(self, folder):
        compiler, self.wine = tool("x86_64-w64-mingw32-g++-posix"), tool("wine")
        tool("micromamba")
        subprocess.run([ROOT / ".ci/windows", folder], check=True)
        platform = "--platform", "win_amd64", "--python-version", "3.11", "--only-binary=:all:"
        pip = sys.executable, "-m", "pip", "install", "-q", "--target", folder / "site"
        subprocess.run([*pip, *platform, *folder.glob("*.whl"), *PACKAGES], check=True)
        library = "-shared", "-o", PYTHON.with_name("bcryptprimitives.dll"), "-ladvapi32"
        subprocess.run(
            [compiler, "-xc++", "-", *library], input=RANDOM_NUMBERS, text=True, check=True
        )
        # Without CI, tests that need a tool of Linux skip. Text gets Windows' usual encoding.
        unset = "CI", "PYTHONUTF8", "PYTHONIOENCODING", "PYTEST_XDIST_WORKER"
        self.environment = {k: v for k, v in os.environ.items() if k not in unset} | {
            "LC_ALL": "C.UTF-8",
            "PYTHONPATH": windows_path(folder / "site"),
            "WINEPREFIX": str(folder / "prefix"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml=",
        }
        subprocess.run([self.wine, "winecfg", "-v", "win10"], env=self.environment, check=True)

    def python(self, *arguments, cwd=ROOT):
        """Its output is bytes, with the errors among them."""
        command = [self.wine, PYTHON, *arguments]
        pipes = {"input": b"", "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(command, cwd=cwd, env=self.environment, check=False, **pipes)

    def kill_at(self, word, *arguments, cwd):
        """Whether Python printed a line with this word, and so was killed."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command = [self.wine, PYTHON, *arguments]
        with subprocess.Popen(command, cwd=cwd, env=self.environment, **pipes) as process:
            has_printed = any(line.strip() == word for line in process.stdout)
            process.kill()
        return has_printed


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")
