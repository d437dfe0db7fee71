"""Pairs each packed FP4 weight with its scales, by the names and layout that its dialect gives."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fp8kit._backends import packing
from fp8kit._spec import geometry
from fp8kit._spec.elements import FLOATS
from fp8kit._spec.scheme import Scheme, scale_type, scheme_of
from fp8kit.checkpoint._dialects.declaration import Declaration, LayerScaling, PackedForm
from fp8kit.checkpoint._dialects.layer import Layer
from fp8kit.checkpoint._files import FileTensor, views
from fp8kit.checkpoint._results import QUANTIZE_AGAIN, Finding


class PackedLayer(NamedTuple):
    """A layer, or why its values are lost; and the names of the tensors that store it."""

    found: Layer | Finding
    names: tuple[str, ...]


def packed_layers(
    tensors: Mapping[str, FileTensor], declaration: Declaration
) -> Iterator[PackedLayer]:
    """The weights that the declaration says are FP4."""
    for form in declaration.packed_forms:
        for name, codes in tensors.items():
            if not (name.endswith(form.codes) and codes.element in ("uint8", "int8", "F4")):
                continue
            module = name.removesuffix(form.codes)
            if (scaling := declaration.scaling_of(module)) and scaling.packed:
                ends = form.scale, form.tensor_scale, form.input_scale
                parts = [tensors.get(module + end) if end else None for end in ends]
                names = name, *(part.name for part in parts if part)
                yield PackedLayer(_layer(module, codes, parts, scaling, form), names)


def _layer(
    module: str,
    codes: FileTensor,
    parts: list[FileTensor | None],
    scaling: LayerScaling,
    form: PackedForm,
) -> Layer | Finding:
    (scale, tensor_scale, input_scale), scheme = parts, scheme_of(str(scaling.packed))
    if scale is None or (scheme.tensor_scale and tensor_scale is None):
        lacking = module + (form.tensor_scale if scale else form.scale)
        cause = f"this FP4 weight has no {lacking}, so its values are lost"
        return Finding("missing-scale", codes.name, cause, QUANTIZE_AGAIN)
    element = scale_type(scheme).element
    if scale.element not in (element, "uint8"):
        cause = f"a scale of {scaling.packed} cannot be {scale.element}"
        return Finding("scale-type", scale.name, cause, QUANTIZE_AGAIN)
    if tensor_scale and not (
        scheme.tensor_scale and tensor_scale.size == 1 and tensor_scale.element in FLOATS
    ):
        found = f"{tensor_scale.element} {list(tensor_scale.shape)}"
        cause = f"{scaling.packed} has no tensor scale of {found}"
        return Finding("misshapen-scale", tensor_scale.name, cause, QUANTIZE_AGAIN)
    outer = codes.shape[: -form.byte_axes]
    shape = (*outer, 2 * codes.nbytes // max(math.prod(outer), 1))
    if not (seen := _seen(scale._replace(element=element), scheme, shape, form)):
        cause = f"its shape {list(scale.shape)} does not fit {scaling.packed} of {list(shape)}"
        return Finding("misshapen-scale", scale.name, cause, QUANTIZE_AGAIN)
    return Layer(
        views.unpacked(codes, module + form.weight, scheme.format, shape, form.high_first),
        seen,
        scheme,
        scaling.activations,
        form.scale[1:],
        input_scale,
        tensor_scale,
        form.divides,
        form.transposed,
        scaling.input_scheme,
    )


def _seen(
    scale: FileTensor, scheme: Scheme, shape: tuple[int, ...], form: PackedForm
) -> FileTensor | None:
    """The scales with one for each block, in order, if there are as many as that."""
    grid = geometry.scale_shape(scheme, shape)
    if len(shape) < 2 or not math.prod(shape):
        return None
    if not form.swizzled:
        return scale if scale.shape == grid else None
    fits = len(grid) == 2 and scale.shape == packing.swizzled_shape(grid)
    return views.unswizzled(scale, grid) if fits else None
