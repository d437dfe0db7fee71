"""What `calibrate` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fp8kit.checkpoint import Summary
from fp8kit.torch._model.measure import Measure


@dataclass(frozen=True, kw_only=True)
class Calibration(Summary):
    """A `Summary`, with what calibration gained. After a dry run, nothing has been measured.

    Attributes:
        bits: For each weight of the linear layers, with their scales.
        measure: How outputs were compared with the original model's: the mean KL divergence, or
            for a model that gives no distribution, the squared error over the outputs' squares.
        divergence: That measure for the result, with the activations and cache it declares.
        plain_divergence: The same with each weight rounded as `checkpoint.quantize` rounds it.
        tokens: How many tokens the codes and scales were chosen on.
        held_out: How many others they were measured on.
        fallbacks: The weights that got a search for scales and no more, each with the reason.
    """

    __module__ = "fp8kit.torch"

    bits: float = 0.0
    measure: Measure | None = None
    divergence: float | None = None
    plain_divergence: float | None = None
    tokens: int = 0
    held_out: int = 0
    fallbacks: Mapping[str, str] = field(default_factory=dict)
