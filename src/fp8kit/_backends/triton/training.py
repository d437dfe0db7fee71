"""What a training step needs beside products: operands for both of them, and amax histories."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8kit._backends.libraries.torch import words_of
from fp8kit._backends.protocol import BothWays, Operand, Parts, Random
from fp8kit._backends.triton import cards, constants, probes, training_kernels
from fp8kit._backends.triton.launch import Launcher, UntrustedError, launcher, zeros
from fp8kit._spec import geometry
from fp8kit._spec.cast import Cast
from fp8kit._spec.elements import FLOATS, Element
from fp8kit._spec.scheme import Scheme, scale_type

_SIDE = 128  # of a tile, and so of the largest block


class _Plan(NamedTuple):
    """The kernels for one scheme. Sizes are run-time values, so it serves any number of tokens."""

    span: str
    measure: Launcher | None
    quantize: Launcher


def quantize_both(x: Operand, cast: Cast, random: Random, target: BothWays) -> bool:
    """See `Backend.quantize_both`. It takes two launches where maxima must be found first."""
    source, delay = words_of(x.array).contiguous(), target.delay
    (rows, columns), device = source.shape, source.device
    measured = delay is None or not delay.is_filled
    has_fp8 = cards.card_of(device).has_fp8
    kind = target.scheme, cast, x.element, measured, columns % 8 == 0
    plan = _plan(has_fp8, *kind)
    if plan is None or not source.numel() or max(rows, columns) * _SIDE >= 2**31:  # tiles use int32
        return False
    programs, maxima = -(-rows // _SIDE) * -(-columns // _SIDE), None
    if plan.span != "block":
        maxima = zeros(rows + columns if plan.span == "line" else 2, device)
    if plan.measure:
        plan.measure(programs, source, maxima, rows, columns)
    history = (words_of(delay.peak), words_of(delay.amax)) if delay else (None, None)
    seed = random.seed if cast.rounding == "stochastic" else None
    if isinstance(seed, int):  # drawn on the host
        seed = torch.full((), (seed + 2**63) % 2**64 - 2**63, device=device)
    ways = *_pointers(target.rows, plan), *_pointers(target.columns, plan)
    arguments: tuple[Any, ...] = programs, source, *ways, maxima, *history, seed, rows, columns
    try:
        plan.quantize(*arguments)
    except UntrustedError:
        in_integers = _plan(False, *kind)
        assert in_integers is not None
        in_integers.quantize(*arguments)
    return True


def _pointers(way: Parts | None, plan: _Plan) -> tuple[Any, Any, Any]:
    if way is None:
        return None, None, None
    strides = way.scale.stride() if plan.span == "block" else None
    return words_of(way.data.array), words_of(way.scale), strides


@functools.lru_cache(maxsize=256)
def _plan(
    has_fp8: bool, scheme: Scheme, cast: Cast, source: Element, measured: bool, aligned: bool
) -> _Plan | None:
    block = geometry.block_at_rank(scheme, 2)
    span = {(-1, -1): "matrix", (1, -1): "line"}.get((block[0], block[1]), "block")
    if source not in FLOATS or (span == "block" and any(n < 1 or _SIDE % n for n in block)):
        return None
    warps, encoding = 8, constants.device_encoding(cast, has_fp8)
    shared = {"HEIGHT": _SIDE, "WIDTH": _SIDE, "SPAN": span, "SOURCE": constants.stored(source)}
    measures = measured and span != "block"
    return _Plan(
        span,
        launcher(training_kernels.measure_both, warps, **shared) if measures else None,
        launcher(
            training_kernels.quantize_both,
            warps,
            # So that two programs fit a multiprocessor, and one loads while the other computes.
            registers=128 if encoding.hardware else None,
            probe=probes.TwoWays(source, cast, scheme, span, _SIDE) if encoding.hardware else None,
            **shared,
            TALL=block[0],
            WIDE=block[1],
            MEASURED=measured,
            ALIGNED=aligned and cast.rounding == "stochastic",
            SCALE=constants.stored(scale_type(scheme).element),
            SCALING=constants.scaling(scheme),
            CAST=encoding,
        ),
    )


def advance(histories: Tensor, seen: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """New histories, (layers, roles, length), and their maxima, (layers, 4), in one launch."""
    new, peaks = torch.empty_like(histories), histories.new_empty(len(histories), 4)
    arrays, kernel = (
        map(words_of, (histories, new, peaks)),
        launcher(training_kernels.advance, STEP=1024),
    )
    kernel(len(histories), *arrays, tuple(map(words_of, seen)), histories.shape[2])
    return new, peaks
