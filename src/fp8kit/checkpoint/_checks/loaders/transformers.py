"""What transformers loads."""

from collections.abc import Iterator

from fp8kit._spec.scheme import scale_type
from fp8kit.checkpoint._checks.loaders.loader import (
    INVERSE_NAMES,
    KINDS,
    USE_CHANNEL,
    Loader,
    Problem,
)
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._results import Finding

# Habits, each with the dialects and kinds of scheme that have it.
_GUESSES_BLOCKS = {("fp8", "block")}  # from the shapes of the weight and its scale
_NEEDS_WHOLE_INPUT_BLOCKS = {("compressed-tensors", "block")}
_RAISES_ON_EXPERTS = {("compressed-tensors", "block"), ("compressed-tensors", "mxfp8")}
_BFLOAT16_ONLY = {("compressed-tensors", "mxfp8")}
_ROUNDS_SCALES = {("compressed-tensors", kind) for kind in KINDS}  # to the model's type


def _review(parsed: ParsedCheckpoint, ranks: int) -> Iterator[Finding]:
    model = parsed.source.setting("dtype", "torch_dtype")
    for name, layer in parsed.layers.items():
        problems = [*LOADER.dialect_problems(parsed, layer)] or _layer_problems(parsed, layer)
        yield from (LOADER.fault(name, *problem) for problem in problems)
        rounds = (parsed.dialect, layer.kind) in _ROUNDS_SCALES and model in ("bfloat16", "float16")
        if rounds and layer.scale.element != model and not scale_type(layer.scheme).powers_of_two:
            cause = f"may round this {layer.scale.element} scale to the model's {model}"
            remedy = "Load the model in float32 for the exact values"
            yield LOADER.warning(layer.scale.name, "rounded-scale", cause, remedy)
    forms = {(parsed.dialect, layer.kind) for layer in parsed.layers.values()}
    if model in ("float16", "float32") and forms & _BFLOAT16_ONLY:
        cause = f"turns these weights into bfloat16, and then raises in a {model} model"
        remedy = "Load it in bfloat16, or with CompressedTensorsConfig(dequantize=True)"
        yield LOADER.warning("config.json", "needs-bfloat16", cause, remedy)


def _layer_problems(parsed: ParsedCheckpoint, layer: Layer) -> Iterator[Problem]:
    form, shape, block = (parsed.dialect, layer.kind), layer.weight.shape, layer.scheme.block
    if len(shape) == 3:
        cause = "drops the scales of experts that are stacked in one tensor"
        yield "stacked-experts", cause, "Run `fp8kit dequantize`"
    if form in _RAISES_ON_EXPERTS and structure.experts_of(layer.weight.module):
        cause = f"raises on experts with {layer.kind} scales in {parsed.dialect}"
        yield "unsupported-experts", cause, "Use the fp8 dialect"
    if not block or len(shape) != 2:
        return
    if form in _GUESSES_BLOCKS:
        for size, step, count in zip(shape, block, layer.scale.shape, strict=True):
            if size % step and count > 1:
                fate = "raises" if size % count else f"silently uses blocks of {size // count}"
                cause = f"guesses the block from the shapes; {size} is not a multiple of {step}"
                yield "ragged-block", f"{cause}, so it {fate}", USE_CHANNEL
                break
    if form in _NEEDS_WHOLE_INPUT_BLOCKS and layer.activations != "none" and shape[1] % block[1]:
        cause = f"raises on quantizing {shape[1]} inputs, which is not a multiple of {block[1]}"
        yield "ragged-block", cause, USE_CHANNEL


LOADER: Loader = Loader(
    "transformers",
    "5.27.1 with compressed-tensors 0.21.0, run on a CPU",
    _review,
    {
        **{("compressed-tensors", kind): ("weight_scale",) for kind in KINDS},
        **{("fp8", kind): INVERSE_NAMES for kind in ("tensor", "block", "mxfp8")},
        ("mxfp8", "mxfp8"): INVERSE_NAMES,
    },
)
