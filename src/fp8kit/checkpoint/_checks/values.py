"""The checks that read tensor data."""

import math
from collections.abc import Iterator

import numpy as np

from fp8kit._spec.elements import FLOATS, size_of
from fp8kit._spec.format import Format
from fp8kit.checkpoint._dialects.parse import ParsedCheckpoint
from fp8kit.checkpoint._files import FileTensor, RawArray, numbers
from fp8kit.checkpoint._files.tiles import spans
from fp8kit.checkpoint._results import (
    QUANTIZE_AGAIN,
    UNVERIFIED,
    CheckpointError,
    Finding,
    describe,
)


def scan_scales(parsed: ParsedCheckpoint) -> Iterator[Finding]:
    """Scales that are not positive and finite."""
    layers = parsed.layers.values()
    scales = [s for x in layers for s in (x.scale, x.tensor_scale, x.input_scale) if s]
    may_be_zero = {x.scale.name for x in layers if x.tensor_scale}  # as for NVFP4's zero blocks
    for scale in filter(_holds_floats, scales + parsed.cache_scales):
        counts = np.zeros(3, np.int64)
        for span in spans(scale.size):
            values = numbers.floats(scale.read(*span), scale.element)
            finite = np.isfinite(values)
            counts += [np.count_nonzero(m) for m in (~finite, values == 0, finite & (values < 0))]
        kinds = (
            ("nonfinite-scale", "NaN or Inf, and so is all that they scale"),
            ("zero-scale", "zero, which erases what they scale, or is divided by"),
            ("negative-scale", "negative"),
        )
        for (code, what), count in zip(kinds, counts, strict=True):
            if count and not (code == "zero-scale" and scale.name in may_be_zero):
                yield Finding(
                    code,
                    scale.name,
                    f"{count} of its {scale.size} values are {what}",
                    QUANTIZE_AGAIN,
                )
    for layer in layers:
        divisor = layer.tensor_scale if layer.divides else None
        if divisor and math.isinf(layer.factor) and math.isfinite(layer.multiplier(divisor)):
            cause = "it is so small that dividing by it gives Inf"
            yield Finding("nonfinite-scale", divisor.name, cause, QUANTIZE_AGAIN)


def scan_weights(parsed: ParsedCheckpoint) -> Iterator[Finding]:
    """Weights with NaN or Inf."""
    weights = [layer.weight for layer in parsed.layers.values() if layer.scheme.format.nan]
    for tensor in filter(_holds_floats, [*weights, *parsed.plain.values()]):
        values = (nonfinite_value(tensor, tensor.read(*span)) for span in spans(tensor.size))
        if found := next(filter(None, values), None):
            cause = f"it holds {found}, which spreads to every output"
            remedy = "Check the original model, and quantize it with a cast that saturates"
            yield Finding("nonfinite-weight", tensor.name, cause, remedy)


def nonfinite_value(tensor: FileTensor, words: RawArray) -> str | None:
    """NaN or Inf, if a part of a tensor holds one. Masks, which are no weights, may hold Inf."""
    if not _holds_floats(tensor):
        return None
    top = numbers.largest(words.view(f"u{size_of(tensor.element)}"), tensor.element)
    is_weight = tensor.name != tensor.module
    return "NaN" if math.isnan(top) else "Inf" if math.isinf(top) and is_weight else None


def require_finite_scales(parsed: ParsedCheckpoint) -> list[Finding]:
    """Raise if a scale has lost its weights' values. What else is wrong with them is returned."""
    findings = list(scan_scales(parsed))
    own = {(layer.scale.name, "nonfinite-scale") for layer in parsed.layers.values()}
    wholes = (layer.tensor_scale for layer in parsed.layers.values() if layer.tensor_scale)
    own |= {(whole.name, code) for whole in wholes for code in ("nonfinite-scale", "zero-scale")}
    if lost := [f for f in findings if (f.tensor, f.code) in own]:
        raise CheckpointError("\n  ".join([f"{parsed.source.path} is damaged:", *describe(lost)]))
    if not parsed.declaration.is_known:
        cause = f"the method {parsed.dialect} is unknown, so its scales were taken to multiply"
        remedy = "Every known dialect does that, but try the result before you rely on it"
        findings.append(Finding(UNVERIFIED, parsed.source.config_name, cause, remedy, "warning"))
    return findings


def _holds_floats(tensor: FileTensor) -> bool:
    return isinstance(tensor.element, Format) or tensor.element in FLOATS
