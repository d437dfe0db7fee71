"""The weights that a model trains in FP8, and the codes that its layers give them in evaluation."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

from fp8kit._backends.libraries.torch_internals import WRAPPER_NAMES
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import quantize
from fp8kit._spec.recipe import ROLES, Recipe
from fp8kit._spec.scheme import unpacked_scheme
from fp8kit.torch._training import experts
from fp8kit.torch._training.delayed import amax_of, scale_basis
from fp8kit.torch._training.linear import Linear
from fp8kit.torch._training.tensor_scales import TensorScales, has_scaled_weights


class TrainedWeight(NamedTuple):
    """A weight's recipe, and what its scales depend on.

    Attributes:
        peak: That of its history, which is 0 without delayed scaling.
        weight_amax: What a layer's tensor scale covers, in its weight and those that share it.
            It is 0 without one, and for experts.
        input_amax: That of its recent inputs, or 0 if none was recorded.
    """

    recipe: Recipe
    peak: float = 0.0
    weight_amax: float = 0.0
    input_amax: float = 0.0

    def quantize(self, matrix: npt.NDArray[Any], amax: float | None = None) -> ScaledArray:
        """The unpacked codes and scales that the layer multiplies by in evaluation.

        Args:
            matrix: The weight, or one expert's matrix, as (out, in). It must be finite.
            amax: If `matrix` is only some rows of that, the largest magnitude of the whole.
        """
        assert self.recipe.weight is not None
        scheme, shared = unpacked_scheme(self.recipe.weight), {}
        if self.peak or scheme.block is None or scheme.tensor_scale:
            own = float(np.abs(matrix).max()) if amax is None else amax
            own = max(own, self.weight_amax)
            peak, largest = torch.tensor([[self.peak], [own]], dtype=torch.float32, device="cpu")
            top = quantize(scale_basis(peak, largest, training=False)[None].numpy(), scheme)
            name = "tensor_scale" if scheme.tensor_scale else "scale"
            shared[name] = getattr(top, name)
        return quantize(matrix, scheme, rounding=self.recipe.weight_rounding, **shared)


def trained_weights(model: nn.Module) -> dict[str, TrainedWeight]:
    """Each quantized weight or stack of experts, by its name in `state_dict`.

    Names leave out the parts that `torch.compile` and activation checkpointing add.
    """
    found = {}
    for name, module in model.named_modules():
        prefix = "".join(f"{part}." for part in name.split(".") if part not in {"", *WRAPPER_NAMES})
        if isinstance(module, Linear) and module.recipe.weight:
            history = module._history
            peak = float(history.peaks[ROLES.index("weight")]) if history else 0.0
            weight_amax, scales = 0.0, module._tensor_scales
            if has_scaled_weights(module.recipe):
                shared = scales.weight_amax(module.weight) if scales else None
                weight_amax = float(amax_of(module.weight) if shared is None else shared)
            found[f"{prefix}weight"] = TrainedWeight(
                module.recipe, peak, weight_amax, _seen(scales)
            )
        elif (recipe := experts.recipe_in(module)) and recipe.weight:
            for stack in experts.stack_names(module):
                seen = _seen(experts.scales_in(module).get(stack))
                found[prefix + stack] = TrainedWeight(recipe, input_amax=seen)
    return found


def _seen(scales: TensorScales | None) -> float:
    return 0.0 if scales is None or scales.input_amax is None else float(scales.input_amax)
