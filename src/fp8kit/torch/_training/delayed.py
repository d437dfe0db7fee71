"""Delayed scaling's rule: which magnitude a tensor's scale is computed from.

The back ends' kernels fuse the rule for training into their one pass over a matrix. See `Delay`.
"""

import torch
from torch import Tensor

from fp8kit._backends.protocol import Delay
from fp8kit._spec.recipe import ROLES, Role
from fp8kit.torch._training.history import History


def scale_basis(peak: Tensor, amax: Tensor, training: bool) -> Tensor:
    """The magnitude that a scale must hold, given the history's peak and the tensor's own amax.

    Training takes the peak, unless the history is empty. Evaluation never corrects a history, so
    it covers the amax too. Inf or NaN gives NaN, since the format may have neither.
    """
    return (peak.where(peak > 0, amax) if training else peak.maximum(amax)) + amax * 0


def delay_for(
    x: Tensor, role: Role, peaks: Tensor, history: History | None, training: bool
) -> Delay:
    """What a back end needs to scale one of a layer's operands."""
    if history:
        peaks = history.peaks_for_call(peaks, role, training)
    row = ROLES.index(role)
    peak, amax = peaks[row : row + 1].to(x.device), x.new_empty(1, dtype=torch.float32)
    if training:
        return Delay(peak, history is not None and history.is_filled(peaks, row), amax)
    if role == "gradient":  # in evaluation it takes its own amax, as under an empty history
        return Delay(torch.zeros_like(peak), False, amax)
    return Delay(scale_basis(peak, amax_of(x), training).nan_to_num(0), False, amax)


def amax_of(x: Tensor) -> Tensor:
    """The largest magnitude as a float32 number, which is 0 if x is empty."""
    if not x.numel():
        return x.new_zeros((), dtype=torch.float32)
    # torch has no arithmetic on FP8, and a frozen weight may be that.
    low, high = (x.detach().float() if x.element_size() == 1 else x.detach()).aminmax()
    return torch.maximum(-low, high).float()
