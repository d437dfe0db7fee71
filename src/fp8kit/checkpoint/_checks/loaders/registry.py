"""The list of loaders."""

from typing import Literal

from fp8kit.checkpoint._checks.loaders import (
    comfyui,
    diffusers,
    llama_cpp,
    sglang,
    transformers,
    vllm,
)

LoaderName = Literal["transformers", "vllm", "sglang", "comfyui", "llama.cpp", "diffusers"]

LOADERS = {
    module.LOADER.name: module.LOADER
    for module in (transformers, vllm, sglang, comfyui, llama_cpp, diffusers)
}
