"""How SYCL, CUDA, SPIR-V, ONNX and torch each cast, down to the byte."""

from fp8kit.compilers.systems._system import System, get, names

__all__ = ["System", "get", "names"]
