"""FP8 checkpoints: read every dialect, and never write one that loads wrongly. No torch needed.

A source is a folder, a safetensors file or the name of a model on the Hugging Face Hub.
"""

from fp8kit.checkpoint._check import check
from fp8kit.checkpoint._convert import convert
from fp8kit.checkpoint._dequantize import dequantize
from fp8kit.checkpoint._open import open
from fp8kit.checkpoint._quantize import quantize
from fp8kit.checkpoint._results import CheckpointError, Finding, Report, Summary
from fp8kit.checkpoint._save import save

__all__ = [
    "CheckpointError",
    "Finding",
    "Report",
    "Summary",
    "check",
    "convert",
    "dequantize",
    "open",
    "quantize",
    "save",
]
