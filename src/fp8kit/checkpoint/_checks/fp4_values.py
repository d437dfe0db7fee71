"""The values of NVFP4 scales that vLLM gets wrong, by its source."""

import math
from collections.abc import Iterator

import numpy as np

from fp8kit.checkpoint._checks.loaders.vllm import LOADER
from fp8kit.checkpoint._dialects.parse import ParsedCheckpoint
from fp8kit.checkpoint._files import numbers
from fp8kit.checkpoint._model.vllm import fused_group
from fp8kit.checkpoint._results import QUANTIZE_AGAIN, Finding


def scan(parsed: ParsedCheckpoint) -> Iterator[Finding]:
    """Fused layers with unequal tensor scales, and block scales that a kernel would zero."""
    factors = {x.weight.module: x.factor for x in parsed.layers.values() if x.tensor_scale}
    is_half = parsed.source.setting("dtype", "torch_dtype") == "float16"
    for name, layer in parsed.layers.items():
        if not layer.tensor_scale:
            continue
        module = layer.weight.module
        first = next(each for each in fused_group(parsed.source, module) if each in factors)
        if factors[first] != factors[module] and math.isfinite(factors[first] + factors[module]):
            cause = f"fuses it with {first} under one tensor scale; theirs differ, so one is wrong"
            yield LOADER.fault(name, "unshared-tensor-scale", cause, QUANTIZE_AGAIN)
        scales = numbers.floats(layer.scale.read(), layer.scale.element)
        if not 0 < (top := float(scales.max())) < math.inf:
            continue
        # The Marlin kernel first shifts the scales up by a power of two, except in float16.
        shift = 1 if is_half else 2 ** math.floor(math.log2(448 / top))
        if count := np.count_nonzero((scales > 0) & (scales * shift < 2**-6)):
            cause = f"zeroes {count} of these scales on cards without FP4, as they are too small"
            yield LOADER.warning(layer.scale.name, "vanishing-scale", cause, QUANTIZE_AGAIN)
