"""For compilers and devices: MLIR attributes, SPIR-V shaders, and how other systems cast."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from fp8kit.compilers import mlir as mlir
    from fp8kit.compilers import spirv as spirv
    from fp8kit.compilers import systems as systems
else:

    def __getattr__(name: str) -> object:
        """Each module loads on first use."""
        if name in ("mlir", "spirv", "systems"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
