"""Where transformers computes something other than what a checkpoint declares."""

import dataclasses
from typing import Any, NamedTuple

from fp8kit.checkpoint._dialects.registry import SUPPORT, writers
from fp8kit.checkpoint._dialects.support import UNSUPPORTED
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._plan import Plan

_WIDENS = "transformers widens this checkpoint as it loads, and leaves its activations wide"


class Departure(NamedTuple):
    """Why transformers' figures for a checkpoint are not a server's.

    Attributes:
        code: That of the warning which reports it.
        is_weights_only: Whether transformers' figures are those of the weights alone.
    """

    code: str
    cause: str
    is_weights_only: bool = True


def departure_from(plan: Plan, config: dict[str, Any] | None) -> Departure | None:
    """How transformers departs from a plan that is stored with this config, if it does."""
    rounded = [name for name, layer in plan.layers.items() if layer.inputs]
    if not (rounded or plan.cache):
        return None
    settings = dataclasses.replace(plan.source, config=config).quantization
    if any(w.widening and w.widening.items() <= settings.items() for w in writers(one_file=False)):
        return Departure("config-mended", _WIDENS)
    if SUPPORT.get(str(settings.get("quant_method")), UNSUPPORTED).transformers.has_gpu_path:
        return Departure("server-figures", f"on a CPU, {_WIDENS}")
    known = architecture_of(plan.source)
    if known and any(x and x.kind == "stack" for x in map(known.own.place, rounded)):
        cause = "transformers stacks the experts as it loads, and leaves their inputs wide"
        return Departure("server-figures", cause, is_weights_only=False)
    return None
