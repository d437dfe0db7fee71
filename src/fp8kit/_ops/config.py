"""`show_config`: what a bug report or a benchmark needs to say."""

import platform

from fp8kit._backends.native import _core, runtime
from fp8kit._version import __version__


def show_config() -> None:
    """Print the version, the instruction set and threads in use, and the packages around them.

    >>> show_config()  # doctest: +ELLIPSIS
    fp8kit ...
    """
    from importlib import metadata

    available = _core.instruction_sets()
    rows = {
        "fp8kit": __version__,
        "instruction set": f"{available[runtime.isa]} (available: {', '.join(available)})",
        "threads": str(runtime.threads),
        "compiler": _core.compiler(),
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
    }
    for package in ("numpy", "ml_dtypes", "torch", "triton", "jax"):
        rows[package] = next((d.version for d in metadata.distributions(name=package)), "absent")
    print("\n".join(f"{name:16} {value}" for name, value in rows.items()))
