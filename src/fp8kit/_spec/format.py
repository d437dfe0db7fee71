"""`Format`: the one description that everything else follows from."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeAlias, get_args, overload

import numpy as np
import numpy.typing as npt

from fp8kit._spec.cache import cached
from fp8kit._spec.catalogue import BUILT_IN, CANONICAL_NAMES, ML_DTYPES, P3109, Fields, Nan
from fp8kit._spec.naming import choose_name, default_name, fields_named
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
    """A floating-point format of at most 32 bits, whose values are all exact in float32.

    A code with exponent field `e` and mantissa field `m` stands for
    `(1 + m / 2**mantissa_bits) * 2**(e - bias)`. Field 0 holds zero and the subnormals.
    Schemes, fp8kit's own dtypes and the compilers' output take formats of at most 8 bits.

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
        subnormals: False leaves no value between zero and the smallest normal one, and every code
            with exponent field 0 stands for zero. Without mantissa bits it changes nothing.
        name: For display. Equality and hashing ignore it.

    >>> Format(4, 3, nan="all_ones") == Format.of("e4m3fn")
    True
    >>> Format(4, 3, bias=9).max
    60.0
    >>> Format(8, 7) == Format.of("bfloat16")
    True
    """

    __module__ = "fp8kit"

    exponent_bits: int
    mantissa_bits: int
    bias: int
    signed: bool
    infinity: bool
    nan: Nan | None
    zero: bool
    subnormals: bool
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
        subnormals: bool = True,
        name: str | None = None,
    ) -> None:
        exponent_bits = require_integer("exponent_bits", exponent_bits)
        mantissa_bits = require_integer("mantissa_bits", mantissa_bits)
        require_choice("nan", nan, (*get_args(Nan), None))
        infinity = nan == "ieee" if infinity is None else infinity
        flags = {"infinity": infinity, "signed": signed, "zero": zero, "subnormals": subnormals}
        for option, flag in flags.items():
            if not isinstance(flag, bool | np.bool_):
                raise TypeError(f"{option} must be True or False; got {flag!r}")
        if exponent_bits < 1 or mantissa_bits < 0:
            raise ValueError("a format needs exponent_bits >= 1 and mantissa_bits >= 0")
        if (bits := int(signed) + exponent_bits + mantissa_bits) > 32:
            raise ValueError(
                f"a format has at most 32 bits; sign, exponent and mantissa make {bits}"
            )
        if bias is None:
            bias = (1 << exponent_bits - 1) - 1 + (nan == "negative_zero")
        bias = require_integer("bias", bias)
        flags["subnormals"] = subnormals or not mantissa_bits  # so that equal formats are equal
        fields = Fields(exponent_bits, mantissa_bits, bias, nan, *map(bool, flags.values()))
        for attribute, value in (
            *zip(Fields._fields, fields, strict=True),
            ("name", choose_name(fields, name)),
            ("_fields", fields),
            ("_canonical_name", CANONICAL_NAMES.get(fields, "")),
            ("_key", default_name(fields)),
        ):
            object.__setattr__(self, attribute, value)
        _require_consistent(self)

    @staticmethod
    def of(name_or_dtype: FormatLike) -> Format:
        """The format with this name, spelling (in its exact letter case) or dtype.

        Besides `formats()`, it knows `"float16"`, `"bfloat16"`, `"tf32"` and `"float32"`, P3109's
        names at every width, and names such as `"e5m6"` for IEEE-style formats of 10 bits or more.

        >>> Format.of("f8E4M3FN").name
        'float8_e4m3fn'
        >>> Format.of("Binary12p7se").bits, Format.of("e5m6").max
        (12, 65024.0)
        """
        if isinstance(name_or_dtype, Format):
            return name_or_dtype
        name = type_name(name_or_dtype)
        if name is None:
            kind = type(name_or_dtype).__name__
            raise TypeError(f"expected a Format, a format's name or a dtype; got {kind}")
        return (name not in ALIASES and _spelled_out(name)) or _built_in(canonical_name(name))

    @property
    def bits(self) -> int:
        """The width of a code. It takes the low bits of a uint8, a uint16 or a uint32."""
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
        return self.smallest_normal * (self.eps if self.subnormals else 1)

    @property
    def eps(self) -> float:
        """The spacing of normal values, relative to the power of two below them."""
        return math.ldexp(1, -self.mantissa_bits)

    @functools.cached_property
    def values(self) -> npt.NDArray[np.float64]:
        """The value of every code, NaN and Inf included, as a read-only float64 array.

        A format of more than 20 bits raises `ValueError`: use `decode` on the codes that you need.

        >>> Format.of("e2m1fn").values[:8].tolist()
        [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
        """
        if self.bits > 20:
            raise ValueError(f"{self} has too many values to list: use decode() on some codes")
        values = list(map(self._value, range(1 << self.bits)))
        return np.frombuffer(np.array(values).tobytes(), np.float64)

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype: ml_dtypes' own where that has one, or else one made on first use.

        Above 8 bits only float16, bfloat16 and float32 have one, and the others raise `ValueError`.

        >>> import numpy as np
        >>> np.array([0.3, 50], Format(4, 3, bias=9).dtype).sum()
        np.float32(48.3125)
        """
        import ml_dtypes

        if self.bits > 8:
            return np.dtype(getattr(ml_dtypes, self._array_type, self._array_type))
        if self._canonical_name not in ML_DTYPES:
            return self._make_dtype()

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
        byte_format(self, "name_in")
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
        if self._has_short_name:
            return f"Format.of({self.name!r})"
        names = "bias", "signed", "infinity", "nan", "zero", "subnormals", "name"
        state = self.__getstate__()
        options = ", ".join(f"{option}={state[option]!r}" for option in names if option in state)
        return f"Format({self.exponent_bits}, {self.mantissa_bits}, {options})"

    def __getstate__(self) -> dict[str, Any]:
        """The arguments that make it again. Files hold them, with `subnormals` only if false."""
        state = self._fields._asdict() | {"name": self.name}
        if self.subnormals:
            del state["subnormals"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        Format.__init__(self, **state)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._fields)

    @property
    def _has_short_name(self) -> bool:
        """Whether its name is one that users write, and that `Format.of` knows."""
        return self.name in BUILT_IN or (self.name != self._key and bool(fields_named(self.name)))

    @property
    def _code_type(self) -> str:
        return "uint8" if self.bits <= 8 else "uint16" if self.bits <= 16 else "uint32"

    @property
    def _array_type(self) -> str:
        """The float type whose arrays hold this format, which has more than 8 bits."""
        if self._canonical_name not in ("float16", "bfloat16", "float32"):
            raise ValueError(
                f"{self} has no dtype, since above 8 bits only float16, bfloat16 and float32 do: "
                "use round() for its values, or encode() for its codes"
            )
        return self._canonical_name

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
    def _least_code(self) -> int:
        """The code of the smallest positive value."""
        return int(self.zero) if self.subnormals else 1 << self.mantissa_bits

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
            return mantissa * self.smallest_subnormal * self.subnormals
        return math.ldexp(1 + mantissa * self.eps, exponent - self.bias)

    def _value(self, code: int) -> float:
        """The value of any code."""
        magnitude, sign = code % self._magnitudes, -1 if code & self._sign_code else 1
        if magnitude > self._max_code:
            is_infinite = self.infinity and magnitude == self._max_code + 1
            return math.copysign(math.inf if is_infinite else math.nan, sign)
        if self.nan == "negative_zero" and magnitude < self._least_code:
            return -math.nan if code == self._sign_code else 0.0
        return sign * self._magnitude(magnitude)


FormatLike: TypeAlias = Format | TypeLike


def formats() -> tuple[Format, ...]:
    """The built-in byte formats: ml_dtypes' twelve, then the IEEE P3109 draft's other 8-bit ones.

    >>> len(formats())
    40
    """
    return tuple(_built_in(name) for name in ML_DTYPES | P3109 if ALIASES[name] == name)


def byte_format(format: FormatLike, user: str) -> Format:
    """`Format.of`, for a feature that takes formats of at most 8 bits. `user` names it."""
    if (known := Format.of(format)).bits > 8:
        raise ValueError(
            f"{user} takes formats of at most 8 bits, and {known} has {known.bits}. Wider formats "
            "are for cast, round, encode, decode and Accumulator"
        )
    return known


@cached
def _spelled_out(name: str) -> Format | None:
    if (fields := fields_named(name)) is None:
        return None
    try:
        return Format(**fields._asdict(), name=name.lower())
    except ValueError as error:
        raise ValueError(f"fp8kit cannot take {name}: {error}") from None


@cached
def _built_in(name: str) -> Format:
    return Format(**BUILT_IN[name]._asdict())


def _require_consistent(format: Format) -> None:
    if format.nan == "ieee" and not (format.infinity and format.mantissa_bits):
        raise ValueError("nan='ieee' needs infinity, and a mantissa bit to tell it from NaN")
    if format.infinity and format.nan is None:
        raise ValueError("a format with infinity needs a NaN")
    if not format.signed and format.nan in ("negative_zero", None):
        raise ValueError("an unsigned format needs nan='all_ones' or nan='ieee'")
    if not format.zero and (format.signed or format.mantissa_bits):
        raise ValueError("zero=False needs an unsigned format with no mantissa bits")
    if format._max_code < format._least_code:
        raise ValueError("this format has no positive finite value; give it more bits")
    if format.mantissa_bits > 23:
        raise ValueError(
            "every value must be exact in float32, which has 23 mantissa bits; got "
            f"{format.mantissa_bits}"
        )
    # The powers of two of the finest spacing and of the largest one's leading bit.
    lowest = format._min_exponent - format.mantissa_bits
    highest = (format._max_code >> format.mantissa_bits) - format.bias
    if lowest < -149 or highest > 127:
        raise ValueError(
            f"every value must be exact in float32, but with bias={format.bias} they run from "
            f"2^{lowest} to about 2^{highest}"
        )
