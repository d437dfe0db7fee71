"""Threads, forks, the CPU's modes, memory, and what is chosen at import."""

import ctypes
import ctypes.util
import os
import platform
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fp8kit as fp8
from fp8kit._backends.native import _core, runtime

from support import inputs
from support.compare import assert_same_bytes
from support.needs import tool

X = np.random.default_rng(0).standard_normal((1024, 1024)).astype(np.float32)
EXPECTED = X.astype(fp8.Format.of("e4m3fn").dtype)


def python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    return done.stdout + done.stderr


def test_several_callers_at_once(monkeypatch):
    monkeypatch.setattr(runtime, "threads", 4)
    with ThreadPoolExecutor(6) as pool:
        for codes in pool.map(lambda _: fp8.cast(X, "e4m3fn"), range(200)):
            assert_same_bytes(codes, EXPECTED)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_forked_child_starts_its_own_pool():
    code = """
        import os, threading, warnings, numpy as np, fp8kit as fp8
        warnings.simplefilter("ignore")
        fp8.set_num_threads(3)
        x = np.ones(1 << 21, "float32")
        def keep_the_pool_busy():
            while True:
                fp8.encode(x, "e4m3fn")
        threading.Thread(target=keep_the_pool_busy, daemon=True).start()
        for _ in range(20):
            fp8.encode(x, "e4m3fn")
            if (child := os.fork()) == 0:
                right = (fp8.encode(x, "e4m3fn") == 0x38).all()
                os._exit(len(os.listdir("/proc/self/task")) if right else 99)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert python(code).split() == ["3"] * 20


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_scratch_memory_is_bounded():
    code = """
        import numpy as np, fp8kit as fp8
        def peak():
            return next(int(l.split()[1]) << 10 for l in open("/proc/self/status") if "HWM" in l)
        fp8.set_num_threads(2)
        x, scheme = np.ones((8192, 4096), ">f8").T, fp8.Scheme("binary8p4se", (1, -1))
        before = peak()
        fp8.encode(x, "e4m3fn"), fp8.quantize(x, scheme)
        print((peak() - before - 2 * x.size) >> 20)
    """
    # Huge pages would add up to 2 MB for each array, depending on where it lies.
    assert int(python(code, NUMPY_MADVISE_HUGEPAGE="0")) < 24  # MB, beside 256 of input


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="sets glibc's MXCSR"
)
@pytest.mark.parametrize(
    "modes", [0x8040, 0x2000, 0x4000, 0x6000], ids=["flush", "down", "up", "zero"]
)
@pytest.mark.parametrize("position", range(len(_core.instruction_sets())))
def test_the_cpus_modes_change_nothing_and_are_kept(modes, position, monkeypatch):
    monkeypatch.setattr(runtime, "isa", position)
    x = (X[:512] * 2.0 ** np.linspace(-150, 20, 512)[:, None]).astype(np.float32)
    wide = x.astype(np.float64) * 1.0000001
    subnormal, weight = X[:4] * np.float32(2.0**-130), fp8.quantize(X[:9] / 1024, "channel").T

    def results():
        scaled = [fp8.quantize(y, preset) for y in (x, wide) for preset in ("channel", "mxfp8")]
        scaled.append(fp8.quantize(x, "tensor", scale=1e-40))
        rounded = [fp8.round(x, format) for format in ("e8m0fnu", "e5m2", inputs.UNUSUAL[0])]
        halves = fp8.dequantize(scaled[0], dtype="float16")
        rows = subnormal[:1], subnormal[:4], np.full((1, 1024), 2.0**40, np.float32)
        products = [fp8.matmul(each, weight) for each in rows]
        return [
            *(q.data for q in scaled),
            *map(fp8.dequantize, scaled),
            *rounded,
            halves,
            *products,
        ]

    expected = results()
    libm, saved = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    changed, after = (ctypes.c_uint32 * 8)(*saved[:7], saved[7] | modes), (ctypes.c_uint32 * 8)()
    libm.fesetenv(changed)
    try:
        actual = results()
        libm.fegetenv(after)
    finally:
        libm.fesetenv(saved)
    assert after[7] & 0xE040 == modes
    for mine, theirs in zip(actual, expected, strict=True):
        assert_same_bytes(mine, theirs)


@pytest.mark.heavy
@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates older x86 CPUs")
@pytest.mark.parametrize(
    ("cpu", "expected"), [("Nehalem", ["portable"]), ("Haswell-v4", ["avx2", "portable"])]
)
def test_older_cpus_meet_no_instruction_that_they_lack(cpu, expected):
    code = """
        import numpy as np, fp8kit as fp8
        x = np.random.default_rng(0).standard_normal((99, 128)).astype(np.float32)
        q = fp8.quantize(x, "mxfp8", rounding="stochastic", seed=1)
        own = x.astype(fp8.Format(4, 3, bias=9).dtype)
        for each in fp8.cast(x, "e4m3fn"), q.data, fp8.dequantize(q, dtype="float16"), own * own:
            print(each.tobytes().hex())
        assert np.allclose(fp8.matmul(x[:2], q.T), x[:2] @ fp8.dequantize(q).T, atol=1e-3)
        print(*fp8._backends.native._core.instruction_sets())
    """
    environment = os.environ | {"OPENBLAS_CORETYPE": "Nehalem"}  # which misjudges this CPU
    command = [tool("qemu-x86_64"), "-cpu", cpu, sys.executable, "-c", textwrap.dedent(code)]
    *found, sets = subprocess.check_output(command, text=True, env=environment).splitlines()
    assert sets.split() == expected
    assert found == subprocess.check_output(command[3:], text=True).splitlines()[:-1]


def test_the_core_rechecks_sizes():
    from fp8kit._backends.native import settings
    from fp8kit._spec.cast import make_cast

    cast = make_cast(fp8.Format.of("e5m2"), "nearest_even", "nonfinite")
    packed = settings.pack("encode", cast, "float32", True, "uint8", None)
    with pytest.raises(ValueError, match="size of target"):
        _core.run(0, 1, packed, X, np.empty(5, np.uint8), None, (), None, 0, 0)


def test_importing_loads_only_numpy():
    code = """
        import sys, numpy.typing
        before = set(sys.modules)
        import fp8kit
        fp8kit.encode([1.0], "e4m3fn")
        print({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """
    assert python(code).strip() == "{'fp8kit'}"


def test_the_environment_sets_the_defaults():
    code = "import fp8kit; fp8kit.show_config()"
    shown = python(code, FP8KIT_ISA="portable", FP8KIT_NUM_THREADS="5").split()
    assert shown[shown.index("set") + 1] == "portable"
    assert shown[shown.index("threads") + 1] == "5"
    assert "FP8KIT_ISA must be one of" in python(code, FP8KIT_ISA="mmx")
    assert "FP8KIT_NUM_THREADS must be" in python(code, FP8KIT_NUM_THREADS="many")


@pytest.mark.parametrize("threads", ["1", "2"])
@pytest.mark.parametrize("accumulator", ["float32", "hopper"])
def test_ctrl_c_stops_a_long_product(threads, accumulator):
    """The product would take many minutes, so only an interrupt ends it within the time limit."""
    code = f"""
        import signal, threading, numpy as np, fp8kit as fp8
        one = fp8.cast(np.ones(1), "e4m3fn")
        a = np.broadcast_to(one, (8192, 1 << 20))
        def interrupt(*_):
            print(fp8.matmul(a[:99, :999], a[:99, :999].T)[0, 0])  # a handler may use the core too
            raise KeyboardInterrupt
        signal.signal(signal.SIGINT, interrupt)
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        try:
            fp8.matmul(a, a.T, accumulator={accumulator!r})
        except KeyboardInterrupt:
            print(fp8.matmul(a[:99, :999], a[:99, :999].T)[0, 0])
    """
    assert python(code, FP8KIT_NUM_THREADS=threads).split() == ["999.0"] * 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_ctrl_c_works_in_a_child_that_another_thread_forked():
    """That thread becomes the child's main one, as in the new workers of a process pool."""
    code = """
        import os, signal, threading, warnings, numpy as np, fp8kit as fp8
        warnings.simplefilter("ignore")
        a = np.broadcast_to(fp8.cast(np.ones(1), "e4m3fn"), (8192, 1 << 16))
        def fork():
            if child := os.fork():
                limit = threading.Timer(20, os.kill, (child, signal.SIGKILL))
                limit.start()
                print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
                return limit.cancel()
            signal.signal(signal.SIGALRM, lambda *_: os._exit(7))
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            fp8.matmul(a, a.T, accumulator="hopper")
        (thread := threading.Thread(target=fork)).start()
        thread.join()
    """
    assert python(code).split() == ["7"]
