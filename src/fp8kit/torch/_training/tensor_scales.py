"""What a model must do in training, so that its NVFP4 tensor scales can be served.

A server joins layers such as attention's query, key and value, and keeps one tensor scale for their
weights. It also needs a fixed tensor scale for each input.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8kit._backends.libraries.torch_internals import without_wrappers
from fp8kit._spec.recipe import Recipe
from fp8kit.torch._training import tensor_parallel
from fp8kit.torch._training.delayed import amax_of

_FADING = 1 - 2**-10  # in each training step, so that a spike is forgotten after some thousands


class TensorScales:
    """The state of a layer, of layers that a server joins, or of one stack of experts.

    Attributes:
        layers: Those whose weights share a tensor scale, if there are several.
        input_amax: The largest magnitude of recent inputs, which is 0 before the first. It is None
            if they have no tensor scale. Ops write to it, and no result depends on it.
    """

    @torch.inference_mode(False)
    def __init__(self, has_inputs: bool, layers: Sequence[nn.Linear] = ()) -> None:
        self.layers = tuple(layers) if len(layers) > 1 else ()
        self.input_amax = torch.zeros((), dtype=torch.float32, device="cpu") if has_inputs else None

    def __getstate__(self) -> dict[str, Any]:
        # A copy, such as an average of weights, goes its own way without seeing inputs.
        return vars(TensorScales(self.input_amax is not None, self.layers))

    def forget_inputs(self) -> None:
        """Note that the model has other weights, and so other inputs."""
        if self.input_amax is not None:
            self.input_amax.data.zero_()

    def weight_amax(self, own: Tensor) -> Tensor | None:
        """The largest magnitude in the layers' weights, given that of the one which is running."""
        if not self.layers:
            return None
        # Under tensor parallelism, each rank has scales of its own.
        is_whole = not tensor_parallel.is_distributed(own)
        places = [layer.weight.device.type for layer in self.layers]  # Thunder lacks `is_meta`
        if "meta" in places and own.device.type != "meta":
            raise RuntimeError(
                "fused layers share an NVFP4 tensor scale, so they cannot be offloaded one by one: "
                "offload whole blocks, or call `convert` on each of these layers alone"
            )
        found = [_amax(layer.weight, is_whole).to(own.device) for layer in self.layers]
        return torch.stack(found).nan_to_num(0, 0).amax()

    def input_record(self, x: Tensor) -> Tensor | None:
        """`input_amax` for an op. It moves to x's GPU, so that the host never waits for it."""
        if self.input_amax is None or torch.compiler.is_exporting():
            return None
        if x.is_cuda and self.input_amax.is_cpu and not torch.compiler.is_compiling():
            with torch.inference_mode(False):
                self.input_amax = self.input_amax.to(x.device)
        return self.input_amax


def _amax(weight: Any, is_whole: bool) -> Tensor:
    if not tensor_parallel.is_distributed(weight):
        return amax_of(weight)
    local = amax_of(weight.detach().to_local())
    return tensor_parallel.largest_of_ranks(local, weight.device_mesh) if is_whole else local


def record_input(amax: Tensor, x: Tensor, is_learning: bool) -> None:
    """Raise an `input_amax` to cover x. Only a weight that learns makes older inputs fade."""
    earlier = amax * _FADING if is_learning else amax
    amax.data.copy_(earlier.maximum(amax_of(x).nan_to_num(0, 0).to(amax.device)))


def has_scaled_inputs(recipe: Recipe) -> bool:
    """Whether its inputs have a tensor scale."""
    return bool(recipe.input and recipe.input.tensor_scale)


def has_scaled_weights(recipe: Recipe) -> bool:
    """Whether its weights have a tensor scale."""
    return bool(recipe.weight and recipe.weight.tensor_scale)


def leave(layer: Any) -> None:
    """Take a layer out of the ones that it shares a tensor scale with."""
    if shared := vars(layer).pop("_tensor_scales", None):
        others = tuple(each for each in shared.layers if each is not layer)
        shared.layers = others if len(others) > 1 else ()


def share(model: nn.Module, layers: Mapping[str, Any]) -> None:
    """Give one state to the layers, all with scaled weights, that a server would join."""
    from fp8kit.checkpoint._planning import fused_modules  # few recipes need this slow import

    named = {without_wrappers(name): layer for name, layer in layers.items()}
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    groups = {fused_modules(type(model).__name__, model_type, name) for name in named}
    for group in sorted(groups):
        members = tuple(named[name] for name in group if name in named)
        if len(members) > 1 and members != members[0]._tensor_scales.layers:
            shared = TensorScales(any(has_scaled_inputs(each.recipe) for each in members), members)
            for member in members:
                leave(member)
                member._tensor_scales = shared
