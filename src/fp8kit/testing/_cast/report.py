"""`CastAudit`: the verdict of `audit_cast`."""

from collections.abc import Mapping
from dataclasses import dataclass

from fp8kit._spec.cast import Overflow, Rounding
from fp8kit.testing._verdict import Verdict


@dataclass(frozen=True)
class CastExample:
    """The input of least magnitude, among those tried, that shows a fault.

    Attributes:
        source: The input's type.
        input: Its value.
        actual: The value of the function's result. For biased stochastic rounding, their mean.
        expected: The right value. Under stochastic rounding, the nearer of the two that are right.

    >>> import numpy as np
    >>> import fp8kit
    >>> audit = audit_cast(lambda x: fp8kit.cast(np.nan_to_num(x), "e4m3fn"), "e4m3fn")
    >>> audit.examples["lost NaN"]
    CastExample(source='float32', input=nan, actual=0.0, expected=nan)
    """

    __module__ = "fp8kit.testing"

    source: str
    input: float
    actual: float
    expected: float


@dataclass(frozen=True, repr=False, eq=False)
class CastAudit(Verdict):
    """What `audit_cast` found. It is true if `ok` is, and `print` gives the whole report.

    Attributes:
        rounding: The rounding that fits best, or None if none fits half of the inputs in range.
        overflow: The same for inputs out of range. Also None if the function takes none.
        examples: The smallest example of each fault, by name.
        sources: The float types that the function took.

    >>> import fp8kit
    >>> audit_cast(lambda x: fp8kit.encode(x, "e5m2", overflow="saturate"), "e5m2")
    <CastAudit ok: float8_e5m2, rounding nearest_even, overflow saturate>
    """

    __module__ = "fp8kit.testing"

    rounding: Rounding | None
    overflow: Overflow | None
    examples: Mapping[str, CastExample]
    sources: tuple[str, ...]
    _lines: tuple[str, ...]

    @property
    def faults(self) -> tuple[str, ...]:
        """The name of each kind of departure from those modes. Later releases may add names."""
        return tuple(self.examples)

    @property
    def ok(self) -> bool:
        """Whether there is no fault."""
        return not self.examples
