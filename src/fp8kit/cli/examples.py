"""The example at the end of each command's help.

Typer would wrap an epilog to the terminal's width, and the copied lines would be several commands.
"""

from typing import Any

from typer.core import TyperCommand, TyperGroup

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# By command: what the example does, and its arguments. Some read what `quantize` writes.
_EXAMPLES = {
    "formats": ("list the formats", ""),
    "show": ("see how two values round to e4m3fn", "e4m3fn 0.3 500"),
    "quantize": ("write a model from the Hub in FP8", f"{_MODEL} smollm2-fp8"),
    "dequantize": ("go back to bfloat16", "smollm2-fp8 smollm2-bf16"),
    "convert": (
        "rewrite a checkpoint of the fp8 dialect",
        "Qwen/Qwen3-0.6B-FP8 qwen3-ct --dialect compressed-tensors",
    ),
    "check": ("ask whether vLLM will load it", "smollm2-fp8 --loader vllm"),
    "evaluate": ("compare the FP8 schemes, with charts", f"{_MODEL} --report report.html"),
    "emit": ("write test vectors for e4m3fn", "vectors e4m3fn -o e4m3fn.csv"),
    "stablehlo": ("quantize a matrix to MXFP8", "mxfp8 --shape 8x128 -o quantize.mlir"),
    "spirv": ("narrow float32 to e4m3fn", "e4m3fn --overflow saturate -o encode.spv"),
    "glsl": ("widen e5m2 to float32", "e5m2 --to float32 -o decode.comp"),
    "vectors": ("write hard blocks for an NVFP4 kernel", "nvfp4 -o nvfp4.csv"),
}


def _with_example(help: str, context: Any) -> str:
    purpose, arguments = _EXAMPLES[context.command.name]
    line = f"{context.command_path} {arguments}".rstrip()
    # Under rich, the help is already printed, and its text is empty.
    return f"{help}\n\n".lstrip() + f"Example: {purpose}.\n\n  {line}\n"


class Command(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        return _with_example(super().get_help(ctx), ctx)


class Group(TyperGroup):
    def get_help(self, ctx: Any) -> str:
        return _with_example(super().get_help(ctx), ctx)
