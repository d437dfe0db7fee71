"""The best mixes of NVFP4, FP8 and wide layers at a few sizes, with plain rounding."""

from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._planning import Source, ladder_of
from fp8kit.torch._evaluation.variants import Variant
from fp8kit.torch._model.damage import measure_damage
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.text import Progress, Text

_BITS = (5, 6, 8, 12)  # besides the fewest that there can be


def best_mixes(
    source: Source, original: SimulatedModel, weights_only: bool, text: Text, progress: Progress
) -> dict[str, Variant]:
    """Those that can be written, from the smallest, each by a name such as "4.98 bits"."""
    try:
        ladder = ladder_of(source, weights_only)
    except CheckpointError:  # the dialect that mixes has no layer of this model
        return {}
    plans = {scheme: rung.plan for scheme, rung in ladder.rungs.items()}
    damage = measure_damage(original, plans, text, progress)
    mixes = [ladder.smallest(), *(ladder.best(damage, ladder.room_for(bits)) for bits in _BITS)]
    drafts = {f"{float(x.bits):.3g} bits": x for _, x in mixes if not x.review.faults}
    return {name: Variant(original.under(x.plan), x.size, x) for name, x in drafts.items()}
