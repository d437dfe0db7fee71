"""How a function treats blocks that are zero, tiny, huge or not finite."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fp8kit._ops.scaling import dequantize, quantize
from fp8kit._spec.cast import Rounding
from fp8kit.testing._cast.subject import RefusedError
from fp8kit.testing._quantize import tensor_scales
from fp8kit.testing._quantize.matrices import Floats, Matrices
from fp8kit.testing._quantize.reading import Quantized
from fp8kit.testing._quantize.report import QuantizeExample, mere_remark

Run = Callable[[Floats], Quantized]

_MOST_ERROR = 0.55  # of an element, over its block's amax: more than any rounding or usual clipping
_NEGLIGIBLE = 2.0**-20  # below this amax, a kernel's epsilon may turn blocks into zeros
_FEW, _MANY = 12, 300  # amaxes that are tried if each takes a call, and if many share one


class Treatment(NamedTuple):
    """What becomes of a kind of block, and the name of the fault if that is one."""

    kind: str
    example: QuantizeExample
    fault: str | None = None


Judge = Callable[[str, list[Quantized], Matrices], Treatment]


class Block(NamedTuple):
    """One block's outcome. Its example is of the element with the largest error."""

    example: QuantizeExample
    error: float  # Inf if a value is not finite
    is_zero: bool
    step: float  # the least value but zero that an element can stand for

    @property
    def is_far(self) -> bool:
        return self.error > _MOST_ERROR * self.example.amax


def treatments(run: Run, matrices: Matrices, rounding: Rounding) -> Iterator[Treatment]:
    """Under a tensor scale, a whole tensor of such blocks is a kind of its own."""
    together = _MANY if matrices.count >= _FEW else _FEW
    has_whole = matrices.scheme.tensor_scale

    def alone(amaxes: Floats) -> Iterator[Floats]:
        return (matrices.with_amaxes(np.full(matrices.count, amax)) for amax in amaxes)

    huge = (
        alone(matrices.extremes(True, _FEW))
        if has_whole
        else matrices.holding(matrices.extremes(True, together))
    )
    tiny = partial(_tiny, rounding not in ("nearest_even", "nearest_away", "toward_zero"))
    cases: dict[str, tuple[Judge, Iterator[Floats]]] = {
        "zero block": (_zero, matrices.holding(np.zeros(1))),
        "zero tensor": (_zero, alone(np.zeros(1))),
        "tiny block": (tiny, matrices.holding(matrices.extremes(False, together))),
        "tiny tensor": (tiny, alone(matrices.extremes(False, _FEW))),
        "huge block": (_huge, huge),
        "NaN": (_nonfinite, _with_one(np.nan, matrices)),
        "Inf": (_nonfinite, _with_one(np.inf, matrices)),
    }
    for kind, (judge, inputs) in cases.items():
        if has_whole or not kind.endswith("tensor"):
            try:
                yield judge(kind, list(map(run, inputs)), matrices)
            except RefusedError as error:
                yield Treatment(kind, mere_remark(f"refused ({error})"))


def blocks_of(trials: Iterable[Quantized], matrices: Matrices) -> Iterator[Block]:
    for trial in trials:
        errors = np.nan_to_num(np.abs(trial.values - trial.x), nan=np.inf, posinf=np.inf)
        places, amaxes = (
            matrices.place_of_largest(errors),
            matrices.per_block(np.maximum, np.abs(trial.x)),
        )
        facts = [
            amaxes,
            trial.scales,
            *(each.flat[places] for each in (trial.x, trial.values, errors)),
        ]
        zeros = matrices.per_block(np.logical_and, trial.values == 0).tolist()
        least = matrices.scheme.format.smallest_subnormal * trial.tensor_scale
        for (amax, scale, x, value, error), is_zero in zip(
            np.transpose(facts).tolist(), zeros, strict=True
        ):
            yield Block(QuantizeExample(amax, scale, x, value, ""), error, is_zero, least * scale)


def _our_blocks(trials: list[Quantized], matrices: Matrices) -> Iterator[Block]:
    """What `quantize` makes of the same inputs, under any fixed tensor scale of the function."""
    is_fixed = matrices.scheme.tensor_scale and tensor_scales.is_fixed(trials)
    whole = trials[0].tensor_scale if is_fixed else None
    for trial in trials:
        ours = dequantize(quantize(trial.x, matrices.scheme, tensor_scale=whole), dtype="float64")
        yield from blocks_of([trial._replace(values=ours)], matrices)


def _with_one(value: float, matrices: Matrices) -> Iterator[Floats]:
    """A matrix with this value in its first block, and the same without it."""
    clean = matrices.with_amaxes(np.full(matrices.count, matrices.usual_amax))
    planted = clean.copy()
    planted[0, min(1, matrices.block[1] - 1)] = value
    yield from (planted, clean)


def _said(kind: str, block: Block, remark: str, fault: str | None = None) -> Treatment:
    return Treatment(kind, replace(block.example, remark=remark), fault)


def _zero(kind: str, trials: list[Quantized], matrices: Matrices) -> Treatment:
    block = next(blocks_of(trials, matrices))
    result = "zeros" if block.is_zero else f"{block.example.actual:g}"
    remark = f"it gets the scale {block.example.scale:g}, and gives {result}"
    return _said(kind, block, remark, None if block.is_zero else f"wrong {kind}")


def _tiny(
    rounds_outward: bool, kind: str, trials: list[Quantized], matrices: Matrices
) -> Treatment:
    """A tiny block may become zeros, or its least value if it is rounded outward, but no worse."""
    blocks = sorted(blocks_of(trials, matrices), key=lambda block: -block.example.amax)
    blocks = [block for block in blocks if block.example.amax]
    for block in blocks:
        allowed = max(block.example.amax, block.step if rounds_outward else 0)
        if block.error == np.inf or block.error > 1.01 * allowed:
            return _said(kind, block, _gives(block), f"wrong {kind}")
    first_zero = next((block for block in blocks if block.is_zero), None)
    own = (block for block in _our_blocks(trials, matrices) if block.is_zero)
    end = max((block.example.amax for block in own), default=0)
    is_early = first_zero is not None and first_zero.example.amax > max(_NEGLIGIBLE, 16 * end)
    remark = (
        f"it gives zeros from an amax of {first_zero.example.amax:g} down"
        if first_zero
        else "none becomes zeros"
    )
    if kind.endswith("block"):
        remark += f", and the least scale is {min(block.example.scale for block in blocks):g}"
    return _said(kind, first_zero or blocks[-1], remark, f"wrong {kind}" if is_early else None)


def _huge(kind: str, trials: list[Quantized], matrices: Matrices) -> Treatment:
    """A huge block may be clipped only where the scheme's scales end."""
    pairs = sorted(
        zip(blocks_of(trials, matrices), _our_blocks(trials, matrices), strict=True),
        key=lambda pair: pair[0].example.amax,
    )
    far = [(block, own) for block, own in pairs if block.is_far]
    if spoilt := next((block for block, own in far if block.error > 1.01 * own.error), None):
        return _said(kind, spoilt, _gives(spoilt), f"wrong {kind}")
    if far:
        return _said(
            kind, far[0][0], f"it is clipped from an amax of {far[0][0].example.amax:g} up"
        )
    return _said(kind, pairs[-1][0], f"it is kept up to an amax of {pairs[-1][0].example.amax:g}")


def _nonfinite(kind: str, trials: list[Quantized], matrices: Matrices) -> Treatment:
    """The result must show it, and other blocks must stay right or show it too."""
    trial, _ = trials
    (own, *after), (_, *before) = (blocks_of([each], matrices) for each in trials)
    others = [block for block, clean in zip(after, before, strict=True) if not clean.is_far]
    marked = ~np.isfinite(trial.values.astype(np.float32))  # which a product may overflow
    if not marked[matrices.owner == 0].any():
        return _said(kind, own, f"it becomes {own.example.actual:g}", f"lost {kind}")
    if spoilt := [each for each in others if each.is_far and each.error < np.inf]:
        return _said(
            kind, spoilt[0], f"in another block, {_gives(spoilt[0])}", f"{kind} spoils others"
        )
    if marked[matrices.owner > 0].any():
        return _said(kind, own, "other blocks become NaN or Inf too")
    outcome = f"it becomes {own.example.actual:g}"
    return _said(kind, own, f"its block gets the scale {own.example.scale:g}, and {outcome}")


def _gives(block: Block) -> str:
    example = block.example
    outcome = f"{example.input:g} gives {example.actual:g}"
    return f"{outcome}, with amax {example.amax:g} and scale {example.scale:g}"
