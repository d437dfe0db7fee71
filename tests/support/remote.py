"""The core in another process, built for another CPU or with sanitizers."""

import ctypes
import fcntl
import struct
import subprocess

import numpy as np
from numpy.lib.array_utils import byte_bounds

from support.needs import ROOT, tool

BUILDS = {
    "host": [],
    "clang": ["-DCMAKE_CXX_COMPILER=clang++"],
    "arm64": [
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    ],
    "sanitized": [
        "-DCMAKE_CXX_FLAGS=-g -fsanitize=address,undefined -fno-sanitize-recover=all",
        "-DCMAKE_CXX_FLAGS_RELEASE=-O1",
    ],
}


def build(kind):
    """The driver's path, or None if it does not compile. Warnings are errors here."""
    cmake, folder = tool("cmake"), ROOT / "build" / f"driver-{kind}"
    for option in BUILDS[kind]:
        if option.startswith("-DCMAKE_CXX_COMPILER="):
            tool(option.partition("=")[2])
    folder.mkdir(parents=True, exist_ok=True)
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON", *BUILDS[kind]]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test workers share the folder
        source = ROOT / "tests" / "support" / "driver"
        subprocess.run([cmake, "-S", source, "-B", folder, *options], check=True)
        failed = subprocess.run([cmake, "--build", folder, "-j2"], check=False).returncode
    return None if failed else folder / "driver"


class RemoteCore:
    """Stands in for `_core.run`."""

    def __init__(self, *command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.instruction_sets = self.process.stdout.readline().decode().split()

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0

    def run(self, isa, threads, settings, source, target, scales, block, random, seed, offset):
        if source.size == 0:
            return 0
        low, high = byte_bounds(source)
        axes = [*source.shape, *source.strides, *(block or [1] * source.ndim)]
        header = isa, threads, source.ndim, source.ctypes.data - low, seed, offset
        message = [struct.pack("6Q", *header), settings, np.array(axes, np.int64).tobytes()]
        others = [b"" if array is None else array.tobytes() for array in (target, scales, random)]
        for data in (ctypes.string_at(low, high - low), *others):
            message += [struct.pack("q", len(data)), data]
        self.process.stdin.write(b"".join(message))
        self.process.stdin.flush()
        findings = self.process.stdout.read(1)
        assert findings, "the core died; its report is on standard error"
        for array in (target, scales):
            if array is not None:
                data = self.process.stdout.read(array.nbytes)
                if data != array.tobytes():  # given scales may be read-only
                    ctypes.memmove(array.ctypes.data, data, len(data))
        return findings[0]
