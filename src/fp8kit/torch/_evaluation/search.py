"""Finds few layers to keep as they are, so that a model meets a limit on its KL."""

import itertools
from collections.abc import Callable, Mapping

from fp8kit.torch._evaluation.results import LayerCost, SchemeCost

_SHORTENINGS = 4  # tries at a shorter list, once one has met the limit


def shortest_skip(
    layers: Mapping[str, LayerCost],
    units_of: Mapping[str, str],
    kl: float,
    limit: float,
    measure: Callable[[list[str]], SchemeCost],
) -> tuple[list[str], SchemeCost] | None:
    """The worst layers, with those fused to them, and what was measured without them.

    `units_of` has one name for all layers that must be kept together.
    The shares predict each try, rescaled by the last measurement. One unit at least stays in FP8.
    """
    members: dict[str, list[str]] = {}
    for name in layers:
        members.setdefault(units_of[name], []).append(name)
    shares = {unit: sum(layers[name].share for name in names) for unit, names in members.items()}
    units = sorted(members, key=lambda unit: -shares[unit])
    left = list(itertools.accumulate(shares[unit] for unit in reversed(units)))[::-1]

    failed, met, tried, shortenings = 0, len(units), 0, 0
    best = None
    while failed + 1 < met and shortenings < _SHORTENINGS:
        enough = (n for n in range(failed + 1, met) if kl * left[n] <= limit * left[tried])
        tried = next(enough, met - 1)
        # A layer's experts go by their one name.
        skip = [
            name
            for unit in units[:tried]
            for name in (
                [unit] if members[unit][0].startswith(f"{unit}.") else sorted(members[unit])
            )
        ]
        shortenings += best is not None
        if (kl := (cost := measure(skip)).kl) <= limit:
            met, best = tried, (skip, cost)
        else:
            failed = tried
    return best
