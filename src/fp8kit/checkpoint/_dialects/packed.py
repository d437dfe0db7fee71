"""Pairs each packed weight with its scales, by the names and layout that its dialect gives."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fp8kit._backends import packing
from fp8kit._spec import geometry
from fp8kit._spec.elements import FLOATS
from fp8kit._spec.scheme import Scheme, Shape, scale_type, scheme_of
from fp8kit.checkpoint._dialects import exponents, stacks
from fp8kit.checkpoint._dialects.declaration import Declaration, LayerScaling, PackedForm
from fp8kit.checkpoint._dialects.layer import Layer, StoredLayer
from fp8kit.checkpoint._dialects.strays import not_understood, unusual_scale
from fp8kit.checkpoint._files import FileTensor, Source, planned, views
from fp8kit.checkpoint._model.experts import Stack
from fp8kit.checkpoint._results import QUANTIZE_AGAIN, Finding

BYTES = ("uint8", "int8", "F4")  # the types of tensors that hold two FP4 codes in a byte
_ONE = planned("", "float32", (), np.float32(1).tobytes())


class PackedWeight(NamedTuple):
    """A weight as it is stored, with what its dialect says of it."""

    stored: StoredLayer
    scaling: LayerScaling
    form: PackedForm


class Unpacked(NamedTuple):
    """The layers in a packed weight.

    Attributes:
        stack: What they make up in the plain model, if they are the matrices of experts.
        oddity: A doubt that loaders take the scales as they are stored.
    """

    layers: list[Layer]
    stack: Stack | None = None
    oddity: Finding | None = None


def packed_weights(source: Source, declaration: Declaration) -> Iterator[PackedWeight]:
    """The weights that the declaration says are packed, each in the form that has most parts."""
    for codes in source.tensors.values() if declaration.packed_forms else ():
        found = [
            weight
            for form in declaration.packed_forms
            if (weight := _in_form(source, declaration, codes, form))
        ]
        if found:
            yield max(found, key=lambda weight: len(weight.stored.names))


def _in_form(
    source: Source, declaration: Declaration, codes: FileTensor, form: PackedForm
) -> PackedWeight | None:
    if not codes.name.endswith(form.codes) or codes.element in FLOATS:
        return None
    module = codes.name.removesuffix(form.codes)
    if not (form.codes or stacks.is_stack(codes)):
        return None
    scaling = declaration.scaling_of(module) or declaration.skipped_scaling_of(module)
    if not (scaling and scaling.packed):
        return None
    scheme = scheme_of(scaling.packed)
    usual = BYTES if scheme.packed else (scheme.format,)
    if codes.element not in (("uint32",) if form.in_words else usual):
        return None
    ends = form.scale, form.tensor_scale, form.input_scale
    scales = (source.tensors.get(module + end) if end else None for end in ends)
    return PackedWeight(StoredLayer(module, codes, *scales), scaling, form)


def unpack(source: Source, weight: PackedWeight) -> Unpacked | Finding:
    """The layers, or why their values are not known."""
    stored, scaling, form = weight
    scheme, oddity = scheme_of(str(scaling.packed)), None
    needs_tensor_scale = scheme.tensor_scale and not form.may_lack_tensor_scale
    if stored.scale is None or (needs_tensor_scale and stored.tensor_scale is None):
        lacking = stored.module + (form.tensor_scale if stored.scale else form.scale)
        cause = f"this {scaling.packed} weight has no {lacking}, so its values are lost"
        return Finding("missing-scale", stored.codes.name, cause, QUANTIZE_AGAIN)
    scale, element = stored.scale, scale_type(scheme).element
    if scale.element in FLOATS and scale_type(scheme).powers_of_two:
        if not exponents.are_exact(source, scale):
            cause = f"these {scale.element} scales are not all powers of two, as MX scales are"
            return not_understood(scale, cause)
        oddity = unusual_scale(scale, f"in {scale.element}")
        scale = exponents.as_bytes(scale)
    elif scale.element not in (element, "uint8"):
        cause = f"fp8kit knows no {scaling.packed} whose scales are {scale.element}"
        return not_understood(scale, cause)
    stored = stored._replace(codes=_as_bytes(stored.codes), scale=scale._replace(element=element))

    apart = stacks.take_apart(source, stored, scheme, form)
    if isinstance(apart, Finding):
        return apart
    if apart:
        form = form._replace(weight=".weight")
    layers = []
    for matrix in apart.matrices if apart else [stored]:
        if isinstance(layer := _layer(matrix, scheme, scaling, form), Finding):
            return layer
        layers.append(layer)
    return Unpacked(layers, apart and apart.stack_of(layers), oddity)


def _as_bytes(codes: FileTensor) -> FileTensor:
    """Files are little-endian, so the codes in a wider word are in the order of its bytes."""
    outer = codes.shape[:-1]
    return codes._replace(element="uint8", shape=(*outer, codes.nbytes // max(math.prod(outer), 1)))


def _layer(
    stored: StoredLayer, scheme: Scheme, scaling: LayerScaling, form: PackedForm
) -> Layer | Finding:
    module, codes, scale, tensor_scale, input_scale = stored
    assert scale is not None
    if tensor_scale and not (
        scheme.tensor_scale and tensor_scale.size == 1 and tensor_scale.element in FLOATS
    ):
        found = f"{tensor_scale.element} {list(tensor_scale.shape)}"
        cause = f"fp8kit knows no {scaling.packed} with a tensor scale of {found}"
        return not_understood(tensor_scale, cause)
    outer, per_byte = codes.shape[: -form.byte_axes], 8 // scheme.format.bits
    shape = (*outer, per_byte * codes.nbytes // max(math.prod(outer), 1))
    if not (seen := _seen(scale, scheme, shape, form)):
        return _unfitted(scale, scheme, shape, scaling)
    name = module + form.weight
    if scheme.packed:
        weight = views.unpacked(codes, name, scheme.format, shape, form.high_first)
    else:
        weight = codes._replace(name=name, element=scheme.format)
    return Layer(
        weight,
        seen,
        scheme,
        scaling.activations,
        form.scale[1:],
        input_scale,
        tensor_scale or (_ONE if scheme.tensor_scale else None),
        form.divides,
        form.transposed,
        scaling.input_scheme,
        form.tensor_scale_unit if tensor_scale else 1.0,
    )


def _seen(scale: FileTensor, scheme: Scheme, shape: Shape, form: PackedForm) -> FileTensor | None:
    """The scales with one for each block, in order, if there are as many as that."""
    if len(shape) < 2 or not math.prod(shape):
        return None
    grid = geometry.scale_shape(scheme, shape)
    if not form.swizzled:
        return scale if scale.shape == grid else None
    fits = len(grid) == 2 and scale.shape == packing.swizzled_shape(grid)
    return views.unswizzled(scale, grid) if fits else None


def _unfitted(scale: FileTensor, scheme: Scheme, shape: Shape, scaling: LayerScaling) -> Finding:
    """If there are enough scales, with or without padding, they may be in some other order."""
    what = f"{scaling.packed} of {list(shape)}"
    if len(shape) >= 2 and scale.size:
        grid = geometry.scale_shape(scheme, shape)
        if scale.size in (math.prod(grid), math.prod(packing.swizzled_shape(grid))):
            cause = f"the order of scales of shape {list(scale.shape)} is not known for {what}"
            return not_understood(scale, cause)
    cause = f"its shape {list(scale.shape)} does not fit {what}"
    return Finding("misshapen-scale", scale.name, cause, QUANTIZE_AGAIN)
