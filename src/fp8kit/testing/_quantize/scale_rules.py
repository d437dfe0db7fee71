"""Which rule gives the scales that a function chose."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import numpy.typing as npt

from fp8kit._ops.casts import round
from fp8kit._spec.cast import Rounding
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, scale_type
from fp8kit.testing._quantize.matrices import Floats, Matrices
from fp8kit.testing._quantize.reading import Quantized

FoundRule = Literal["ceil", "nearest", "floor", "even", "ceil_of_amax", "power_of_two", "search"]
# From a block's amax over the tensor scale, to its scale.
Rule = Callable[[Floats], Floats]

# Kernels divide by reciprocals and take logarithms, so a scale may be that of a nearby amax.
_SLACK = 2.0**-17
_LEAST_GAINS = 0.01  # the share of blocks that a search must improve


def rules_of(scheme: Scheme) -> dict[FoundRule, Rule]:
    """The rules that are in use for a scheme's type of scale, its own first."""
    format, kind = scheme.format, scale_type(scheme)
    top_power = 2.0 ** math.floor(math.log2(format.max))
    unlimited = Format(8, format.mantissa_bits, nan="all_ones", infinity=True, bias=128)

    def to_power(x: Floats, way: Callable[[Floats], Floats]) -> Floats:
        return np.exp2(way(np.log2(x)))

    def in_type(rounding: Rounding) -> Rule:
        return lambda amax: round(
            amax / format.max, kind.element, rounding=rounding, overflow="saturate"
        )

    rules: dict[FoundRule, Rule]
    if kind.powers_of_two:
        rules = {
            "ceil": lambda amax: to_power(amax / format.max, np.ceil),
            "floor": lambda amax: to_power(amax, np.floor) / top_power,
            "even": lambda amax: rules["floor"](round(amax, unlimited, rounding="nearest_away")),
            "ceil_of_amax": lambda amax: to_power(amax, np.ceil) / top_power,
        }
    else:
        rules = {
            "ceil": in_type("toward_positive"),
            "nearest": in_type("nearest_even"),
            "floor": in_type("toward_zero"),
            "power_of_two": lambda amax: to_power(amax / format.max, np.ceil),
        }
    own = _plain_rule(scheme)
    return {own: rules[own]} | rules


def misfits(rule: Rule, trial: Quantized, matrices: Matrices) -> npt.NDArray[np.bool_]:
    """The blocks whose scales the rule does not give."""
    amax = _amax(trial, matrices)
    low, high = (rule(amax * (1 + side * _SLACK)) for side in (-1, 1))
    if scale_type(matrices.scheme).is_narrow:  # a scale may be kept normal, or be subnormal
        high = np.maximum(high, Format.of(matrices.scheme.scale_format).smallest_normal)
    # Under too small a tensor scale, the rule saturates and the block is clipped.
    is_clipped = amax > 2 * trial.scales * matrices.scheme.format.max * (1 + _SLACK)
    return np.asarray(~((low <= trial.scales) & (trial.scales <= high)) | is_clipped)


def expected_scales(rule: Rule, trial: Quantized, matrices: Matrices) -> Floats:
    return rule(_amax(trial, matrices))


def best_rule(trials: Sequence[Quantized], matrices: Matrices) -> tuple[FoundRule, bool]:
    """The rule that fits most blocks, and whether it fits half of them."""
    rules = rules_of(matrices.scheme)
    shares = {
        name: np.mean([misfits(rule, trial, matrices) for trial in trials])
        for name, rule in rules.items()
    }
    best = min(shares, key=lambda name: shares[name])
    plain = rules[_plain_rule(matrices.scheme)]
    if shares[best]:
        gains = np.concatenate([_gains(plain, trial, matrices) for trial in trials])
        # A scale that is merely a power of two too large changes no error, and is no search.
        if (gains >= 0).all() and (gains > 0).mean() > _LEAST_GAINS:
            return "search", True
    return best, bool(shares[best] <= 0.5)


def _plain_rule(scheme: Scheme) -> FoundRule:
    if scheme.scale_rule != "search":
        return scheme.scale_rule
    return "nearest" if scale_type(scheme).is_narrow else "ceil"


def _amax(trial: Quantized, matrices: Matrices) -> Floats:
    return np.asarray(matrices.per_block(np.maximum, np.abs(trial.x)) / trial.tensor_scale)


def _gains(plain: Rule, trial: Quantized, matrices: Matrices) -> Floats:
    """For each block: 1, 0 or -1 if its squared error is below, at or above the plain rule's."""

    def errors(scales: Floats) -> Floats:
        multipliers = (scales * trial.tensor_scale)[matrices.owner]
        nearest = round(
            np.nan_to_num(trial.x / multipliers), matrices.scheme.format, overflow="saturate"
        )
        return matrices.per_block(np.add, (nearest * multipliers - trial.x) ** 2)

    usual = expected_scales(plain, trial, matrices)
    ours, theirs = errors(usual), errors(trial.scales)
    slack = 1e-4 * ours + 1e-10 * matrices.per_block(np.add, trial.x**2)
    return np.where(theirs <= ours + slack, theirs < ours - slack, -1.0)
