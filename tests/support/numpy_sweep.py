"""Calls NumPy's public functions and array methods on a format's arrays, beside float16's.

It is a program, so that a crash is seen. It prints each call's outcome as a line of JSON.
"""

import contextlib
import io
import json
import sys
import warnings

import numpy as np

import fp8kit as fp8

# These touch files, the process's settings or its input, or return memory as it happens to be.
LEFT_OUT = {
    *("dump", "empty", "empty_like", "fromfile", "fromregex", "genfromtxt", "info", "load"),
    *("loadtxt", "memmap", "ndarray", "recarray", "save", "savetxt", "savez", "savez_compressed"),
    *("set_printoptions", "setbufsize", "seterr", "seterrcall", "show_config", "show_runtime"),
    *("test", "tofile", "masked_all", "masked_all_like", "default_rng", "seed", "ids"),
}
# Few bits, so that most results are exact in the format as well.
VECTOR, OTHER = [1.5, -2.0, 0.5, 3.0], [2.0, 1.0, 0.5, 1.5]
SHAPES = {
    "v": lambda t: (t(VECTOR),),
    "n": lambda t: (t([1.5, np.nan, -0.0, 1.5]),),
    "s": lambda t: (t(1.5)[()],),
    "e": lambda t: (t([]),),
    "m": lambda t: (t(VECTOR).reshape(2, 2),),
    "vv": lambda t: (t(VECTOR), t(OTHER)),
    "mm": lambda t: (t(VECTOR).reshape(2, 2), t(OTHER).reshape(2, 2).T),
    "vs": lambda t: (t(VECTOR), t(0.5)[()]),
    "ss": lambda t: (t(0.5)[()], t(2)[()]),
    "vi": lambda t: (t(VECTOR), 2),
    "vf": lambda t: (t(VECTOR * 50), 0.9),
    "mi": lambda t: (t(VECTOR).reshape(2, 2), 1),
    "vvv": lambda t: (t(VECTOR), t(sorted(OTHER)), t(OTHER)),
    "bvv": lambda t: (np.array([True, False] * 2), t(VECTOR), t(OTHER)),
    "vbv": lambda t: (t(VECTOR), np.array([True, False] * 2), t(OTHER)),
}


def functions():
    modules = np, np.linalg, np.fft, np.ma, np.emath, np.lib.stride_tricks, np.testing
    for module in modules:
        for name in getattr(module, "__all__", ("as_strided", "sliding_window_view")):
            function = getattr(module, name)
            checks = module is not np.testing or name.startswith("assert_a")
            if callable(function) and name not in LEFT_OUT and checks:
                yield f"{module.__name__}.{name}", function
    yield "numpy.einsum", lambda x, y: np.einsum("i,i", x, y)
    for name in dir(np.ndarray):
        if name[0] != "_" and name not in LEFT_OUT and callable(getattr(np.ndarray, name)):
            yield f"ndarray.{name}", lambda x, *others, name=name: getattr(x, name)(*others)


def numbers(result):
    """What can be compared of a result."""
    if isinstance(result, tuple | list):
        return [x for part in result for x in numbers(part)]
    if isinstance(result, np.ndarray | np.generic | float | int):
        result = np.ma.filled(result, 0) if np.ma.isMaskedArray(result) else np.asarray(result)
        if result.dtype.kind in "biufc":
            return result.astype(complex).ravel().tolist()
    return []


def outcome(function, make, dtype):
    """The result's and arguments' numbers, whether any overflowed, and if the result has any."""
    arguments = make(lambda values: np.array(values, dtype))
    with warnings.catch_warnings(record=True) as warned, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        result = function(*arguments)
    overflowed = any("overflow" in str(warning.message) for warning in warned)
    return np.array(numbers([result, arguments])), overflowed, bool(numbers(result))


def judge(function, make, format):
    """`"unchecked"` if float16 raises, the format overflows, or the result holds no numbers."""
    try:
        expected, _, has_values = outcome(function, make, np.float16)
    except Exception:
        expected = None
    try:
        actual, overflowed, _ = outcome(function, make, format.dtype)
    except Exception as error:
        if isinstance(error, SystemError):
            raise
        return "unchecked" if expected is None else f"raises {error!r}"
    if expected is None or overflowed:
        return "unchecked"
    close = actual.shape == expected.shape and np.allclose(
        actual, expected, rtol=2 * format.eps, atol=format.eps / 2, equal_nan=True
    )
    if not close:
        return f"differs {actual[:6].real} {expected[:6].real}"
    return "same" if has_values else "unchecked"


if __name__ == "__main__":
    format = fp8.Format.of(sys.argv[1])
    for name, function in functions():
        for shape, make in SHAPES.items():
            print(name, shape, file=sys.stderr, flush=True)  # the last line names a crash
            print(json.dumps([name, shape, judge(function, make, format)]))
