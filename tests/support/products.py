"""What the contract says of a matrix product, with none of the product's own code."""

import functools
import math
from fractions import Fraction
from pathlib import Path

import numpy as np

import fp8kit as fp8
from fp8kit._backends.native import _core, methods, panels

GROUPS = {"hopper": 32, "ada": 16}


@functools.cache
def has_pairs():
    """Whether this CPU has the bfloat16 dot product."""
    cpu = Path("/proc/cpuinfo")
    return (
        "avx512" in _core.instruction_sets() and cpu.exists() and "avx512_bf16" in cpu.read_text()
    )


def features_of(isa):
    """Those under which every method of an instruction set is taken, whoever made this CPU."""
    methods = {"avx2": "integers strips", "avx512": "integers strips", "neon": "integers"}
    return f"{isa} amd {methods.get(isa, '')} {'pairs' if isa == 'avx512' and has_pairs() else ''}"


def only_by(monkeypatch, *names):
    """Leave no other method, so that a product which these decline fails."""
    monkeypatch.setattr(methods, "METHODS", {name: methods.METHODS[name] for name in names})
    monkeypatch.setattr(methods, "_calls", methods._calls.__wrapped__)  # without its cache
    monkeypatch.delattr(panels, "multiply", raising=False)


def values(x):
    """An operand's float32 values, in float64."""
    x = fp8.dequantize(x) if isinstance(x, fp8.ScaledArray) else x
    with np.errstate(over="ignore"):
        return np.asarray(x).astype(np.float32).astype(np.float64)


def assert_within_bound(actual, a, b, initial=0.0):
    a, b, initial = values(a), values(b), values(initial)
    with np.errstate(invalid="ignore"):
        exact, size = a @ b + initial, np.abs(a) @ np.abs(b) + np.abs(initial)
        error = np.abs(actual - exact)
    actual, depth = np.asarray(actual), a.shape[-1]
    assert (actual.shape, actual.dtype) == (exact.shape, np.float32)
    special = ~np.isfinite(exact)
    promised = size < 3e38
    assert np.array_equal(actual[special], np.asarray(exact)[special], equal_nan=True)
    assert np.all((error <= (depth + 8) * 2.0**-24 * size + depth * 2.0**-126)[promised])


def _exponent(x, least):
    return max(math.frexp(x)[1] - 1, least)


def _truncated(x, exponent):
    step = Fraction(2) ** (exponent - 13)
    return int(Fraction(x) / step) * step


def tensor_core_sum(a, b, group, start=0.0):
    """The running sum after two FP8 vectors, in exact arithmetic."""
    least = [int(math.log2(fp8.Format.of(each.dtype).smallest_normal)) for each in (a, b)]
    pairs = list(zip(a.astype(float).tolist(), b.astype(float).tolist(), strict=True))
    total = float(start)
    for first in range(0, len(pairs), group):
        terms = [
            (x * y, _exponent(x, least[0]) + _exponent(y, least[1]))
            for x, y in pairs[first : first + group]
        ]
        terms = [term for term in [*terms, (total, _exponent(total, -126))] if term[0]]
        if not math.isfinite(total := sum(value for value, _ in terms)):
            continue
        top = max((exponent for _, exponent in terms), default=0)
        exact = sum(_truncated(value, top) for value, _ in terms)
        total = float(_truncated(exact, _exponent(exact, -1000)))
    return total


def _fma(partial, scale, total):
    if not all(map(math.isfinite, (partial, scale, total))):
        return np.float32(partial * scale + total)
    exact = Fraction(partial) * Fraction(scale) + Fraction(total)
    nearest = np.float32(float(exact))
    around = [np.nextafter(nearest, np.float32(side)) for side in (-np.inf, np.inf)]
    return min(nearest, *around, key=lambda x: abs(Fraction(float(x)) - exact))


def _elements_and_scales(x):
    if not isinstance(x, fp8.ScaledArray):
        return x, np.ones(x.shape, np.float32)
    ones = fp8.cast(np.ones(x.shape), x.scheme.format)
    return x.data, fp8.dequantize(fp8.ScaledArray(ones, x.scale, x.scheme))


def emulate(a, b, accumulator, promote_every=None, initial=0.0):
    """Of two matrices."""
    (a, a_scales), (b, b_scales) = map(_elements_and_scales, (a, b))
    depth = len(b)
    result = np.zeros((len(a), b.shape[1]), np.float32)
    starts = np.broadcast_to(np.float32(initial), result.shape)
    for i, j in np.ndindex(result.shape):
        for k in range(0, depth, promote_every or depth):
            span = slice(k, k + (promote_every or depth))
            start = 0.0 if k else starts[i, j]
            partial = tensor_core_sum(a[i, span], b[span, j], GROUPS[accumulator], start)
            scale = a_scales[i, k] * b_scales[k, j]
            result[i, j] = _fma(partial, float(scale), float(result[i, j]))
    return np.where(np.isnan(result), np.float32("nan"), result)
