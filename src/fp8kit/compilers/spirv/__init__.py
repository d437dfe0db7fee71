"""Vulkan compute shaders that convert between a format and float16, bfloat16 or float32."""

from fp8kit.compilers.spirv._shaders import binary, glsl

__all__ = ["binary", "glsl"]
