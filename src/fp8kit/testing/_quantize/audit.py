"""`audit_quantize`: find a quantizing kernel's conventions, and its departures from them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from fp8kit._spec import geometry
from fp8kit._spec.elements import FloatLike, float_of
from fp8kit._spec.options import require_integer
from fp8kit._spec.scheme import SchemeLike, scheme_of
from fp8kit.testing._cast.subject import RefusedError
from fp8kit.testing._quantize import elements, scale_rules, special, tensor_scales
from fp8kit.testing._quantize.matrices import Floats, Matrices, usual_shape
from fp8kit.testing._quantize.reading import Convention, Quantized, best_convention, call
from fp8kit.testing._quantize.report import QuantizeAudit, QuantizeExample, mere_remark

Fault = tuple[str, QuantizeExample]

# The fault that each convention other than the scheme's is, and what to say of it.
_PACKINGS = {
    "high_first": ("swapped nibbles", "the even element is in the high half of its byte"),
    "halves": ("packed in halves", "each byte holds elements that are half a block apart"),
    "unpacked": ("not packed", "each element has a byte; if that is meant, `pack` them"),
}
_LAYOUTS = {
    "padded": ("padded scales", "there are more scales than blocks; if that is meant, slice them"),
    "transposed": ("transposed scales", "their axes are swapped"),
    "swizzled": ("swizzled scales", "they lie in tiles; if that is meant, `unswizzle` them"),
}
_INVERTED_SCALES = "inverted scales", "an element must be divided by its scale"
_INVERTED_TENSOR_SCALE = "inverted tensor scale", "the scales must be divided by it"


def audit_quantize(
    function: Callable[[npt.NDArray[Any]], Any],
    scheme: SchemeLike,
    *,
    source: FloatLike = "float32",
    shape: Sequence[int] | None = None,
) -> QuantizeAudit:
    """Find how another kernel quantizes, and name each of its faults with the smallest example.

    It passes if its outputs, as the parts of a `ScaledArray` of this scheme, hold the input under
    one scale rule and one rounding, whichever those are. Another packing order or layout is
    recognised and named as a fault, and the rest of the audit allows for it.

    Args:
        function: Takes a NumPy matrix, and returns `(data, scale)`, or with a tensor scale
            `(data, scale, tensor_scale)`, as arrays of any library and device. Codes may be uint8,
            and scales may be given as floats. It is called several dozen times.
        scheme: What the function is meant to give.
        source: The type of the matrices.
        shape: Their shape, for a kernel that takes only some, or to try partial blocks.

    >>> import fp8kit as fp8
    >>> def swapped(x):
    ...     q = fp8.quantize(x, "mxfp4")
    ...     return q.data >> 4 | q.data << 4, q.scale
    >>> audit = audit_quantize(swapped, "mxfp4")
    >>> audit.scale_rule, audit.packing, audit.faults
    ('ceil', 'high_first', ('swapped nibbles',))
    """
    if not callable(function):
        raise TypeError(f"function must be callable; got {type(function).__name__}")
    known = scheme_of(scheme)
    sizes = tuple(require_integer("a size", size) for size in shape or usual_shape(known))
    if len(sizes) != 2 or min(sizes) < 1:
        raise ValueError(f"shape must be that of a matrix with elements; got {sizes}")
    geometry.stored_shape(known, sizes)
    with np.errstate(all="ignore"):  # NaN, Inf and overflow are all part of the job
        try:
            return _audit(function, Matrices(known, sizes, float_of("source", source)))
        except RefusedError as error:
            raise ValueError(f"the function gave no {known!r}: {error}") from error.__cause__


def _audit(function: Callable[[Any], Any], matrices: Matrices) -> QuantizeAudit:
    outputs = [call(function, x, matrices) for x in matrices.ordinary()]
    if (convention := best_convention(outputs[0], matrices)) is None:
        remark = "in no packing order or layout of scales do the outputs come near the input"
        lines: tuple[str, ...] = "FAILED (unreadable)", f"unreadable: {remark}"
        return QuantizeAudit(None, None, None, None, {}, {"unreadable": mere_remark(remark)}, lines)

    def read(result: Any) -> Quantized:
        if (quantized := convention.read(result, matrices)) is None:
            raise RefusedError("the shapes of its outputs depend on the input's values")
        return quantized

    def run(x: Floats) -> Quantized:
        return read(call(function, x, matrices))

    trials = list(map(read, outputs))
    rule, rule_fits = scale_rules.best_rule(trials, matrices)
    rounded = elements.Elements.of(trials, matrices)
    rounding, rounding_fits = elements.best_rounding(rounded)
    treatments = list(special.treatments(run, matrices, rounding))
    has_whole = matrices.scheme.tensor_scale
    tensors = [*trials, *map(run, matrices.with_outliers())] if has_whole else []
    misfit = next(tensor_scales.misfits(tensors, matrices), None)
    faults = dict(
        [
            *_layout_faults(convention, trials[0], matrices),
            *([("wrong tensor scale", misfit)] if misfit else []),
            *_scale_faults(rule, trials, matrices),
            *elements.faults_of(rounded, rounding),
            *((each.fault, each.example) for each in treatments if each.fault),
        ]
    )

    found = rule if rule_fits else None, rounding if rounding_fits else None
    verdict = f"FAILED ({', '.join(faults)})" if faults else "ok"
    packing = f"packing {convention.packing}, " if matrices.scheme.packed else ""
    lines = (
        f"{verdict}: scale rule {found[0] or 'unknown'}, rounding {found[1] or 'unknown'}, "
        f"{packing}scales {convention.layout}",
        *(f"{name}: {example.remark}" for name, example in faults.items()),
        *([f"tensor scale: {tensor_scales.rule(tensors)}"] if has_whole and not misfit else []),
        *(f"{each.kind}: {each.example.remark}" for each in treatments if not each.fault),
    )
    blocks = {each.kind: each.example for each in treatments}
    return QuantizeAudit(*found, convention.packing, convention.layout, blocks, faults, lines)


def _layout_faults(convention: Convention, trial: Quantized, matrices: Matrices) -> Iterator[Fault]:
    departures = (
        matrices.scheme.packed and _PACKINGS.get(convention.packing),
        _LAYOUTS.get(convention.layout),
        convention.inverts_scales and _INVERTED_SCALES,
        convention.inverts_tensor_scale and _INVERTED_TENSOR_SCALE,
    )
    first = next(special.blocks_of([trial], matrices)).example
    for fault, remark in (each for each in departures if each):
        yield fault, replace(first, remark=remark)


def _scale_faults(
    name: scale_rules.FoundRule, trials: list[Quantized], matrices: Matrices
) -> Iterator[Fault]:
    if name == "search":
        return
    rule, wrong = scale_rules.rules_of(matrices.scheme)[name], []
    for trial in trials:
        misfits = np.flatnonzero(scale_rules.misfits(rule, trial, matrices))
        blocks = list(special.blocks_of([trial], matrices)) if misfits.size else []
        expected = scale_rules.expected_scales(rule, trial, matrices)
        wrong += [(blocks[at].example, expected[at]) for at in misfits]
    if wrong:
        example, scale = min(wrong, key=lambda pair: pair[0].amax)
        remark = f"an amax of {example.amax:.9g} gets the scale {example.scale:.9g}"
        remark += (
            ", which clips it" if scale == example.scale else f", where {name} gives {scale:.9g}"
        )
        yield "wrong scale", replace(example, remark=remark)
