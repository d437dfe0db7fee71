"""Facts about this installation, for a bug report, a benchmark or a C++ build."""

import platform
from pathlib import Path

from fp8kit._backends.native import _core, runtime
from fp8kit._version import __version__


def get_include() -> str:
    """The folder to give a C++ compiler with `-I`, so that it finds `<fp8kit/fp8.hpp>`.

    >>> Path(get_include(), "fp8kit/fp8.hpp").is_file()
    True
    """
    return str(Path(__file__).parents[1] / "include")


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
