"""Checks for the tests of other kernels. They take NumPy, torch and JAX arrays on any device."""

from fp8kit.testing._cast.audit import audit_cast
from fp8kit.testing._cast.report import CastAudit, CastExample
from fp8kit.testing._close import assert_close
from fp8kit.testing._matmul.audit import audit_matmul
from fp8kit.testing._matmul.report import MatmulAudit
from fp8kit.testing._quantize.audit import audit_quantize
from fp8kit.testing._quantize.report import QuantizeAudit, QuantizeExample

__all__ = [
    "CastAudit",
    "CastExample",
    "MatmulAudit",
    "QuantizeAudit",
    "QuantizeExample",
    "assert_close",
    "audit_cast",
    "audit_matmul",
    "audit_quantize",
]
