"""What the core does beside quantizing, in the same pass. Each is compared with separate calls."""

import ml_dtypes
import numpy as np
import pytest

import fp8kit as fp8
from fp8kit._backends.libraries import adopt
from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._backends.native import runtime
from fp8kit._backends.native.backend import NATIVE
from fp8kit._backends.protocol import NO_RANDOM, BothWays, Delay, Operand, Parts, Random
from fp8kit._spec import geometry
from fp8kit._spec.cast import make_cast

from support.compare import assert_same_bytes

RNG = np.random.default_rng(0)
X = (RNG.standard_normal((700, 515)) * 2.0 ** RNG.integers(-9, 9, (700, 1))).astype(np.float32)
ODD_BLOCKS = [fp8.Scheme("e5m2", block) for block in [(3, 20), (-1, 4), (5, -1)]]


def room_like(scaled):
    data = Operand(np.zeros_like(scaled.data), scaled.scheme.format, NUMPY)
    return Parts(data, np.zeros_like(scaled.scale), scaled.scheme)


@pytest.mark.parametrize("scheme", ["channel", "tile", "mxfp8", *ODD_BLOCKS], ids=str)
@pytest.mark.parametrize("seed", [None, 5])
def test_rows_and_columns_together(isa, scheme, seed):
    scheme = fp8.Scheme.of(scheme) if isinstance(scheme, str) else scheme
    rounding = "stochastic" if seed else "nearest_even"
    x = X.copy()
    x[300, 7] = np.inf
    for source in x, x.astype(ml_dtypes.bfloat16).T, x[:1, :3]:
        schemes = scheme, geometry.permuted(scheme, (1, 0))
        wanted = [fp8.quantize(source, each, rounding=rounding, seed=seed) for each in schemes]
        rooms = [room_like(each) for each in wanted]
        cast = make_cast(scheme.format, rounding, "propagate")
        assert NATIVE.quantize_both(
            adopt(source), cast, Random(seed or 0), BothWays(scheme, *rooms)
        )
        for room, scaled in zip(rooms, wanted, strict=True):
            assert_same_bytes(room.data.array, scaled.data)
            assert_same_bytes(room.scale, scaled.scale)


@pytest.mark.parametrize("format", ["e4m3fn", "e2m3fn"])
@pytest.mark.parametrize("peak", [0, 3])
@pytest.mark.parametrize("last", [-5000, np.inf, np.nan])
def test_a_delayed_scale_comes_with_the_amax(isa, format, peak, last):
    x, scheme = X.copy(), fp8.Scheme(format)
    x[-1, -1] = last
    given = fp8.quantize(np.float32(peak), scheme).scale if peak and np.isfinite(last) else None
    wanted = fp8.quantize(x, scheme, scale=given)
    room, delay = room_like(wanted), Delay(np.float32([peak]), False, np.zeros(1, np.float32))
    cast = make_cast(scheme.format, "nearest_even", "propagate")
    assert NATIVE.quantize_both(adopt(x), cast, NO_RANDOM, BothWays(scheme, room, None, delay))
    assert np.array_equal(delay.amax, [abs(last)], equal_nan=True)
    assert_same_bytes(room.data.array, wanted.data)
    assert_same_bytes(room.scale, wanted.scale)


def squares_of(x, scheme):
    scheme, sums = fp8.Scheme.of(scheme), np.zeros(2)
    cast = make_cast(scheme.format, "nearest_even", "propagate")
    NATIVE.quantize(adopt(x), scheme, cast, NO_RANDOM, "uint8", None, squares=sums)
    return sums


@pytest.mark.parametrize("scheme", ["tensor", "channel", "block", "mxfp8", "nvfp4"])
@pytest.mark.parametrize(
    ("dtype", "size"), [(ml_dtypes.bfloat16, 1), ("f2", 1), ("f4", 1e-30), ("f8", 1e30)]
)
@pytest.mark.parametrize("width", [512, 514])
def test_the_error_is_measured_on_the_way(isa, scheme, dtype, size, width):
    x = (X[:140, :width].astype(float) * size).astype(dtype)
    values = x.astype(np.float32).astype(float)
    error = fp8.dequantize(fp8.quantize(x, scheme)) - values
    wanted = np.square(error).sum(), np.square(values).sum()
    assert squares_of(x, scheme) == pytest.approx(wanted, rel=1e-5, abs=0)


@pytest.mark.parametrize("scheme", ["tensor", "tile"])
def test_the_error_does_not_depend_on_the_threads(scheme, monkeypatch):
    found = set()
    for threads in 1, 2, 5:
        monkeypatch.setattr(runtime, "threads", threads)
        found.add(tuple(squares_of(np.tile(X, (4, 1)), scheme)))
    assert len(found) == 1
