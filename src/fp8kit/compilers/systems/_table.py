"""What each system does, as data. `docs/systems.md` says how each row was checked."""

from typing import NamedTuple

from fp8kit._spec.cast import Overflow, Rounding
from fp8kit._spec.elements import INTEGERS

# The parts of a version that matter: an opset, or a major and a minor release.
Version = tuple[int, ...]


class Rule(NamedTuple):
    """How a system casts to some formats. The first rule that fits gives the default modes."""

    formats: tuple[str, ...]
    roundings: tuple[Rounding, ...]
    overflows: tuple[Overflow, ...]
    since: Version = ()
    until: Version | None = None  # the last version that has this rule
    sources: tuple[str, ...] = ()  # if any, the only types that it takes
    nan: tuple[int, int] | None = None  # the bytes for NaN and -NaN, where they are not ours
    keeps_payload: bool = False  # whether a NaN's top mantissa bits are added to ours
    drops_sign: bool = False
    # Without saturation, whether the range is judged before rounding: above the max, and below the
    # lowest value of a format without zero. Otherwise such a format gives its lowest for zero too.
    strict_range: bool = False
    subnormals: Rounding | None = None  # how float32's subnormals are rounded instead


class Entry(NamedTuple):
    """One system's rules, and the versions for which they are known."""

    rules: tuple[Rule, ...]
    versions: tuple[Version, Version] | None = None  # the first and the last that are known
    narrows: tuple[str, ...] = ()  # the types that are first rounded to float32


_OCP = ("e4m3fn", "e5m2")
_FNUZ = ("e4m3fnuz", "e5m2fnuz")
_FP6 = ("e2m3fn", "e3m2fn")
_E8M0 = ("e8m0fnu",)

_EVEN: tuple[Rounding, ...] = ("nearest_even",)
_UP_OR_DOWN: tuple[Rounding, ...] = ("toward_positive", "toward_zero")
_EVEN_OR_DOWN: tuple[Rounding, ...] = ("nearest_even", "toward_zero")

_SATURATE: tuple[Overflow, ...] = ("saturate",)
_NONFINITE: tuple[Overflow, ...] = ("nonfinite",)
_EITHER: tuple[Overflow, ...] = ("saturate", "nonfinite")

_ALL_ONES = (0x7F, 0xFF)

SYSTEMS = {
    "sycl": Entry(
        (
            Rule(("e4m3fn",), _EVEN, _SATURATE),
            Rule(("e5m2",), _EVEN, _EITHER, nan=_ALL_ONES, strict_range=True),
            Rule(
                ("e5m2",), ("stochastic",), _EITHER, sources=("float16", "bfloat16"), nan=_ALL_ONES
            ),
            Rule(_E8M0, _UP_OR_DOWN, _SATURATE, drops_sign=True),
        ),
        narrows=("float64",),  # it takes no double, so its callers have to
    ),
    "cuda": Entry(
        (
            Rule(_OCP, _EVEN, _EITHER, sources=("float64",), keeps_payload=True),
            Rule(_OCP, _EVEN, _EITHER, nan=(0x7F, 0x7F)),
            Rule(_E8M0, _UP_OR_DOWN, _EITHER, drops_sign=True),
            Rule(_FP6, _EVEN_OR_DOWN, _SATURATE, nan=(0x1F, 0x1F)),
            Rule(("e2m1fn",), _EVEN_OR_DOWN, _SATURATE, nan=(0x07, 0x07)),
        )
    ),
    "spirv": Entry((Rule(_OCP, _EVEN, ("nonfinite", "saturate")),)),
    "onnx": Entry(
        (
            Rule(_OCP, _EVEN, _EITHER),
            Rule(_FNUZ, _EVEN, ("propagate", "nonfinite"), until=(23,)),
            Rule(_FNUZ, _EVEN, _EITHER, since=(24,)),
            Rule(
                _E8M0,
                (*_UP_OR_DOWN, "nearest_even", "nearest_away"),  # a tie goes up in both
                _EITHER,
                since=(24,),
                drops_sign=True,
                strict_range=True,
            ),
            Rule(("e2m1fn",), _EVEN, _SATURATE, since=(23,)),
            Rule(_FP6, _EVEN, _SATURATE, since=(28,)),
        ),
        versions=((19,), (29,)),
    ),
    "torch": Entry(
        (
            Rule(("e4m3fn",), _EVEN, _NONFINITE, until=(2, 12)),
            Rule(("e4m3fn",), _EVEN, _SATURATE, since=(2, 13)),
            Rule(("e5m2",), _EVEN, _NONFINITE, nan=_ALL_ONES),
            Rule(_FNUZ, _EVEN, _NONFINITE),
            Rule(_E8M0, _EVEN, _NONFINITE, drops_sign=True, subnormals="toward_positive"),
        ),
        versions=((2, 11), (2, 14)),
        narrows=("float64", *INTEGERS),
    ),
}
