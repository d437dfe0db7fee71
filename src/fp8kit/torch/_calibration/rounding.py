"""Rounds one weight so that its outputs change least: a refit, a search, then error feedback."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8kit._ops import casts
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize, quantize
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme
from fp8kit.torch._calibration.statistics import Statistics

_PANEL = 64  # columns whose errors reach all later ones in one matrix product


def round_weight(
    weight: Tensor, scheme: Scheme, shared: Mapping[str, Any], statistics: Statistics | None
) -> ScaledArray:
    """The codes and scales, on the CPU. `shared` holds any scale that is already settled."""
    if statistics is None:
        return quantize(weight.cpu(), scheme, **shared)
    if statistics.refit is not None:
        weight = weight.addmm(weight, statistics.refit)
    importance = statistics.importance.cpu() if scheme.scale_rule == "search" else None
    plain = quantize(weight.cpu(), scheme, importance=importance, **shared)

    def under_its_scales(elements: Tensor) -> ScaledArray:
        codes = casts.encode(elements.cpu(), scheme.format).view(plain.data.dtype)
        return ScaledArray(codes, plain.scale, scheme, tensor_scale=plain.tensor_scale)

    scales = dequantize(under_its_scales(torch.ones(weight.shape))).to(weight.device)
    order = statistics.order
    elements = _with_feedback(weight.T[order], scales.T[order], statistics.feedback, scheme.format)
    return under_its_scales(elements[order.argsort()].T)


def _with_feedback(columns: Tensor, scales: Tensor, feedback: Tensor, format: Format) -> Tensor:
    """Round a weight's columns in turn, each after it has taken up the errors of those before.

    This is the method of GPTQ, in the form that needs no inverse. Each column is a row here.
    """
    elements, errors = torch.empty_like(columns), torch.empty_like(columns)
    for start in range(0, len(columns), _PANEL):
        panel = slice(start, start + _PANEL)
        targets = columns[panel].addmm(feedback[panel, :start], errors[:start])
        for at, target in enumerate(targets, start):
            target.addmv_(errors[start:at].T, feedback[at, start:at]).div_(scale := scales[at])
            element = casts.round(target, format, overflow="saturate", out=elements[at])
            torch.addcmul(columns[at], element, scale, value=-1, out=errors[at])
    return elements
