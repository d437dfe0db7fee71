"""A plan's tensors, as torch's."""

import numpy as np
import torch
from torch import Tensor

from fp8kit._backends.libraries.torch import TORCH
from fp8kit._backends.native.calls import allocate
from fp8kit._ops.arguments import storage_of
from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize
from fp8kit._spec.elements import WIDE, Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import scale_type
from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._planning import FileTensor, LayerPlan, Plan


def scaled(layer: LayerPlan) -> ScaledArray:
    """A quantized weight."""
    raw = layer.quantized()
    scheme, whole = raw.scheme, raw.tensor_scale
    return ScaledArray(
        _copied(raw.data, "uint8" if scheme.packed else scheme.format),
        _copied(raw.scale, scale_type(scheme).element),
        scheme,
        tensor_scale=None if whole is None else torch.tensor(float(whole), dtype=torch.float32),
    )


def dense(plan: Plan, name: str, dtype: torch.dtype) -> Tensor:
    """A tensor's values. Narrowing is left to transformers, which keeps some in float32."""
    if layer := plan.layers.get(name):
        values: Tensor = dequantize(scaled(layer), dtype=dtype)
        return values.mT if layer.transposed else values
    values = read(plan.source.tensors[name])
    return values.float() if dtype == torch.float32 and values.is_floating_point() else values


def read(stored: FileTensor, rows: range | None = None) -> Tensor:
    """A tensor as it is stored, or a run of a matrix's rows."""
    element = stored.element
    if isinstance(element, Format):
        element = storage_of(element, TORCH)
    elif element not in WIDE:
        raise CheckpointError(f"{stored.name} is packed as {element}, which fp8kit cannot read")
    shape = stored.shape if rows is None else (len(rows), stored.shape[1])
    tensor, memory = allocate(TORCH, shape, element)
    stored.read_into(memory, 0 if rows is None else rows.start * shape[1] * memory.itemsize)
    assert isinstance(tensor, Tensor)
    return tensor


def _copied(words: np.ndarray, element: Element) -> Tensor:
    stored = storage_of(element, TORCH) if isinstance(element, Format) else element
    tensor, memory = allocate(TORCH, words.shape, stored)
    memory.view(words.dtype)[...] = words
    assert isinstance(tensor, Tensor)
    return tensor
