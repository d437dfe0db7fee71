"""Makes a format's dtype, and tells NumPy how it casts."""

import math
import threading
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from fp8kit._backends.native import _core, runtime, settings
from fp8kit._backends.native.calls import plain_cast
from fp8kit._dtypes import _callbacks, _libraries, _loops, _numpy
from fp8kit._dtypes._scalar import scalar_type
from fp8kit._spec.catalogue import ML_DTYPES
from fp8kit._spec.format import Format
from fp8kit._system import at_fork

_SCALAR_TYPES = (t for t in vars(ml_dtypes).values() if np.generic in getattr(t, "__mro__", ()))
_NUMBERS = map(
    np.dtype, (*"?", *np.typecodes["AllInteger"], *np.typecodes["AllFloat"], *_SCALAR_TYPES)
)
# Each once: NumPy can crash where a cast is registered again.
_OTHERS = list({dtype.num: dtype for dtype in _NUMBERS}.values())
# With float16 among them, Python's numbers would promote to that, and 1e5 would overflow.
_WIDER = {np.dtype(code) for code in "fdgFDG"}

_lock = threading.Lock()
at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_made: dict[Format, np.dtype[Any]] = {}


def dtype_of(format: Format) -> np.dtype[Any]:
    """A format's dtype, registered once and shared by equal formats."""
    with _lock:
        if format not in _made:
            _made[format] = _register(Format.of(format._key))
        return _made[format]


def _register(format: Format) -> np.dtype[Any]:
    dtype = _describe(scalar_type(format), format)
    dtype.type.dtype = dtype  # as in ml_dtypes, where the class has it too
    holds_bool = {0, 1} <= set(format.values)
    for other in (*_OTHERS, *_made.values()):
        _numpy.add_cast(dtype, other, dtype, other in _WIDER)
        _numpy.add_cast(other, dtype, dtype, other.kind == "b" and holds_bool)
    for text in "SU":
        _numpy.add_cast(np.dtype(text), dtype, dtype, False)
    _numpy.add_text_casts(type(dtype), type("Unused", (), {}))
    _loops.register(dtype)
    _libraries.introduce(dtype, format)
    _add_finfo(dtype, format)
    np.sctypeDict[format.name] = dtype.type
    return dtype


def _describe(type: type | np.dtype[Any], format: Format) -> np.dtype[Any]:
    values = _loops.byte_values(format)
    ranks = np.unique(values, return_inverse=True)[1].astype(np.uint8)
    packed = settings.pack("encode", plain_cast(format), "float64", True, format, None)
    return _numpy.add_small(type, packed, values.tobytes(), ranks.tobytes(), format._overflows_from)


def _add_finfo(dtype: np.dtype[Any], format: Format) -> None:
    """`nan_to_num` and printing ask `np.finfo`, which knows other types only from its cache."""
    precision = int(-math.log10(format.eps))
    limits = {
        "max": format.max,
        "min": -format.max if format.signed else format.values[0],
        "smallest_normal": format.smallest_normal,
        "smallest_subnormal": format.smallest_subnormal,
    }
    info = object.__new__(np.finfo)
    vars(info).update(
        {name: np.array(value, dtype)[()] for name, value in limits.items()},
        eps=np.float32(format.eps),  # a format need not hold these
        epsneg=np.float32(format.eps / 2),
        resolution=np.float32(10.0**-precision),
        dtype=dtype,
        bits=format.bits,
        precision=3,  # float16's, since NumPy prints with exponents from 10**precision on
        nmant=format.mantissa_bits,
        nexp=format.exponent_bits,
        iexp=format.exponent_bits,
        machep=-format.mantissa_bits,
        negep=-format.mantissa_bits - 1,
        minexp=format._min_exponent,
        maxexp=math.frexp(format.max)[1],
    )
    # Before NumPy 2.4, `smallest_normal` is a property that looks here, and printing needs texts.
    vars(info)["_machar"] = SimpleNamespace(smallest_normal=vars(info)["smallest_normal"])
    for name in (*limits, "eps", "epsneg", "resolution"):
        vars(info)[f"_str_{name}"] = str(vars(info)[name])
    vars(info)["_str_tiny"] = vars(info)["_str_smallest_normal"]
    for finfo in (np.finfo, ml_dtypes.finfo):  # the second is JAX's too
        finfo._finfo_cache[dtype] = info  # type: ignore[union-attr]


_numpy.connect(_core.kernels(runtime.isa), _callbacks)
_libraries.prepare()
for _format in (Format.of(name) for name in ML_DTYPES if hasattr(ml_dtypes, name)):
    _describe(_format.dtype, _format)
