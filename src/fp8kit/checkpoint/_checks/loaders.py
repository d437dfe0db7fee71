"""What each loader can load, as data, with the version that it was taken from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

LoaderName = Literal["transformers", "vllm", "comfyui"]

_KINDS = ("tensor", "channel", "block", "mxfp8")
_INVERSE = ("weight_scale_inv", "scale", "qscale_weight")


@dataclass(frozen=True)
class Loader:
    """A loader's limits. A form is a dialect and a kind of scheme.

    Attributes:
        scale_names: The forms that it loads, each with the names under which it finds the scale.
        formats: The formats of the weights.
        otherwise: The remedy for any other form.
        guesses_blocks: Forms for which it divides the weight's shape by the scale's.
        whole_input_blocks: Forms that need K to be whole blocks if activations are quantized.
        no_experts: Forms that it cannot load for mixture-of-experts layers.
        bfloat16_only: Forms that it multiplies out in bfloat16, whatever the model's type.
        rounds_scales: Dialects whose scales it rounds to the model's type.
        splits: By model type, layers that it splits on loading, without their scales.
        stacked_experts: Whether it finds the scales of experts that are stacked in 3-D tensors.
        fuses: Whether it joins q/k/v and gate/up, and splits layers for tensor parallelism.
        exact_skip_list: Whether the fp8 dialect's skip list must hold full names.
    """

    name: LoaderName
    version: str
    scale_names: Mapping[tuple[str, str], tuple[str, ...]]
    otherwise: str
    formats: tuple[str, ...] = ("float8_e4m3fn",)
    guesses_blocks: tuple[tuple[str, str], ...] = ()
    whole_input_blocks: tuple[tuple[str, str], ...] = ()
    no_experts: tuple[tuple[str, str], ...] = ()
    bfloat16_only: tuple[tuple[str, str], ...] = ()
    rounds_scales: tuple[str, ...] = ()
    splits: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    stacked_experts: bool = False
    fuses: bool = False
    exact_skip_list: bool = False


LOADERS: dict[str, Loader] = {
    "transformers": Loader(
        "transformers",
        "5.27.1 with compressed-tensors 0.21.0, run on a CPU",
        {
            **{("compressed-tensors", kind): ("weight_scale",) for kind in _KINDS},
            **{("fp8", kind): _INVERSE for kind in ("tensor", "block", "mxfp8")},
            ("mxfp8", "mxfp8"): _INVERSE,
        },
        "Run `fp8kit convert --dialect compressed-tensors`",
        guesses_blocks=(("fp8", "block"),),
        whole_input_blocks=(("compressed-tensors", "block"),),
        no_experts=(("compressed-tensors", "block"), ("compressed-tensors", "mxfp8")),
        bfloat16_only=(("compressed-tensors", "mxfp8"),),
        rounds_scales=("compressed-tensors",),
        splits={
            "gte": ("qkv_proj", "up_gate_proj"),
            "hrm_text": ("gqkv_proj", "gate_up_proj"),
            "inkling_mm_model": ("w13_dn",),
            "jina_embeddings_v3": ("Wqkv",),
            "lara_mini": ("in_proj",),
            "nomic_bert": ("Wqkv",),
            "radio": ("qkv",),
            "sapiens2": ("w12",),
        },
    ),
    "vllm": Loader(
        "vllm",
        "0.35.0, read from its source",
        {
            **{
                (d, kind): ("weight_scale",)
                for d in ("compressed-tensors", "modelopt")
                for kind in _KINDS
            },
            ("fp8", "tensor"): ("weight_scale", "qscale_weight"),
            ("fp8", "block"): _INVERSE,
            ("mxfp8", "mxfp8"): ("weight_scale",),
        },
        "Run `fp8kit convert --dialect compressed-tensors`",
        stacked_experts=True,
        fuses=True,
        exact_skip_list=True,
    ),
    "comfyui": Loader(
        "comfyui",
        "commit 018855e, read from its source",
        {("comfyui", "tensor"): ("weight_scale", "scale_weight")},
        "Run `fp8kit convert --dialect comfyui` if there is one scale to a tensor, and otherwise "
        "`fp8kit dequantize` and then `fp8kit quantize --dialect comfyui`",
        formats=("float8_e4m3fn", "float8_e5m2"),
        stacked_experts=True,
    ),
}
