"""Checks for the tests of other kernels. They take NumPy, torch and JAX arrays on any device."""

from fp8kit.testing._cast.audit import audit_cast
from fp8kit.testing._cast.report import CastAudit, CastExample
from fp8kit.testing._close import assert_close
from fp8kit.testing._matmul.audit import audit_matmul
from fp8kit.testing._matmul.report import MatmulAudit

__all__ = ["CastAudit", "CastExample", "MatmulAudit", "assert_close", "audit_cast", "audit_matmul"]
