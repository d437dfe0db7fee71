"""`assert_close`: distance in representable steps."""

from typing import Any

import numpy as np
import numpy.typing as npt

from fp8kit._ops.host import HostArray, parts_to_host, to_host
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._spec import geometry
from fp8kit._spec.elements import FLOATS
from fp8kit._spec.format import Format
from fp8kit._spec.options import require_integer
from fp8kit._spec.scheme import scale_type

_CHUNK = 1 << 16  # elements compared at a time
_NEVER = np.uint64(2**64 - 1)  # the distance to NaN or Inf: more than between any two numbers


def assert_close(actual: Any, expected: Any, *, steps: int = 0) -> None:
    """Raise `AssertionError` unless each element is at most `steps` values of its type away.

    Neighbouring values are one step apart. -0 and +0 are the same point, so the smallest values of
    opposite sign are two steps apart. NaN matches any NaN, Inf matches the Inf of its sign, and
    neither is close to anything else, whatever `steps` is.

    Shapes and types must be equal, as nothing is broadcast or rounded. Libraries and devices may
    differ. `ScaledArray`s need the same format, blocks and scale type. Their elements are compared
    as stored, and so are their scales and tensor scales, each in steps of its own type; but
    e8m0fnu scales must be equal, since one step doubles a whole block.

    Args:
        actual: An array of a format, float16, bfloat16, float32 or float64, or a `ScaledArray`.
            Lists and Python floats count as float64.
        expected: The same.
        steps: The largest distance that passes.

    >>> import fp8kit as fp8
    >>> actual, expected = fp8.cast([1.0, 2.25], "e4m3fn"), fp8.cast([1.0, 2.0], "e4m3fn")
    >>> assert_close(actual, expected, steps=1)
    >>> assert_close(actual, expected)
    Traceback (most recent call last):
    AssertionError: 1 of 2 float8_e4m3fn elements differ
      first at (1,): actual 2.25 (0x41), expected 2.0 (0x40), 1 step apart
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    steps = require_integer("steps", steps)
    if steps < 0:
        raise ValueError(f"steps must not be negative; got {steps}")
    if isinstance(actual, ScaledArray) or isinstance(expected, ScaledArray):
        failure = _compare_scaled(actual, expected, steps)
    else:
        failure = _compare(_floats("actual", actual), _floats("expected", expected), steps)
    if failure:
        raise AssertionError(failure)


def _floats(option: str, x: Any) -> HostArray:
    stored = to_host(x)
    if not isinstance(stored.element, Format) and stored.element not in FLOATS:
        hint = ": for codes, use ScaledArray(codes, np.float32(1), Scheme(format))"
        raise TypeError(
            f"{option} holds {stored.element}, and steps are counted in a floating-point type"
            + hint * (stored.element == "uint8")
        )
    return stored


def _compare_scaled(actual: Any, expected: Any, steps: int) -> str:
    if not (isinstance(actual, ScaledArray) and isinstance(expected, ScaledArray)):
        which = "actual" if isinstance(actual, ScaledArray) else "expected"
        return f"only {which} is a ScaledArray: to compare values, dequantize it"
    if actual.shape != expected.shape:
        return f"shapes differ: actual {actual.shape}, expected {expected.shape}"
    layouts = {
        (
            scheme.format,
            geometry.block_shape(scheme, actual.shape),
            scheme.scale_format,
            scheme.tensor_scale,
        )
        for scheme in (actual.scheme, expected.scheme)
    }
    if len(layouts) > 1:
        return f"schemes differ: actual {actual.scheme}, expected {expected.scheme}"
    if 0 in actual.shape:
        return ""
    (data, scale, whole), wanted = parts_to_host(actual), parts_to_host(expected)
    scale_steps = 0 if scale_type(actual.scheme).powers_of_two else steps
    failures = (
        whole
        and wanted.tensor_scale
        and _compare(whole, wanted.tensor_scale, steps, "tensor scales"),
        _compare(scale, wanted.scale, scale_steps, "scales"),
        _compare(data, wanted.data, steps),
    )
    return "\n".join(filter(None, failures))


def _compare(actual: HostArray, expected: HostArray, steps: int, noun: str = "elements") -> str:
    """What is wrong, or nothing."""
    element, shape = actual.element, actual.words.shape
    if shape != expected.words.shape:
        return f"shapes differ: actual {shape}, expected {expected.words.shape}"
    if element != expected.element:
        return (
            f"types differ: actual {element}, expected {expected.element}. "
            "Convert one to the type whose steps should count"
        )
    flat = actual.words.reshape(-1), expected.words.reshape(-1)
    count, first, worst = 0, (0, 0), (0, 0)  # each a position and its distance
    for start in range(0, flat[0].size, _CHUNK):
        distance = _distance(*(HostArray(words[start : start + _CHUNK], element) for words in flat))
        far = np.flatnonzero(distance > min(steps, int(_NEVER) - 1))
        if far.size and not count:
            first = start + int(far[0]), int(distance[far[0]])
        if far.size and distance.max() > worst[1]:
            worst = start + int(distance.argmax()), int(distance.max())
        count += far.size
    if not count:
        return ""

    def describe(position: int, distance: int) -> str:
        index = tuple(map(int, np.unravel_index(position, shape)))
        got, wanted = (_spell(HostArray(words[position : position + 1], element)) for words in flat)
        apart = "" if distance == _NEVER else f", {_steps(distance)} apart"
        return f"at {index}: actual {got}, expected {wanted}{apart}"

    how = f"are more than {_steps(steps)} apart" if steps else "differ"
    lines = [f"{count} of {flat[0].size} {element} {noun} {how}", f"  first {describe(*first)}"]
    if worst != first:
        lines.append(f"  worst {describe(*worst)}")
    return "\n".join(lines)


def _distance(x: HostArray, y: HostArray) -> npt.NDArray[np.uint64]:
    """In every type, the magnitude's bits count the steps from the lowest magnitude."""
    element = x.element
    if isinstance(element, Format):
        magnitudes = element._magnitudes
    else:
        magnitudes = 1 << FLOATS[element].bits - 1
    i, j = ((side.words & magnitudes - 1).astype(np.uint64) for side in (x, y))
    if isinstance(element, Format) and not element.subnormals:  # the lowest codes are all zero
        last_zero = element._least_code - 1
        i, j = (np.maximum(each, last_zero) - last_zero for each in (i, j))
    same_sign = (x.words ^ y.words) <= magnitudes - 1
    distance: npt.NDArray[np.uint64] = i + j
    np.subtract(np.maximum(i, j), np.minimum(i, j), out=distance, where=same_sign)
    u, v = x.values(np.float64), y.values(np.float64)
    special = ~(np.isfinite(u) & np.isfinite(v))
    u, v = u[special], v[special]
    distance[special] = np.where((u == v) | (np.isnan(u) & np.isnan(v)), np.uint64(0), _NEVER)
    return distance


def _spell(one: HostArray) -> str:
    value = one.values(np.float32 if one.element == "float32" else np.float64)[0]
    return f"{value!s} (0x{int(one.words[0]):0{2 * one.words.itemsize}x})"


def _steps(count: int) -> str:
    return f"{count} step{'s' * (count != 1)}"
