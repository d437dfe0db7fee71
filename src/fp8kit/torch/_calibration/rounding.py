"""Rounds one weight so that the model's outputs change least: a refit, then error feedback.

Along a row, this is the method of GPTQ, in the form that needs no inverse. Each row also takes up
the errors of the rows before it in its group. The core rounds a panel of columns, and one matrix
product carries the errors of all earlier panels into the next.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8kit._backends.native.feedback import (
    COLUMNS,
    LONGEST_SEARCHED_BLOCK,
    ScaleChoice,
    round_panel,
)
from fp8kit._ops import casts
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize, quantize
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, scale_type
from fp8kit.torch._calibration.statistics import Feedback, Statistics


def searched_block(scheme: Scheme, width: int) -> int:
    """The length of the blocks that choose their scales as they are rounded, or else 1."""
    rows, length = scheme.block or (0, 0)
    is_short = rows == 1 and 0 < length <= LONGEST_SEARCHED_BLOCK and not width % length
    is_coded = isinstance(scale_type(scheme).element, Format)
    return length if scheme.scale_rule == "search" and is_short and is_coded else 1


def round_weight(
    weight: Tensor,
    scheme: Scheme,
    shared: Mapping[str, Any],
    statistics: Statistics | None,
    rows: Feedback | None = None,
) -> ScaledArray:
    """The codes and scales, on the CPU. `shared` holds any scale that is already settled."""
    if statistics is None:
        return quantize(weight.cpu(), scheme, **shared)
    columns, refit = statistics
    weight = weight if refit is None else weight + refit
    if (block := searched_block(scheme, weight.shape[1])) > 1:
        codes, choice = _choice(scheme, block, factor := shared.get("tensor_scale"))
        elements, scales = _with_feedback(weight, choice, scheme.format, columns, rows)
        scale = codes[
            torch.searchsorted(torch.from_numpy(choice.scales), scales[:, ::block].contiguous())
        ]
        whole = None if factor is None else torch.tensor(factor, dtype=torch.float32)
    else:
        costs = columns.costs[columns.order.argsort()].cpu()
        importance = costs if scheme.scale_rule == "search" else None
        plain = quantize(weight.cpu(), scheme, importance=importance, **shared)
        scale, whole = plain.scale, plain.tensor_scale
        ones = casts.encode(torch.ones(weight.shape), scheme.format)
        given = dequantize(ScaledArray(ones, scale, scheme, tensor_scale=whole))
        elements, _ = _with_feedback(weight, given, scheme.format, columns, rows)
    return ScaledArray(casts.encode(elements, scheme.format), scale, scheme, tensor_scale=whole)


def _choice(scheme: Scheme, block: int, factor: float | None) -> tuple[Tensor, ScaleChoice]:
    """The codes of the scales that a block may take, and their values for the core."""
    kind = scale_type(scheme)
    assert isinstance(kind.element, Format)
    codes = torch.arange(kind.element._max_code + 1, dtype=torch.uint8)
    values = casts.decode(codes, kind.element)
    # Some kernels zero a subnormal scale, and the core multiplies by reciprocals.
    usable = (values >= kind.element.smallest_normal) & (values * (factor or 1) >= 2.0**-126)
    usable &= values * (factor or 1) <= 2.0**126
    below, tried = (2, 4) if kind.powers_of_two else (5, 16)
    stored = casts.cast(values[usable], kind.element)
    return stored, ScaleChoice((values[usable] * (factor or 1)).numpy(), block, below, tried)


def _with_feedback(
    weight: Tensor,
    scales: Tensor | ScaleChoice,
    format: Format,
    columns: Feedback,
    rows: Feedback | None,
) -> tuple[Tensor, Tensor]:
    """The elements and each one's scale, on the CPU, given those scales or a choice of them."""
    (height, width), device = weight.shape, weight.device
    if rows is None:  # each row is a group of its own
        row_order, row_shares = torch.arange(height), torch.zeros(height, 1, 1)
    else:
        groups, size = rows.order.shape
        row_order = (rows.order.cpu() + size * torch.arange(groups)[:, None]).flatten()
        row_shares = rows.shares.cpu().contiguous()
    column_order = columns.order.cpu()

    def arranged(x: Tensor, panel: slice, padding: float) -> Tensor:
        """A panel of a matrix on the CPU, in the order of rounding, and padded to whole groups."""
        part = x[:, column_order[panel]]
        margins = 0, COLUMNS - part.shape[1], 0, len(row_order) - height
        return nn.functional.pad(part, margins, value=padding)[row_order]

    weight = weight.cpu()
    # A row that was pruned stays zeros, so it takes up no other row's error.
    is_used = nn.functional.pad(weight.any(1), (0, len(row_order) - height))[row_order]
    row_shares = row_shares * is_used.view(len(row_shares), -1, 1)
    errors = torch.empty(len(row_order), width, device=device)
    elements, chosen = torch.empty(height, width), torch.empty(height, width)
    back = row_order.argsort()[:height]
    for start in range(0, width, COLUMNS):
        panel, count = slice(start, start + COLUMNS), min(COLUMNS, width - start)
        part = arranged(weight, panel, 0)
        targets = part.clone()
        targets[:, :count] += (errors[:, :start] @ columns.shares[panel, :start].T).cpu()
        each = arranged(scales, panel, 1) if isinstance(scales, Tensor) else torch.empty_like(part)
        shares, costs = torch.zeros(COLUMNS, COLUMNS), torch.zeros(COLUMNS)
        shares[:count, :count], costs[:count] = columns.shares[panel, panel].T, columns.costs[panel]
        arrays = (x.numpy() for x in (part, targets, each, shares, costs, row_shares))
        choice = None if isinstance(scales, Tensor) else scales
        rounded = torch.from_numpy(round_panel(format, *arrays, choice))  # type: ignore[call-arg, arg-type]
        errors[:, panel] = (part - rounded * each)[:, :count]
        elements[:, column_order[panel]] = rounded[back, :count]
        chosen[:, column_order[panel]] = each[back, :count]
    return elements, chosen
