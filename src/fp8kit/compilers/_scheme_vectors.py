"""Hard blocks with their expected scales and codes, for test benches in any language."""

import math
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._ops.casts import round
from fp8kit._spec import reference
from fp8kit._spec.cast import Rounding
from fp8kit._spec.elements import FLOATS
from fp8kit._spec.format import Format
from fp8kit._spec.hard_inputs import ladder
from fp8kit._spec.scheme import Scheme, scale_type
from fp8kit.compilers._vectors import as_csv, decimal, hexadecimal, random_stream

Floats = npt.NDArray[np.float64]

_LONGEST = 128  # elements of a block. A larger one is partial, or a short axis.


def scheme_vectors(
    scheme: Scheme,
    source: str = "float32",
    target: str = "float32",
    rounding: Rounding = "nearest_even",
    seed: int | None = None,
) -> str:
    """CSV with a header, and a row for each element. `docs/testing.md` lists the columns."""
    random_of = random_stream(rounding, seed)
    kind, result = Format.of(scale_type(scheme).element), NUMPY.dtype(target)
    rows: list[dict[str, str]] = []
    for array_number, array in enumerate(_arrays(scheme, source)):
        whole = reference.tensor_scale(array.tolist(), scheme) if scheme.tensor_scale else 1.0
        for block_number, block in enumerate(array):
            scale = reference.block_scale(block.tolist(), scheme, whole)
            multiplier = reference.multiplier(scale, whole)
            for column, value in enumerate(block.tolist()):
                random = random_of(block_number * len(block) + column)
                code = reference.quantize(value, multiplier, scheme.format, rounding, random)
                back = reference.dequantize(code, multiplier, scheme.format, target)
                row = {"array": str(array_number), "block": str(block_number)}
                row |= {
                    "bits": hexadecimal(np.array(value).astype(NUMPY.dtype(source))),
                    "value": decimal(value),
                }
                if rounding == "stochastic":
                    row["random"] = hexadecimal(np.uint16(random))
                row["code"] = hexadecimal(np.uint8(code))
                row["scale"] = hexadecimal(np.array(reference.encode(scale, kind), kind._code_type))
                if scheme.tensor_scale:
                    row["tensor_scale"] = hexadecimal(np.float32(whole))
                rows.append(row | {"dequantized": hexadecimal(np.array(back).astype(result))})
    return as_csv(rows)


def _arrays(scheme: Scheme, source: str) -> Iterator[Floats]:
    """Matrices with a block in each row. There are several only under a tensor scale."""
    format, sizes = scheme.format, scheme.block or (-1,)
    length = _LONGEST if -1 in sizes else min(math.prod(sizes), _LONGEST)
    narrow = Format.of("float32" if source == "float64" else source)
    wide = FLOATS[narrow.name]
    steps = ladder(format)[:-2]
    hard = np.unique(np.append(steps, steps[:-1] + np.diff(steps) / 2)) / format.max

    def block(amax: float, start: int) -> Floats:
        """The amax, and then the format's values and ties under a scale of `amax / max`."""
        shares = np.append(1, hard.take(np.arange(length - 1) + start * (length - 1), mode="wrap"))
        signs = np.where((np.arange(length) + start) % 3 == 1, -1, 1)
        return np.asarray(round(np.roll(shares * signs, start) * amax, narrow, overflow="saturate"))

    def next_to(amax: float, side: int) -> float:
        return narrow._value(reference.encode(amax, narrow, overflow="saturate") + side)

    def blocks(amaxes: list[float]) -> Floats:
        return np.stack([block(amax, at) for at, amax in enumerate(amaxes)])

    # Under a tensor scale, the largest of these makes that a power of two.
    unit = math.ldexp(math.frexp(format.max)[0], -1)
    amaxes = [unit] * -(-len(hard) // max(length - 1, 1)) + [448 * unit, 0.0]
    for border in unit, 0.5, 0.875, unit * 17 / 16, unit * 19 / 16:  # where a scale rule steps
        amaxes += [next_to(border, side) for side in (-1, 0, 1)]
    amaxes += [unit * 2.0**-power for power in (5, 6, 7, 9, 10, 12)] + [0.3, 100.0]
    usual = blocks(amaxes)
    special = blocks([unit] * 3)
    special[:, -1] = np.inf, -np.inf, np.nan
    ends = [wide.smallest_subnormal * factor for factor in (1, 7)]
    ends += [narrow.smallest_normal * factor for factor in (1, 3, 64)] + [wide.max / 3, wide.max]
    if scheme.tensor_scale:
        yield from (np.concatenate([usual, special]), blocks([0.0]), blocks([0.77, 0.3, 1e-3]))
        yield from (blocks([amax, amax / 5]) for amax in ends)
    else:
        yield np.concatenate([usual, special, blocks(ends)])
