"""`Format`: the one description that everything else follows from."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeAlias, get_args, overload

import numpy as np
import numpy.typing as npt

from fp8kit._spec.cache import cached
from fp8kit._spec.catalogue import BUILT_IN, CANONICAL_NAMES, ML_DTYPES, Fields, Nan
from fp8kit._spec.options import require_choice, require_integer
from fp8kit._spec.spellings import (
    ALIASES,
    DLPACK_CODES,
    SPELLINGS,
    System,
    canonical_name,
    type_name,
)


class _TorchDType(Protocol):
    @property
    def is_signed(self) -> bool: ...


# A type's name, or its NumPy, torch or JAX dtype or scalar type.
TypeLike: TypeAlias = str | type | np.dtype[Any] | _TorchDType


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Format:
    """A floating-point format of at most 8 bits, whose values are all exact in float32.

    A code with exponent field `e` and mantissa field `m` stands for
    `(1 + m / 2**mantissa_bits) * 2**(e - bias)`. Field 0 holds zero and the subnormals.

    Args:
        exponent_bits: At least 1.
        mantissa_bits: Without the implicit one.
        bias: By default `2**(exponent_bits - 1) - 1`, plus 1 for `nan="negative_zero"`.
        signed: Whether the top bit is a sign.
        infinity: Whether there is an Inf; by default, only for `nan="ieee"`. It is the code after
            the largest finite value.
        nan: `"ieee"` reserves the top exponent, `"all_ones"` the highest magnitude, and
            `"negative_zero"` the sign bit alone, so that there is no -0. `None` means no NaN.
        zero: False makes exponent field 0 an ordinary exponent, as in e8m0fnu.
        name: For display. Equality and hashing ignore it.

    >>> Format(4, 3, nan="all_ones") == Format.of("e4m3fn")
    True
    >>> Format(4, 3, bias=9).max
    60.0
    """

    __module__ = "fp8kit"

    exponent_bits: int
    mantissa_bits: int
    bias: int
    signed: bool
    infinity: bool
    nan: Nan | None
    zero: bool
    name: str

    if TYPE_CHECKING:  # hidden at run time, so that the dataclass does not make them fields
        _fields: Fields
        _canonical_name: str  # empty for a format that is not built in
        _key: str  # the name that the fields alone give; pickles and exported programs hold these
        # Makes a dtype that ml_dtypes lacks. That needs the compiled core, so `_dtypes` sets it.
        _make_dtype: ClassVar[Callable[[Format], np.dtype[Any]]]

    def __init__(
        self,
        exponent_bits: int,
        mantissa_bits: int,
        *,
        bias: int | None = None,
        signed: bool = True,
        infinity: bool | None = None,
        nan: Nan | None = "ieee",
        zero: bool = True,
        name: str | None = None,
    ) -> None:
        exponent_bits = require_integer("exponent_bits", exponent_bits)
        mantissa_bits = require_integer("mantissa_bits", mantissa_bits)
        require_choice("nan", nan, (*get_args(Nan), None))
        infinity = nan == "ieee" if infinity is None else infinity
        for option, flag in (("signed", signed), ("infinity", infinity), ("zero", zero)):
            if not isinstance(flag, bool | np.bool_):
                raise TypeError(f"{option} must be True or False; got {flag!r}")
        if exponent_bits < 1 or mantissa_bits < 0:
            raise ValueError("a format needs exponent_bits >= 1 and mantissa_bits >= 0")
        if (bits := int(signed) + exponent_bits + mantissa_bits) > 8:
            raise ValueError(
                f"a format has at most 8 bits; sign, exponent and mantissa make {bits}"
            )
        if bias is None:
            bias = (1 << exponent_bits - 1) - 1 + (nan == "negative_zero")
        bias = require_integer("bias", bias)
        fields = Fields(
            exponent_bits, mantissa_bits, bias, nan, bool(infinity), bool(signed), bool(zero)
        )
        for attribute, value in (
            *zip(Fields._fields, fields, strict=True),
            ("name", _choose_name(fields, name)),
            ("_fields", fields),
            ("_canonical_name", CANONICAL_NAMES.get(fields, "")),
            ("_key", _choose_name(fields, None)),
        ):
            object.__setattr__(self, attribute, value)
        _require_consistent(self)

    @staticmethod
    def of(name_or_dtype: FormatLike) -> Format:
        """The format with this name, spelling (in its exact letter case) or dtype.

        >>> Format.of("f8E4M3FN").name
        'float8_e4m3fn'
        """
        if isinstance(name_or_dtype, Format):
            return name_or_dtype
        name = type_name(name_or_dtype)
        if name is None:
            kind = type(name_or_dtype).__name__
            raise TypeError(f"expected a Format, a format's name or a dtype; got {kind}")
        return (name not in ALIASES and _generated(name)) or _built_in(canonical_name(name))

    @property
    def bits(self) -> int:
        """The width of a code. Narrower codes than 8 take the low bits of a byte."""
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def max(self) -> float:
        """The largest finite value."""
        return self._magnitude(self._max_code)

    @property
    def smallest_normal(self) -> float:
        """The smallest positive value with full precision."""
        return math.ldexp(1, self._min_exponent)

    @property
    def smallest_subnormal(self) -> float:
        """The smallest positive value: `smallest_normal` where there are no subnormals."""
        return math.ldexp(1, self._min_exponent - self.mantissa_bits)

    @property
    def eps(self) -> float:
        """The spacing of normal values, relative to the power of two below them."""
        return math.ldexp(1, -self.mantissa_bits)

    @functools.cached_property
    def values(self) -> npt.NDArray[np.float64]:
        """The value of every code, NaN and Inf included, as a read-only float64 array.

        >>> Format.of("e2m1fn").values[:8].tolist()
        [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
        """
        values = [self._magnitude(code) for code in range(self._max_code + 1)]
        values += [math.inf] * self.infinity
        values += [math.nan] * (self._magnitudes - len(values))
        values += [-value for value in values if self.signed]
        if self.nan == "negative_zero":
            values[self._sign_code] = -math.nan
        return np.frombuffer(np.array(values).tobytes(), np.float64)

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype: ml_dtypes' own where that has one, or else one made on first use.

        >>> import numpy as np
        >>> np.array([0.3, 50], Format(4, 3, bias=9).dtype).sum()
        np.float32(48.3125)
        """
        if self._canonical_name not in ML_DTYPES:
            return self._make_dtype()
        import ml_dtypes

        theirs = getattr(ml_dtypes, self._canonical_name, None)  # older versions lack e5m3fnu
        return np.dtype(theirs) if theirs else self._make_dtype()

    @overload
    def name_in(self, system: System) -> str: ...
    @overload
    def name_in(self, system: Literal["dlpack"]) -> int: ...
    def name_in(self, system: str) -> str | int:
        """What another system calls this format. Raises `ValueError` where it has no such type.

        DLPack has type codes instead of names.

        >>> Format.of("e4m3fn").name_in("triton")
        'fp8e4nv'
        """
        require_choice("system", system, (*SPELLINGS, "dlpack"))
        names = DLPACK_CODES if system == "dlpack" else SPELLINGS[system]
        if self._canonical_name not in names:
            raise ValueError(f"{system} has no type for {self.name}")
        return names[self._canonical_name]

    def __eq__(self, other: object) -> bool:
        return self._fields == other._fields if isinstance(other, Format) else NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        if self.name in BUILT_IN:
            return f"Format.of({self.name!r})"
        names = ("bias", "signed", "infinity", "nan", "zero", "name")
        options = ", ".join(f"{option}={getattr(self, option)!r}" for option in names)
        return f"Format({self.exponent_bits}, {self.mantissa_bits}, {options})"

    def __getstate__(self) -> dict[str, Any]:
        return self._fields._asdict() | {"name": self.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Format.__init__(self, **state)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._fields)

    @property
    def _min_exponent(self) -> int:
        return self.zero - self.bias

    @property
    def _magnitudes(self) -> int:
        return 1 << self.exponent_bits + self.mantissa_bits

    @property
    def _sign_code(self) -> int:
        return self._magnitudes if self.signed else 0

    @property
    def _max_code(self) -> int:
        if self.nan == "ieee":
            return self._magnitudes - (1 << self.mantissa_bits) - 1
        return self._magnitudes - 1 - (self.nan == "all_ones") - self.infinity

    @property
    def _overflows_from(self) -> float:
        """Halfway from the max to the value that would come next."""
        return (self.max + self._magnitude(self._max_code + 1)) / 2

    @property
    def _nan_code(self) -> int:
        """The code that a positive NaN is given, or 0 where there is none."""
        if self.nan == "ieee":
            return self._max_code + 1 + (1 << self.mantissa_bits - 1)
        return {"all_ones": self._magnitudes - 1, "negative_zero": self._sign_code, None: 0}[
            self.nan
        ]

    def _magnitude(self, code: int) -> float:
        """An unsigned code's value, as if the exponent went on and no code were special."""
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        if exponent == 0 and self.zero:
            return mantissa * self.smallest_subnormal
        return math.ldexp(1 + mantissa * self.eps, exponent - self.bias)


FormatLike: TypeAlias = Format | TypeLike


def formats() -> tuple[Format, ...]:
    """The built-in formats: ml_dtypes' twelve, then the rest of the IEEE P3109 draft's.

    >>> len(formats())
    40
    """
    return tuple(_built_in(name) for name in BUILT_IN if ALIASES[name] == name)


@cached
def _generated(name: str) -> Format | None:
    """The inverse of the names that `_choose_name` makes up."""
    if not (found := re.fullmatch(r"float\d_e(\d)m(\d)b(-?\d{1,3})(_[a-z_]+)?", name)):
        return None
    exponent_bits, mantissa_bits, bias, facts = found.groups("")
    nan: Any = next(
        (nan for nan in get_args(Nan) if nan in facts), None if "no_nan" in facts else "ieee"
    )
    format = Format(
        int(exponent_bits),
        int(mantissa_bits),
        bias=int(bias),
        signed="unsigned" not in facts,
        infinity=nan == "ieee" or "inf" in facts,
        nan=nan,
        zero="no_zero" not in facts,
    )
    return format if format.name == name else None


@cached
def _built_in(name: str) -> Format:
    return Format(**BUILT_IN[name]._asdict())


def _choose_name(fields: Fields, name: str | None) -> str:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string; got {name!r}")
    if name in ALIASES and BUILT_IN[ALIASES[name]] != fields:
        raise ValueError(f"the name {name!r} belongs to another format; choose another, or None")
    # `dataclasses.replace` passes on a name that was made for the old fields.
    if name is not None and not re.match(r"float\d_e\dm\db-?\d", name):
        return ALIASES.get(name, name)
    if fields in CANONICAL_NAMES:
        return CANONICAL_NAMES[fields]
    facts = {
        "unsigned": not fields.signed,
        "no_zero": not fields.zero,
        "inf": fields.infinity and fields.nan != "ieee",
        fields.nan or "no_nan": fields.nan != "ieee",
    }
    layout = f"e{fields.exponent_bits}m{fields.mantissa_bits}b{fields.bias}"
    bits = fields.signed + fields.exponent_bits + fields.mantissa_bits
    return "_".join([f"float{bits}", layout, *(fact for fact, holds in facts.items() if holds)])


def _require_consistent(format: Format) -> None:
    if format.nan == "ieee" and not (format.infinity and format.mantissa_bits):
        raise ValueError("nan='ieee' needs infinity, and a mantissa bit to tell it from NaN")
    if format.infinity and format.nan is None:
        raise ValueError("a format with infinity needs a NaN")
    if not format.signed and format.nan in ("negative_zero", None):
        raise ValueError("an unsigned format needs nan='all_ones' or nan='ieee'")
    if not format.zero and (format.signed or format.mantissa_bits):
        raise ValueError("zero=False needs an unsigned format with no mantissa bits")
    if format._max_code < format.zero:
        raise ValueError("this format has no positive finite value; give it more bits")
    # The powers of two of the smallest value and of the largest one's leading bit.
    lowest = format._min_exponent - format.mantissa_bits
    highest = (format._max_code >> format.mantissa_bits) - format.bias
    if lowest < -149 or highest > 127:
        raise ValueError(
            f"every value must be exact in float32, but with bias={format.bias} they run from "
            f"2^{lowest} to about 2^{highest}"
        )
