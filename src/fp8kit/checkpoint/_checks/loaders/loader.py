"""What all loaders' rules have in common."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from fp8kit.checkpoint._dialects.declaration import FP4_KINDS
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._results import UNVERIFIED, Finding

# A finding's code, its cause as it follows the loader's name, and its remedy.
Problem: TypeAlias = tuple[str, str, str]

KINDS = ("tensor", "channel", "block", "mxfp8")
# What vLLM and SGLang have of FP4, by their sources.
SERVED_FP4 = {
    ("compressed-tensors", "nvfp4"): ("weight_scale",),
    ("compressed-tensors", "mxfp4"): ("weight_scale",),
    ("modelopt", "nvfp4"): ("weight_scale",),
    ("fp8", "mxfp4"): ("scale",),
}
INVERSE_NAMES = ("weight_scale_inv", "scale", "qscale_weight")
USE_CHANNEL = "Use channel scales, or leave the layer unquantized"
USE_CONVERT = "Run `fp8kit convert --dialect compressed-tensors`"


@dataclass(frozen=True)
class Loader:
    """A program that loads checkpoints.

    Attributes:
        version: That which the rules describe, and whether it was run or only read.
        review: Its findings on a checkpoint that is split over a number of devices. Unless one is a
            fault or comes from `doubt`, the verdict is that the checkpoint loads.
        scale_names: Each dialect and kind of scheme that it loads, with its names for the scale.
        otherwise: The remedy for any other dialect or scheme.
        formats: The formats of the weights.
    """

    name: str
    version: str
    review: Callable[[ParsedCheckpoint, int], Iterator[Finding]]
    scale_names: Mapping[tuple[str, str], tuple[str, ...]]
    otherwise: str = USE_CONVERT
    formats: tuple[str, ...] = ("float8_e4m3fn",)

    def fault(self, tensor: str, code: str, cause: str, remedy: str) -> Finding:
        return Finding(code, tensor, f"{self.name} {cause}", remedy, "fault", self.name)

    def warning(self, tensor: str, code: str, cause: str, remedy: str) -> Finding:
        return Finding(code, tensor, f"{self.name} {cause}", remedy, "warning", self.name)

    def doubt(self, tensor: str, cause: str, remedy: str) -> Finding:
        """Why it is not known whether the checkpoint loads, and what would settle that."""
        return Finding(UNVERIFIED, tensor, cause, remedy, "warning", self.name)

    def dialect_problems(self, parsed: ParsedCheckpoint, layer: Layer) -> Iterator[Problem]:
        """Whether it lacks the layer's dialect, scheme, scale name or format."""
        dialect, kind = parsed.dialect, layer.kind
        if (names := self.scale_names.get((dialect, kind))) is None:
            cause = (
                f"does not load {kind} scales in the {dialect} dialect: it fails, or ignores them"
            )
            yield "unsupported-dialect", cause, self.otherwise
        elif layer.scale_name not in names:
            # A name that the dialect itself lacks is reported once, for all loaders.
            if layer.scale_name in parsed.declaration.scale_names:
                cause = f"looks for the scale as {names[0]}, and it is stored as {layer.scale_name}"
                yield "scale-name", cause, self.otherwise
        elif layer.scheme.format.name not in self.formats and kind not in FP4_KINDS:
            cause = f"has no {layer.scheme.format} weights in this dialect"
            yield "unsupported-format", cause, "Dequantize the checkpoint, and quantize it again"
