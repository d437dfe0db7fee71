"""Hard inputs, and Hypothesis strategies for formats, layouts and schemes."""

import ml_dtypes
import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

import fp8kit as fp8

from support import oracle

# Beyond the catalogue: the ends of float32's range, and the odd corners of the description.
UNUSUAL = (
    fp8.Format(4, 3, bias=147),
    fp8.Format(4, 3, bias=127, nan="all_ones"),
    fp8.Format(4, 3, bias=126, nan="negative_zero"),
    fp8.Format(4, 3, bias=-112, nan="all_ones"),
    fp8.Format(1, 7, bias=-126, signed=False, nan="all_ones"),
    fp8.Format(2, 5, bias=128, nan=None),
    fp8.Format(1, 3, bias=-127),
    fp8.Format(5, 3, signed=False),
    fp8.Format(3, 0, signed=False, nan="all_ones", infinity=True, zero=False),
    fp8.Format(2, 2, nan="all_ones", infinity=True),
    fp8.Format(1, 0, nan=None),
    fp8.Format(4, 3, nan="all_ones", subnormals=False),
    fp8.Format(3, 2, nan="negative_zero", subnormals=False),
)
FORMATS = fp8.formats() + UNUSUAL
WITH_DTYPE = fp8.formats()[:12]
# Version 0.5 lacks e5m3fnu, and rounds some of e8m0fnu's ties down.
HAS_OLD_ML_DTYPES = ml_dtypes.__version__.startswith("0.5.")
IN_ML_DTYPES = [f for f in WITH_DTYPE if not (HAS_OLD_ML_DTYPES and f.name == "float8_e5m3fnu")]
SCALINGS = [
    *({"scale_format": name} for name in ("float32", "bfloat16", "float16", "e8m0fnu")),
    {"scale_format": "e8m0fnu", "scale_rule": "floor"},
]


def accepted(x, format):
    """Without NaN, where the format would raise on it."""
    return x if format.nan else x[~np.isnan(oracle.widen(x))]


def all_16_bit(name):
    return np.arange(65536, dtype=np.uint16).view(getattr(ml_dtypes, name, name))


def edges(format, dtype):
    """Every value and midpoint with its neighbours, the type's own extremes, and both signs."""
    info = np.finfo(dtype)
    with np.errstate(over="ignore"):
        x = np.append(oracle.breakpoints(format), [info.max, info.tiny, np.nan]).astype(dtype)
        x = np.concatenate([x, np.nextafter(x, dtype(0)), np.nextafter(x, dtype(np.inf))])
    word = np.dtype(f"u{x.itemsize}")
    faintest_nan = (np.array([np.inf], dtype).view(word) + 1).view(dtype)
    x = np.concatenate([x, faintest_nan])
    return accepted(np.concatenate([x, -x]), format)


def random_for(x):
    """Random bits with the extremes well represented."""
    rng = np.random.default_rng(1)
    extremes = rng.choice([0, 1, 32767, 32768, 65535], x.shape)
    others = rng.integers(65536, size=x.shape)
    return np.where(rng.random(x.shape) < 0.5, extremes, others).astype("u2")


def spread_out(rng, shape, format=None):
    """Normal values over many binades, around the format's range."""
    low, high = np.log2([format.smallest_subnormal, format.max]) if format else (-12, 12)
    return rng.standard_normal(shape) * 2.0 ** rng.uniform(low - 3, high + 1, shape)


@st.composite
def formats(draw):
    signed = draw(st.booleans())
    exponent_bits = draw(st.integers(1, 8 - signed))
    mantissa_bits = draw(st.integers(0, 8 - signed - exponent_bits))
    nan = draw(st.sampled_from(["ieee", "all_ones", *["negative_zero", None] * signed]))
    options = {
        "bias": draw(st.none() | st.integers(-128, 150)),
        "infinity": nan == "ieee" or (nan is not None and draw(st.booleans())),
        "zero": signed or mantissa_bits > 0 or draw(st.booleans()),
        "subnormals": draw(st.sampled_from([True, True, False])),
    }
    try:
        return fp8.Format(exponent_bits, mantissa_bits, signed=signed, nan=nan, **options)
    except ValueError:
        return assume(False)


shapes = st.lists(st.sampled_from([0, 1, 1, 2, 3, 5, 8, 17, 32, 33, 70, 130]), max_size=4).filter(
    lambda shape: np.prod(shape) <= 6000
)
dtypes = st.sampled_from(["float64", "float32", "float16", ml_dtypes.bfloat16, "int16", "int64"])


@st.composite
def schemes(draw):
    scale_format = draw(st.sampled_from(["float32", "bfloat16", "float16", "e8m0fnu"]))
    return fp8.Scheme(
        draw(st.sampled_from(fp8.formats()) | formats()),
        draw(
            st.none() | st.lists(st.sampled_from([-1, 1, 2, 3, 16, 32, 40]), min_size=1, max_size=4)
        ),
        scale_format=scale_format,
        scale_rule=draw(st.sampled_from(["ceil", "floor"]))
        if scale_format == "e8m0fnu"
        else "ceil",
    )


@st.composite
def arrays(draw, format=None):
    """Any type and shape: permuted, stepped, reversed, broadcast, byte-swapped or unaligned."""
    shape, dtype = draw(shapes), np.dtype(draw(dtypes))
    if dtype.kind in "fi" and dtype.type is not ml_dtypes.bfloat16 and draw(st.booleans()):
        dtype = dtype.newbyteorder()
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2, 0])) for _ in shape]
    stored = [length * abs(step) if step else 1 for length, step in zip(shape, steps, strict=True)]
    values = np.asarray(spread_out(np.random.default_rng(draw(st.integers(0, 99))), stored, format))
    limit = 30000 if dtype.itemsize == 2 else 1e15 if dtype.kind == "i" else 3e38
    skew = draw(st.integers(0, 1))
    memory = np.zeros(values.size * dtype.itemsize + skew, np.uint8)
    x = memory[skew:].view(dtype).reshape(stored)
    x[...] = np.clip(values, -limit, limit)
    x = np.broadcast_to(x[(..., *(slice(None, None, step or 1) for step in steps))], shape)
    return x.transpose(draw(st.permutations(range(len(shape)))))
