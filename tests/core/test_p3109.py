"""Every mode of the IEEE P3109 draft is one of ours.

`project` follows sections 4.7.4 and 4.7.5 of the interim report 4.0, and uses none of our code.
"""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import fp8kit as fp8
from fp8kit import Format
from fp8kit._backends import choose

from support import oracle

NAMES = [
    f"binary{bits}p{precision}{sign}{domain}"
    for bits, precisions in [(4, [1, 2, 3]), (8, range(1, 9)), (10, [4])]
    for precision, sign, domain in itertools.product(precisions, "su", "ef")
    if precision < bits + (sign == "u")
]


def rounded(x, format, rounding):
    """To the format's precision, with no upper limit."""
    if x == 0 or not math.isfinite(x):
        return x
    quantum = max(math.frexp(x)[1] - 1, 1 - format.bias) - format.mantissa_bits
    whole, rest = divmod(abs(Fraction(x)) / Fraction(2) ** quantum, 1)
    is_even = (
        whole % 2 == 0 if format.mantissa_bits else not whole or (quantum + format.bias) % 2 == 0
    )
    away = {
        "toward_zero": False,
        "toward_positive": rest > 0 and x > 0,
        "toward_negative": rest > 0 and x < 0,
        "nearest_away": 2 * rest >= 1,
        "nearest_even": 2 * rest > 1 or (2 * rest == 1 and not is_even),
        "to_odd": rest > 0 and is_even,
    }
    return math.copysign(math.ldexp(whole + away[rounding], quantum), x)


def saturated(x, format, rounding, saturation):
    high, low = format.max, -format.max * format.signed
    if math.isnan(x) or low <= x <= high:
        return x
    limit = high if x > 0 else low
    if saturation == "SatFinite" or (saturation == "SatPropagate" and math.isfinite(x)):
        return limit
    if math.isfinite(x):
        if rounding in ("toward_zero", "toward_negative" if x > 0 else "toward_positive"):
            return limit
        if rounding == "to_odd" and x > 0 and not format.signed:
            return limit
    if x < 0 and not format.signed:
        return math.nan if saturation == "SatNone" else limit
    return x * math.inf if format.infinity else limit


@pytest.mark.parametrize("name", NAMES)
def test_every_rounding_and_saturation(name, monkeypatch):
    format = Format.of(name)
    points = oracle.breakpoints(format)[:-1]
    points = np.concatenate([points[:9], points[9:-9:23], points[-9:], [1e60]])
    x = np.concatenate([points, points * (1 + 2**-40), points * (1 - 2**-40), [np.inf, np.nan]])
    x = np.append(x, -x)
    # As docs/numerics.md has them.
    ours = {"SatFinite": "saturate", "SatNone": "infinity"}
    ours["SatPropagate"] = "propagate" if format.infinity else "saturate"
    for rounding in oracle.DETERMINISTIC:
        unlimited = [rounded(value, format, rounding) for value in x.tolist()]
        for (saturation, overflow), backend in itertools.product(ours.items(), (None, "portable")):
            monkeypatch.setattr(choose, "forced", backend)
            actual = fp8.round(x, name, rounding=rounding, overflow=overflow)
            expected = [saturated(value, format, rounding, saturation) for value in unlimited]
            np.testing.assert_array_equal(actual, expected, f"{rounding} {saturation} {backend}")


def test_e8m0_has_no_zero_to_round_to():
    x = [-1e-60, 0, -np.inf]
    assert np.isnan(fp8.round(x, "e8m0fnu", rounding="toward_zero")).all()
    np.testing.assert_array_equal(fp8.encode(x, "e8m0fnu", overflow="propagate"), [0, 0, 255])


def test_names_at_other_widths():
    assert Format.of("Binary8p4se") == Format.of("binary8p4se")
    assert Format.of("Binary8p4sf").name == "float8_e4m3fnuz"
    four = Format.of("Binary4p2sf")
    assert (repr(four), four.values[:8].tolist()) == (
        "Format.of('binary4p2sf')",
        [0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3],
    )
    assert four.dtype == Format(2, 1, nan="negative_zero").dtype
