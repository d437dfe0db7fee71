"""`QuantizeAudit`: the verdict of `audit_quantize`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from fp8kit._spec.cast import Rounding
from fp8kit.testing._verdict import Verdict


@dataclass(frozen=True)
class QuantizeExample:
    """An element that shows a fault, or how a kind of block is treated.

    Attributes:
        amax: The largest magnitude in its block.
        scale: That block's scale, without any tensor scale.
        input: Its value.
        actual: The value that the function's outputs give it.
        remark: What it shows, in words.

    >>> import fp8kit
    >>> audit = fp8kit.testing.audit_quantize(lambda x: fp8kit.quantize(x, "mxfp4"), "mxfp4")
    >>> audit.blocks["zero block"].scale
    1.0
    """

    __module__ = "fp8kit.testing"

    amax: float
    scale: float
    input: float
    actual: float
    remark: str


def mere_remark(remark: str) -> QuantizeExample:
    """For what no single element shows."""
    return QuantizeExample(math.nan, math.nan, math.nan, math.nan, remark)


@dataclass(frozen=True, repr=False, eq=False)
class QuantizeAudit(Verdict):
    """What `audit_quantize` found. It is true if `ok` is, and `print` gives the whole report.

    Each of the first four attributes is None where nothing fits.

    Attributes:
        scale_rule: One of `Scheme`'s, or `"even"`, `"ceil_of_amax"` or `"power_of_two"`.
        rounding: That of the elements.
        packing: `"low_first"`, `"high_first"`, `"halves"` or `"unpacked"`.
        scale_layout: `"plain"`, `"padded"`, `"transposed"` or `"swizzled"`.
        blocks: How each special kind of block is treated, by kind.
        examples: The smallest example of each fault, by name.

    >>> import fp8kit
    >>> fp8kit.testing.audit_quantize(lambda x: fp8kit.quantize(x, "nvfp4"), "nvfp4")
    <QuantizeAudit ok: scale rule nearest, rounding nearest_even, packing low_first, scales plain>
    """

    __module__ = "fp8kit.testing"

    scale_rule: str | None
    rounding: Rounding | None
    packing: str | None
    scale_layout: str | None
    blocks: Mapping[str, QuantizeExample]
    examples: Mapping[str, QuantizeExample]
    _lines: tuple[str, ...]

    @property
    def faults(self) -> tuple[str, ...]:
        """The name of each kind of fault. Later releases may add names."""
        return tuple(self.examples)

    @property
    def ok(self) -> bool:
        """Whether there is no fault."""
        return not self.examples
