"""What other systems call the built-in formats."""

import re
from typing import Literal

from fp8kit._spec.catalogue import BUILT_IN, CANONICAL_NAMES, ML_DTYPES

System = Literal[
    "ml_dtypes",
    "jax",
    "torch",
    "thunder",
    "mlir",
    "stablehlo",
    "onnx",
    "safetensors",
    "sycl",
    "spirv",
    "triton",
]

_SHORT = {name: name.partition("_")[2] for name in ML_DTYPES}
_TORCH = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")
_MLIR = {name: f"f{name[5]}{short.upper()}" for name, short in _SHORT.items()}


def _in_torch_order(*spellings: str) -> dict[str, str]:
    return dict(zip(_TORCH, spellings, strict=False))


# By system, then by canonical name.
SPELLINGS: dict[str, dict[str, str]] = {
    "ml_dtypes": {name: name for name in ML_DTYPES},
    "jax": {name: name for name in ML_DTYPES if name != "float8_e5m3fnu"},
    "torch": {name: name for name in _TORCH},
    "thunder": {name: f"f8_{_SHORT[name]}" for name in _TORCH},
    "mlir": _MLIR,
    "stablehlo": {name: mlir for name, mlir in _MLIR.items() if name != "float8_e5m3fnu"},
    "onnx": _in_torch_order(
        "FLOAT8E4M3FN", "FLOAT8E5M2", "FLOAT8E4M3FNUZ", "FLOAT8E5M2FNUZ", "FLOAT8E8M0"
    )
    | {"float4_e2m1fn": "FLOAT4E2M1"},
    "safetensors": _in_torch_order("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0")
    | {"float6_e2m3fn": "F6_E2M3", "float6_e3m2fn": "F6_E3M2", "float4_e2m1fn": "F4"},
    "sycl": _in_torch_order("fp8_e4m3", "fp8_e5m2") | {"float8_e8m0fnu": "fp8_e8m0"},
    "spirv": _in_torch_order("Float8E4M3EXT", "Float8E5M2EXT"),
    "triton": _in_torch_order("fp8e4nv", "fp8e5", "fp8e4b8", "fp8e5b16"),
}

DLPACK_CODES = {
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
    "float6_e2m3fn": 15,
    "float6_e3m2fn": 16,
    "float4_e2m1fn": 17,
}

# Every spelling, with the canonical name that it stands for.
ALIASES = (
    {name: CANONICAL_NAMES[fields] for name, fields in BUILT_IN.items()}
    | {short: name for name, short in _SHORT.items() if short != "e4m3"}
    | {spelling: name for names in SPELLINGS.values() for name, spelling in names.items()}
)


def canonical_name(spelling: str) -> str:
    """Resolve a spelling, or raise `ValueError` with the nearest ones."""
    if spelling in ALIASES:
        return ALIASES[spelling]
    if spelling.lower() == "e4m3":
        raise ValueError(
            f"{spelling!r} is ambiguous: use 'float8_e4m3fn' for NVIDIA's and OCP's format "
            "(max 448, no Inf), or 'float8_e4m3' for LLVM's (max 240, with Inf)"
        )
    if spelling in ("float64", "fp64", "binary64", "e11m52"):
        raise ValueError(f"{spelling!r} is no format: a format has at most 32 bits")
    if found := re.fullmatch(r"(?:(bf)|fp?|binary)(16|32)", spelling.lower()):
        meant = f"{'b' * bool(found[1])}float{found[2]}"
        raise ValueError(f"unknown format {spelling!r}: did you mean {meant!r}?")
    if re.fullmatch(r"[bB]inary\d+p\d+[a-z]*", spelling):
        raise ValueError(
            f"{spelling!r} is no P3109 format. Those are named as 'binary8p4se' is: the width, "
            "from 3; the precision, below the width if signed; 's' or 'u' for the sign; and 'e' "
            "with Inf or 'f' without"
        )
    import difflib

    by_lower_case = {alias.lower(): alias for alias in ALIASES}
    near = [by_lower_case[n] for n in difflib.get_close_matches(spelling.lower(), by_lower_case)]
    hint = f"did you mean {' or '.join(map(_explained, near))}? " if near else ""
    if found := re.fullmatch(r"e(\d)m(\d)", spelling):
        hint += f"Such names start at 10 bits: below, use Format({found[1]}, {found[2]}). "
    raise ValueError(f"unknown format {spelling!r}: {hint}`fp8kit formats` lists the built-in ones")


def _explained(alias: str) -> str:
    return repr(alias) if ALIASES[alias].endswith(alias) else f"{alias!r} ({ALIASES[alias]})"


def type_name(name_or_dtype: object) -> str | None:
    """The name of a NumPy, JAX or torch dtype or scalar type, without importing any of them."""
    if isinstance(name_or_dtype, str):
        return name_or_dtype
    if isinstance(name_or_dtype, type):
        return "float64" if name_or_dtype is float else name_or_dtype.__name__
    if any(kind.__name__ == "dtype" for kind in type(name_or_dtype).__mro__):
        return str(getattr(name_or_dtype, "name", name_or_dtype)).removeprefix("torch.")
    return None
