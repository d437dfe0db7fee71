"""`audit_matmul`: hold an output to the bound, diagnose its errors, and word the result."""

from typing import Any

import numpy as np

from fp8kit._spec.accumulator import AccumulatorLike
from fp8kit.testing._matmul.diagnosis import diagnose
from fp8kit.testing._matmul.emulation import StatedSums
from fp8kit.testing._matmul.product import Product, product_of
from fp8kit.testing._matmul.report import MatmulAudit
from fp8kit.testing._matmul.stated import against_sums
from fp8kit.testing._matmul.survey import survey_of
from fp8kit.testing._matmul.wording import describe


def audit_matmul(
    a: Any,
    b: Any,
    actual: Any,
    *,
    accumulator: AccumulatorLike = "float32",
    promote_every: int | None = None,
) -> MatmulAudit:
    """Judge another kernel's `a @ b` output by output, and name the likely cause of its errors.

    An output passes if it is the rounding, to its own type, of a number within
    `(K + 8) * 2**-24 * (|A| @ |B|) + K * 2**-126` of the exact product of the dequantized operands.
    A float32 sum does so in any order. NaN and Inf must appear just where the exact product has
    them, except that they also pass where `|A| @ |B|` overflows float32.

    A cause is a loss of precision, such as `"hopper"` or `"float16_accumulator"`, or a mistake,
    such as `"dropped_tail"`, `"nibbles_swapped"` or `"swizzled_as_plain"`. The manual lists them.

    Args:
        a: As for `matmul`: a float array, an array of a format or a `ScaledArray`, on any device.
        b: The same.
        actual: The kernel's output as it wrote it, in float32, bfloat16, float16 or float64.
        accumulator: An `Accumulator`, `"hopper"` or `"ada"` replaces the bound: an output then
            passes only if it is what `matmul` gives with these options, apart from float32
            roundings in scaling and promotion.
        promote_every: As for `matmul`.

    Returns:
        A `MatmulAudit`, which is true if the output passes. A wrong output raises nothing, so
        write `assert audit_matmul(a, b, actual)`.

    >>> import numpy as np
    >>> a, b = np.random.default_rng(0).standard_normal((2, 40, 40), np.float32)
    >>> assert audit_matmul(a, b, a @ b)
    >>> audit = audit_matmul(a, b, a[:, :32] @ b[:32])
    >>> audit.ok, audit.causes
    (False, ('dropped_tail',))
    """
    if accumulator == "native":
        raise ValueError("accumulator='native' promises nothing that an output could be held to")
    with np.errstate(all="ignore"):  # NaN, Inf and overflow are all part of the job
        product, stated = product_of(a, b, actual), StatedSums(accumulator, promote_every)
        stated.require_suitable(product)
        if 0 in product.shape:
            nothing = np.zeros(product.shape, bool)
            return MatmulAudit(True, True, (), nothing, 0.0, ("ok: the output is empty",))
        audit = _against_bound(product)
        return audit if accumulator == "float32" else against_sums(product, stated, audit)


def _against_bound(product: Product) -> MatmulAudit:
    survey = survey_of(product)
    diagnoses = diagnose(product, survey)
    named = {each.cause: each for each in diagnoses if each.cause}
    # A loss of precision that fits as well as a mistake leaves the mistake unproven.
    ok = survey.ratio <= 1 and not (named and all(each.is_mistake for each in named.values()))
    causes = tuple(named)
    lines = tuple(describe(product, survey, diagnoses, ok, causes))
    wrong = survey.wrong.reshape(product.shape)
    return MatmulAudit(ok, not survey.unusual.any(), causes, wrong, survey.ratio, lines)
