"""The methods of a float32 product on the CPU: what each takes, and the order of trying them.

Every method keeps the same error bound. The core may still decline a product for its values, such
as NaN, and the next method then gets it. After them all comes BLAS, in `panels.py`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from fp8kit._backends.native import _core, runtime, settings
from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape

# The wide types that the core reads.
_READABLE = ("float16", "bfloat16", "float32")
# Few rows are widened whole, so they may hold no more elements than this.
MOST_WIDENED = 1 << 21

_GROUP = 16  # elements along K whose products `integers` adds exactly
_LEAST_LINES = 16  # with fewer than this, strips would be mostly padding
_FEW_ROWS = 64
_FEW_FLOAT_ROWS = 32
_MANY_ROWS = 512  # from which on BLAS makes up for having its panels widened beforehand

_Axis = Literal["K", "lines"] | None


class Factor(NamedTuple):
    """What the choice depends on, of one factor. It is a matrix of lines that run along K.

    Attributes:
        element: None if the core cannot read it, for its type or for being packed across K.
        block: The length along K of a block.
        contiguous_along: The axis, "K" or "lines", along which neighbours touch; or None.
    """

    element: Element | None
    scheme: Scheme | None
    lines: int
    depth: int
    block: int
    contiguous_along: _Axis

    @staticmethod
    def of(
        element: Element | None,
        scheme: Scheme | None,
        shape: Shape,
        steps: Sequence[float],
        block: int,
    ) -> "Factor":
        """`shape` counts elements, and `steps` are the strides in items. Both end with K."""
        is_readable = isinstance(element, Format) or element in _READABLE
        along: _Axis = "K" if steps[-1] == 1 else "lines" if steps[-2] == 1 else None
        return Factor(element if is_readable else None, scheme, shape[-2], shape[-1], block, along)

    @property
    def is_packed(self) -> bool:
        return bool(self.scheme and self.scheme.packed)

    @property
    def is_narrow(self) -> bool:
        """Whether it takes less memory than float32, so that BLAS cannot read it as it is."""
        return self.element not in (None, "float32")

    @property
    def has_whole_groups(self) -> bool:
        return self.block % _GROUP == 0 or self.block >= self.depth


class Call(NamedTuple):
    """A method for the core to try.

    Attributes:
        swaps: Whether it takes the factors in the other order.
        packs: If the factor that it takes second must be packed first, the scheme that it gets.
    """

    settings: bytes
    swaps: bool
    packs: Scheme | None = None


Cpu = frozenset[str]  # the words of `product_features` in `csrc/dispatch.cpp`


def _integers(x: Factor, w: Factor, cpu: Cpu) -> bool:
    """Packed weights are small integers, and the other factor is put in fixed point.

    With very few rows, each sum is checked against the bound, and done again if that fails. The
    core declines NaN, Inf, a value or scale above about 2^90, and a scale below 2^-100 that is not
    a power of two. It also declines if so many elements are too small for fixed point that floats
    are quicker, or more than half of a row is.
    """
    # With AVX2, the three digits of a float take longer than one multiplication of floats does.
    is_slow = "avx2" in cpu and x.element in ("float16", "float32") and x.lines > _FEW_FLOAT_ROWS
    return (
        "integers" in cpu
        and not (is_slow and _strips(x, w, cpu))
        and w.is_packed
        and x.has_whole_groups
        and w.has_whole_groups
        and w.lines >= min(x.lines, _FEW_ROWS)
    )


def _packed_for(x: Factor, w: Factor) -> Factor | None:
    """w with its 4-bit codes packed along K, if they are not, and x has the rows to repay that."""
    if not w.scheme or w.is_packed or x.is_packed or w.scheme.format.bits != 4:
        return None
    if x.lines < _FEW_ROWS or w.depth % 2:
        return None
    scheme = dataclasses.replace(w.scheme, block=(1, _GROUP), packed=True)
    return w._replace(scheme=scheme, contiguous_along="K")


def _pairs(x: Factor, w: Factor, cpu: Cpu) -> bool:
    """The bfloat16 dot product. Its gain has been measured on AMD's cores alone.

    The instruction reads subnormals as zero. The core declines:

    - NaN, Inf, a subnormal bfloat16, and a value or scale above about a million;
    - elements that could multiply to less than 2^-110, toward which only e8m0fnu scales count;
    - blocks of odd length along K, or shorter than 16, unless they span K. With e8m0fnu scales, any
      even length will do, and so will 1;
    - a factor that is contiguous along neither axis.
    """
    return (
        {"pairs", "amd"} <= cpu
        and all(isinstance(f.element, Format) or f.element == "bfloat16" for f in (x, w))
        and not (x.is_packed or w.is_packed)
        and min(x.lines, w.lines) >= _LEAST_LINES
    )


def _few_rows(x: Factor, w: Factor, cpu: Cpu) -> bool:
    """The large factor is widened in registers or in the first-level cache."""
    return (
        x.lines <= min(w.lines, _FEW_ROWS, MOST_WIDENED // x.depth)
        and w.is_narrow
        and w.contiguous_along is not None
        and not (w.is_packed and _strips(x, w, cpu))
    )


def _strips(x: Factor, w: Factor, cpu: Cpu) -> bool:
    """Our own float32 kernel. On Intel's CPUs with AVX-512, we leave large products to BLAS."""
    lines = min(x.lines, w.lines)
    has_whole_words = w.contiguous_along == "K" and w.depth % 8 == w.block % 8 == 0
    return (
        "strips" in cpu
        and (x.is_narrow or w.is_narrow)
        and not x.is_packed
        and (has_whole_words or not w.is_packed)
        and lines >= _LEAST_LINES
        and (lines < _MANY_ROWS or "amd" in cpu or "avx512f" not in cpu)
    )


# By their names in the core's `Method`.
METHODS: dict[str, Callable[[Factor, Factor, Cpu], bool]] = {
    "integers": _integers,
    "pairs": _pairs,
    "few_rows": _few_rows,
    "strips": _strips,
}


def choose(a: Factor, b: Factor) -> tuple[Call, ...]:
    """The calls of the core that may multiply a's lines by b's, with the quickest first."""
    return _calls(a, b, _core.product_features(runtime.isa))


@functools.lru_cache(maxsize=1024)
def _calls(a: Factor, b: Factor, features: str) -> tuple[Call, ...]:
    if a.element is None or b.element is None:
        return ()
    cpu, calls = frozenset(features.split()), []
    for name, takes in METHODS.items():
        ways: list[tuple[Factor, Factor, bool, Scheme | None]]
        ways = [(a, b, False, None), (b, a, True, None)]
        if takes is _integers and (packed := _packed_for(a, b)):
            ways.append((a, packed, False, packed.scheme))
        for x, w, swaps, packs in ways:
            if takes(x, w, cpu):
                assert x.element is not None
                assert w.element is not None
                kinds = (x.element, w.element), (x.scheme, w.scheme)
                calls.append(Call(settings.pack_product(name, *kinds), swaps, packs))
                break
    return tuple(calls)
