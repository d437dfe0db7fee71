"""Fits a result into a budget: the best mix whose bits, or whose files, stay within it."""

import math
from fractions import Fraction

from fp8kit._spec.messages import as_keywords
from fp8kit.checkpoint._planning.budget import Budget
from fp8kit.checkpoint._planning.ladder import Damage, Ladder
from fp8kit.checkpoint._planning.prepared import Prepared
from fp8kit.checkpoint._results import CheckpointError


def fitted(prepared: Prepared, ladder: Ladder, damage: Damage, budget: Budget) -> Prepared:
    """It raises if no mix is small enough, or if the model is so as it is."""
    smallest = prepared.with_mix(ladder.smallest())
    least = smallest.draft.linear_bytes
    if budget.size is None:
        room = ladder.room_for(budget.bits or 0)
        enough: dict[str, object] = {"bits": math.ceil(1000 * smallest.draft.bits) / 1000}
    else:
        room = least + budget.size - (total := smallest.most_bytes)
        enough = {"size": _rounded_up(total)}
    if room < least:
        message = f"no mix of this model is that small: the least is {as_keywords(enough)}"
        scheme, rung = next(iter(ladder.rungs.items()))
        if rung.linear_bytes < least and rung.review.faults:
            message += f". More {scheme} needs `force=True`, as {rung.review.faults[0].cause}"
        raise CheckpointError(message)
    if room >= sum(weight.nbytes for weight in smallest.draft.linears):
        raise CheckpointError(
            "the model fits that budget with no layer quantized: give a lower one"
        )
    while True:
        best = prepared.with_mix(ladder.best(damage, room))
        if budget.size is None or (excess := best.most_bytes - budget.size) <= 0:
            return best
        room = best.draft.linear_bytes - excess  # a mix has a longer config


def _rounded_up(count: int) -> str:
    """A size as `size` takes it, with four or five digits."""
    power = min(4, max(1, (len(str(count)) - 1) // 3))
    places = 2 if count >= 10 * 1000**power else 3
    return f"{math.ceil(Fraction(count * 10**places, 1000**power)) / 10**places}{' kMGT'[power]}B"
