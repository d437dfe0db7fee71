"""Finds what each scheme costs each layer once it is calibrated, so that a budget can be spent.

Plain rounding would mislead: it harms attention most, and calibration mends attention best.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.checkpoint._planning import Damage, Ladder, Scales, Store, instead_of_nearest
from fp8kit.torch._calibration.sweep import Sweep
from fp8kit.torch._calibration.tokens import one_by_one
from fp8kit.torch._model.damage import measure_damage
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress, Text

_NAME = "damage"
_MOST_TOKENS = 4096  # for rounding, and as many for measuring


def stored_damage(store: Store, ladder: Ladder) -> Damage | None:
    """What an earlier run's survey found."""
    if not (found := store.get(_NAME)):
        return None
    return {
        scheme: dict(zip(rung.plan.layers, found[scheme].tolist(), strict=True))
        for scheme, rung in ladder.rungs.items()
    }


def survey(
    original: SimulatedModel,
    ladder: Ladder,
    batches: Sequence[Tensor],
    store: Store,
    scales: Scales | None,
    progress: Progress,
) -> Damage:
    """Round each layer by itself in each scheme on some of the text, and measure it on the rest."""
    windows = one_by_one(batches)
    ends = torch.tensor([window.numel() for window in windows]).cumsum(0)
    count = max(1, int((ends <= min(_MOST_TOKENS, int(ends[-1]) // 2)).sum()))
    drafts = {scheme: store.part(f"survey of {scheme}") for scheme in ladder.rungs}
    plans = {}
    for scheme, (plan, *_) in ladder.rungs.items():
        sweep = Sweep(original, plan, drafts[scheme], scales, progress, f"Trying {scheme}")
        sweep.run(windows[:count], store, int(ends[-1]), in_turn=False)
        plans[scheme] = instead_of_nearest(plan, drafts[scheme])
    text = Text.of(windows[count : 2 * count] or windows)
    damage = measure_damage(original, plans, text, progress)
    store.put(_NAME, **{scheme: list(each.values()) for scheme, each in damage.items()})
    for part in drafts.values():
        part.clear()
    return damage
