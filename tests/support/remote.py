"""The core in another process, built for another CPU or with sanitizers."""

import ctypes
import struct
import subprocess

from filelock import FileLock
from numpy.lib.array_utils import byte_bounds

from support.needs import ROOT, tool

BUILDS = {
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
    with FileLock(folder / "lock"):  # test workers share the folder
        source = ROOT / "tests" / "support" / "driver"
        subprocess.run([cmake, "-S", source, "-B", folder, *options], check=True)
        failed = subprocess.run([cmake, "--build", folder, "-j2"], check=False).returncode
    return None if failed else folder / "driver"


class RemoteCore:
    """Stands in for `_core.run`, `_core.multiply` and `_core.quantize_both`."""

    def __init__(self, *command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.instruction_sets = self.process.stdout.readline().decode().split()
        self.product_features = self.process.stdout.readline().decode().split()  # of the first

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0

    def run(
        self,
        isa,
        threads,
        settings,
        source,
        target,
        scales,
        block,
        random,
        seed,
        offset,
        squares=None,
    ):
        if source.size == 0:
            return 0
        message = [
            _words(0, isa, threads, source.ndim),
            settings,
            struct.pack("2Q", seed, offset),
            _words(*source.shape, *(block or [1] * source.ndim)),
            _strided(source),
            *map(_whole, (target, scales, random, squares)),
        ]
        return self._ask(message, [each for each in (target, scales, squares) if each is not None])

    def quantize_both(self, isa, threads, settings, source, block, rows, columns, delay, seed):
        message = [_words(2, isa, threads, 2), settings, struct.pack("Q", seed)]
        arrays = *rows, *columns, *delay
        message += [_words(*source.shape), _strided(source), *map(_whole, arrays)]
        for sizes in block, block[::-1]:
            pairs = zip(sizes, source.shape, strict=True)
            message.append(_words(*(n if size < 1 else min(size, n) for size, n in pairs)))
        return self._ask(message, [each for each in arrays if each is not None])

    def multiply(self, isa, threads, settings, a, b, result):
        message = [_words(1, isa, threads, result.ndim), settings]
        message.append(_words(*result.shape, a[0].shape[-1]))
        for data, scales, tensor_scale, block in (a, b):
            message += [_strided(data), _strided(scales), _whole(tensor_scale), _words(*block)]
        return self._ask([*message, _sized(result.tobytes())], [result])

    def _ask(self, message, results):
        self.process.stdin.write(b"".join(message))
        self.process.stdin.flush()
        findings = self.process.stdout.read(1)
        assert findings, "the core died; its report is on standard error"
        for array in results:
            data = self.process.stdout.read(array.nbytes)
            if data != array.tobytes():  # given scales may be read-only
                ctypes.memmove(array.ctypes.data, data, len(data))
        return findings[0]


def _words(*numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)


def _sized(data):
    return _words(len(data)) + data


def _whole(array):
    return _sized(b"" if array is None else array.tobytes())


def _strided(array):
    low, high = byte_bounds(array)
    layout = _words(array.ctypes.data - low, *array.strides)
    return layout + _sized(ctypes.string_at(low, high - low))
