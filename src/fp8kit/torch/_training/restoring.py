"""Makes converted layers wide again, with the same parameters."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from fp8kit._spec.messages import and_more
from fp8kit.torch._training import experts, gathering, tensor_parallel, tensor_scales
from fp8kit.torch._training.linear import Linear


def restore(modules: Mapping[str, nn.Module]) -> None:
    """Undo `convert` for those of these modules that it has changed, or for none if one cannot."""
    layers = {name: module for name, module in modules.items() if isinstance(module, Linear)}
    if faults := [f"{name!r} {fault}" for name, x in layers.items() if (fault := _obstacle(x))]:
        raise ValueError(f"a layer cannot be made wide again: {and_more(faults)}")
    for layer in layers.values():
        gathering.set_gathering(layer, False)
        tensor_scales.leave(layer)
        del layer._recipe, layer._history
        if layer._persistent is not None:  # its hooks remain, and read this
            layer._persistent = False
        layer.__class__ = _wide_class(type(layer))
    for module in modules.values():
        if experts.recipe_in(module):
            experts.restore(module)


def _obstacle(layer: Linear) -> str | None:
    weight: Any = layer.weight
    if tensor_parallel.is_distributed(weight) and isinstance(weight.to_local(), gathering.Gathered):
        return "is sharded with gather='fp8', so FSDP2 has buffers of bytes for it"
    if type(layer) is not Linear and not _is_made_by_fsdp(type(layer)):
        return f"is a {type(layer).__name__}, whose class builds on the FP8 layer's"
    return None


def _is_made_by_fsdp(kind: type) -> bool:
    """`fully_shard` gives a module a class with these two bases."""
    return kind.__bases__[1:] == (Linear,) and kind.__bases__[0].__name__ == "FSDPModule"


def _wide_class(kind: type) -> Any:
    if kind is Linear:
        return nn.Linear
    return type(kind.__name__, (kind.__bases__[0], nn.Linear), dict(vars(kind)))
