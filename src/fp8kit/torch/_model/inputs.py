"""Rounds the input of a layer that the checkpoint quantizes, and that the model holds wide."""

import functools

from torch import Tensor, nn

from fp8kit._bridges.verbs import dequantize
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint._planning import InputRule


def round_input(layer: nn.Module, rule: InputRule) -> None:
    """Have a layer see its input as a server would. Gradients pass straight through."""
    # The hook takes the rule's fields, so that pickles do not name the rule's class.
    layer.register_forward_pre_hook(functools.partial(_rounded, *rule))


def _rounded(scheme: Scheme, scale: float | None, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    (x,) = inputs
    values: Tensor = dequantize(InputRule(scheme, scale).quantize(x.detach()), dtype=x.dtype)
    return values + (x - x.detach()) if x.requires_grad else values
