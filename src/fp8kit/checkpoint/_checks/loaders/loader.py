"""What all loaders' rules have in common."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fp8kit.checkpoint._dialects.declaration import FP4_KINDS
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._dialects.support import Problem
from fp8kit.checkpoint._results import UNVERIFIED, Finding

USE_CHANNEL = "Use channel scales, or leave the layer unquantized"
REWRITE_CONFIG = "Run `fp8kit convert`, which writes the configuration afresh"
USE_CONVERT = "Run `fp8kit convert --dialect compressed-tensors`"


@dataclass(frozen=True)
class Loader:
    """A program that loads checkpoints.

    Attributes:
        version: The version that the rules describe, and whether it was run or only read.
        review: Its findings on a checkpoint that is split over a number of devices. Unless one is a
            fault or comes from `doubt`, the verdict is that the checkpoint loads.
        remedy: What to do about a dialect, a scheme or a scale's name that it does not load.
        formats: The FP8 formats of the weights that it loads.
    """

    name: str
    version: str
    review: Callable[[ParsedCheckpoint, int], Iterator[Finding]]
    remedy: str = USE_CONVERT
    formats: tuple[str, ...] = ("float8_e4m3fn",)

    def fault(self, tensor: str, code: str, cause: str, remedy: str) -> Finding:
        return Finding(code, tensor, f"{self.name} {cause}", remedy, "fault", self.name)

    def warning(self, tensor: str, code: str, cause: str, remedy: str) -> Finding:
        return Finding(code, tensor, f"{self.name} {cause}", remedy, "warning", self.name)

    def doubt(self, tensor: str, cause: str, remedy: str) -> Finding:
        """Why it is not known whether the checkpoint loads, and what would settle that."""
        return Finding(UNVERIFIED, tensor, cause, remedy, "warning", self.name)

    def dialect_problems(self, parsed: ParsedCheckpoint, layer: Layer) -> Iterator[Problem]:
        """The fault, if this loader lacks the layer's dialect, scheme, scale name or format."""
        dialect, kind = parsed.dialect, layer.kind
        if (names := parsed.support.in_loader(self.name).scale_names.get(kind)) is None:
            cause = (
                f"does not load {kind} scales in the {dialect} dialect: it fails, or ignores them"
            )
            yield "unsupported-dialect", cause, self.remedy
        elif layer.scale_name not in names:
            # A name that the dialect itself lacks is reported once, for all loaders.
            if layer.scale_name in parsed.declaration.scale_names:
                cause = f"looks for the scale as {names[0]}, and it is stored as {layer.scale_name}"
                yield "scale-name", cause, self.remedy
        elif layer.scheme.format.name not in self.formats and kind not in FP4_KINDS:
            cause = f"has no {layer.scheme.format} weights in this dialect"
            yield "unsupported-format", cause, "Dequantize the checkpoint, and quantize it again"


def unusual_type(parsed: ParsedCheckpoint, layer: Layer) -> str | None:
    """A layer's codes or scales, if they are stored in another type than loaders need."""
    if not (types := parsed.declaration.stored_types.get(layer.kind)):
        return None
    packed = (layer.weight.module + form.codes for form in parsed.declaration.packed_forms)
    codes = next((name for name in packed if name in parsed.stored), layer.weight.name)
    for what, name, usual in zip(
        ("codes", "scales"), (codes, layer.scale.name), types, strict=True
    ):
        if (stored := parsed.stored.get(name)) and str(stored.element) != usual:
            return f"{layer.kind} {what} that are stored as {stored.element}, and not as {usual}"
    return None
