"""`quant_method` "fp8" and "mxfp8": DeepSeek, Qwen, Mistral, AutoFP8 and transformers' own."""

from typing import Any

from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape
from fp8kit.checkpoint._dialects.declaration import (
    BLOCK,
    MX,
    Activations,
    Declaration,
    LayerScaling,
    any_of,
    block_of,
    kind_of,
    names_in,
)
from fp8kit.checkpoint._dialects.writer import Writer
from fp8kit.checkpoint._files import Source


def read(source: Source) -> Declaration | None:
    """The meaning of the `quantization_config`, if it is in this dialect."""
    if (settings := source.quantization).get("quant_method") not in ("fp8", "mxfp8"):
        return None
    mx = settings["quant_method"] == "mxfp8"
    block: Shape | None = None
    if settings.get("weight_block_size") is not None:
        block = block_of(settings["weight_block_size"])
    elif mx:
        block = MX
    elif "weight_block_size" not in settings and any(
        name.endswith("weight_scale_inv") and tensor.size > 1
        for name, tensor in source.tensors.items()
    ):
        block = BLOCK  # transformers' default
    scaling = LayerScaling(
        block, "static" if settings.get("activation_scheme") == "static" else "dynamic"
    )

    # transformers prefers the first key and matches loosely; vLLM prefers the second.
    first, second = (names_in(settings, k) for k in ("modules_to_not_convert", "ignored_layers"))
    loose = tuple(first or second)
    starts = any_of(loose, r"(?:(?<=\.)|(?=\.|$))")

    def scaling_of(module: str) -> LayerScaling | None:
        head = not loose and module.endswith("lm_head") and not _is_fp8(source, module)
        return None if head or starts(module) or module.endswith(loose) else scaling

    return Declaration(
        "mxfp8" if mx else "fp8",
        scaling_of,
        ("weight_scale_inv", "scale", "qscale_weight", *(() if block else ("weight_scale",))),
        by_exception=True,
        skip_list=frozenset(second or first),
        targets=("Embedding",) if settings.get("modules_to_convert") else (),
    )


def _is_fp8(source: Source, module: str) -> bool:
    weight = source.tensors.get(f"{module}.weight")
    return weight is not None and isinstance(weight.element, Format)


class _Fp8(Writer):
    """Per-tensor scales take transformers' names, as it misloads AutoFP8's."""

    name = "fp8"
    kinds = ("block", "tensor", "mxfp8")
    weights_only = False
    scale_name = "weight_scale_inv"
    input_scale_name = "activation_scale"

    def config(
        self, scheme: Scheme, activations: Activations, quantized: list[str], kept: list[str]
    ) -> dict[str, Any]:
        mx = kind_of(scheme) == "mxfp8"
        return {
            "quant_method": "mxfp8" if mx else "fp8",
            "fmt": "e4m3",
            "activation_scheme": "static" if activations == "static" else "dynamic",
            "weight_block_size": list(scheme.block) if scheme.block else None,
            **({"scale_fmt": "ue8m0"} if mx else {}),
            "modules_to_not_convert": kept,
            "ignored_layers": kept,
        }


WRITER = _Fp8()
