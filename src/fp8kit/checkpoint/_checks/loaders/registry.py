"""The list of loaders."""

from typing import Literal

from fp8kit.checkpoint._checks.loaders import comfyui, sglang, transformers, vllm

LoaderName = Literal["transformers", "vllm", "sglang", "comfyui"]

LOADERS = {module.LOADER.name: module.LOADER for module in (transformers, vllm, sglang, comfyui)}
