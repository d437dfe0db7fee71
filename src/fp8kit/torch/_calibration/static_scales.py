"""Scales that are fixed from the largest magnitudes seen: of inputs, keys and values."""

import fnmatch
import math
import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from fp8kit._ops.scaling import quantize
from fp8kit._spec.messages import and_more, as_keywords
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._writing.producer import tensor_scale_for
from fp8kit.torch._calibration.model import EXPERT_NUMBER, Model
from fp8kit.torch._model.file_linear import FileLinear

# Loaders round these scales to the model's type, so they are rounded up to bfloat16 beforehand.
_FP8 = Scheme("e4m3fn", scale_format="bfloat16")


def input_scales(model: Model, maxima: Mapping[str, float]) -> dict[str, float]:
    """A scale for each layer's input. The experts of a layer share one, as they do in servers."""
    shared: dict[str, float] = {}
    for name, amax in maxima.items():
        _require_finite(f"the input of {name}", amax)
        group = EXPERT_NUMBER.sub("*", name)
        shared[group] = max(amax, shared.get(group, 0))
    _require_called(model, maxima)
    return {
        name: _scale(layer.scheme, shared[EXPERT_NUMBER.sub("*", name)])
        for name, layer in model.assigned.items()
    }


def require_inputs(model: Model, ids: Tensor) -> None:
    """Refuse, from one short pass, the layers that `input_scales` would refuse after the sweep."""
    called = set()

    def note(name: str, x: Tensor) -> Tensor:
        called.add(name)
        return FileLinear.forward(model.layers[name], x)

    with model.calling(note):
        model.run_without_output(ids)
    _require_called(model, called)


def _require_called(model: Model, called: Iterable[str]) -> None:
    groups = {EXPERT_NUMBER.sub("*", name) for name in called}
    if unseen := [name for name in model.assigned if EXPERT_NUMBER.sub("*", name) not in groups]:
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", unseen[0])
        fits = all(name in unseen for name in fnmatch.filter(model.assigned, pattern))
        skip = as_keywords({"skip": pattern if fits else unseen[0]})
        raise CheckpointError(
            f"the model never calls {and_more(unseen)} on text, so no static scale can be found "
            f"for its input: keep it wide with {skip}, or use {as_keywords({'weights_only': True})}"
        )


def fp8_scale(what: str, amax: float) -> float:
    """The static scale for FP8 values whose largest magnitude was `amax`. `what` names them."""
    _require_finite(what, amax)
    return _scale(_FP8, amax)


def _scale(scheme: Scheme, amax: float) -> float:
    if scheme.tensor_scale:
        return tensor_scale_for(scheme, amax)
    return float(quantize(torch.tensor(amax), _FP8).scale)


def _require_finite(what: str, amax: float) -> None:
    if not math.isfinite(amax):
        raise CheckpointError(f"{what} reaches NaN or Inf on this text, so it has no static scale")
