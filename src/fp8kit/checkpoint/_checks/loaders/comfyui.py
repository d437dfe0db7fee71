"""What ComfyUI loads."""

from collections.abc import Iterator

from fp8kit.checkpoint._checks.loaders.loader import Loader
from fp8kit.checkpoint._dialects.parse import ParsedCheckpoint
from fp8kit.checkpoint._results import Finding


def _review(parsed: ParsedCheckpoint, ranks: int) -> Iterator[Finding]:
    for name, layer in parsed.layers.items():
        yield from (LOADER.fault(name, *p) for p in LOADER.dialect_problems(parsed, layer))


LOADER: Loader = Loader(
    "comfyui",
    "commit 018855e, read from its source",
    _review,
    {("comfyui", "tensor"): ("weight_scale", "scale_weight")},
    "Run `fp8kit convert --dialect comfyui` if there is one scale to a tensor, and otherwise "
    "`fp8kit dequantize` and then `fp8kit quantize --dialect comfyui`",
    formats=("float8_e4m3fn", "float8_e5m2"),
)
