"""`quant_method` "fp8" and "mxfp8": DeepSeek, Qwen, Mistral, AutoFP8 and transformers' own."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape, scale_type
from fp8kit.checkpoint._dialects import fp4_experts
from fp8kit.checkpoint._dialects.declaration import (
    BLOCK,
    MX,
    SERVERS,
    Declaration,
    LayerScaling,
    any_of,
    as_pattern,
    block_of,
    kind_of,
    names_in,
)
from fp8kit.checkpoint._dialects.support import (
    InLlamaCpp,
    InSglang,
    InTransformers,
    InVllm,
    Problem,
    Support,
)
from fp8kit.checkpoint._dialects.writer import Writer, kept_names, module_names
from fp8kit.checkpoint._files import FileTensor, Source, planned
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._model.layout import READ_UNSCALED
from fp8kit.checkpoint._plan import Plan
from fp8kit.checkpoint._results import CheckpointError

CARD_TAGS = "autofp8"
MODEL_CONFIG_KEYS = (fp4_experts.EXPERT_DTYPE,)
_WRITTEN = (
    *("quant_method", "fmt", "activation_scheme", "weight_block_size"),
    *("modules_to_not_convert", "ignored_layers"),
)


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
    loose = first or second
    skips = _loose_matcher(loose)

    @functools.cache
    def scaling_of(module: str) -> LayerScaling | None:
        if fp4 := fp4_experts.scaling_of(source, module):
            return fp4
        head = not loose and module.endswith("lm_head") and not _is_fp8(source, module)
        return None if head or skips(module) else scaling

    has_fp4 = fp4_experts.are_declared(source)
    written = (*_WRITTEN, *(fp4_experts.FIELDS if has_fp4 else ()))
    return Declaration(
        "mxfp8" if mx else "fp8",
        scaling_of,
        ("weight_scale_inv", "scale", "qscale_weight", *("weight_scale",) * (has_fp4 or not block)),
        by_exception=True,
        skip_list=frozenset(second or first),
        renames_skip_list=True,
        has_loader_rules=not has_fp4,
        untried_loaders=SERVERS if has_fp4 else (),
        packed_forms=fp4_experts.FORMS,
        targets=("Embedding",) if settings.get("modules_to_convert") else (),
        extras={key: value for key, value in settings.items() if value and key not in written},
    )


def _loose_matcher(entries: Sequence[str]) -> Callable[[str], bool]:
    """As in transformers, an entry is a name's end, or a regular expression for its first parts."""
    listed = set(entries)
    starts = any_of((e for e in entries if re.search(r"[^\w.-]", e)), r"(?:(?<=\.)|(?=\.|$))")
    lengths = sorted({len(entry) for entry in entries})
    return lambda module: (
        not listed.isdisjoint(_beginnings(module))
        or any(module[-length:] in listed for length in lengths)
        or bool(starts(module))
    )


def _beginnings(module: str) -> Iterator[str]:
    """A name's first parts, with and without the dot that follows them."""
    for dot in re.finditer(r"\.", module):
        yield from (module[: dot.start()], module[: dot.end()])


def _is_fp8(source: Source, module: str) -> bool:
    weight = source.tensors.get(f"{module}.weight")
    return weight is not None and isinstance(weight.element, Format)


class _Fp8(Writer):
    """Per-tensor scales take transformers' names, as it misloads AutoFP8's."""

    name = "fp8"
    kinds = ("block", "tensor", "mxfp8")
    weights_only = False
    mixes = False
    scale_name = "weight_scale_inv"
    input_scale_name = "activation_scale"

    def keeps(self, source: Source, weight: FileTensor) -> str | None:
        known = architecture_of(source)
        place = known and known.own.place(weight.name)
        module = place.modules[0] if place else weight.module
        if re.search(r"weight\b|\.scale\b", module):
            return "transformers takes part of its name for a tensor's"
        if not (known and place) or (place.kind == "stack" and not known.own.no_fp8_experts):
            return None
        if place.kind == "linear subclass":
            return "on a GPU, transformers has no FP8 form of its class"
        if ".experts." in module:
            return "on a GPU, transformers has no FP8 form of these experts"
        if _loose_matcher(known.own.float32)(module):
            return "transformers keeps it in float32"
        return READ_UNSCALED if module.rpartition(".")[2] in known.own.read_attributes else None

    def cache_scale(self, name: str, scale: FileTensor) -> FileTensor | None:
        return planned(name, "float32", ()) if scale.size == 1 else None

    def extra_config(self, schemes: list[Scheme], extras: Mapping[str, Any]) -> dict[str, Any]:
        # Such scales are widened to float32, and this still tells kernels what they are.
        exact = all(scale_type(scheme).powers_of_two for scheme in schemes)
        return {"scale_fmt": "ue8m0"} if exact or extras.get("scale_fmt") == "ue8m0" else {}

    def config(self, plan: Plan) -> dict[str, Any]:
        _, scheme, inputs, *_ = next(iter(plan.layers.values()))
        forms = {
            (
                kind_of(x.scheme),
                x.scheme.block,
                x.inputs and (x.inputs.scheme, x.inputs.scale is None),
            )
            for x in plan.layers.values()
        }
        if len(forms) > 1:
            raise CheckpointError(f"the {self.name} dialect declares one scheme for all layers")
        quantized, kept = module_names(plan, plan.layers.values()), kept_names(plan)
        mx = kind_of(scheme) == "mxfp8"
        # An entry that transformers would also find in a quantized name is pinned to its own.
        names = {re.sub(r"experts\.\d+", "experts.0", name) for name in quantized}
        starts = {start for name in names for start in _beginnings(name)}
        lengths = {len(module) for module in kept}
        taken = starts | {name[-length:] for name in names for length in lengths}
        pinned = [as_pattern(m) if m in taken or "#" in m else m for m in kept]
        return {
            "quant_method": "mxfp8" if mx else "fp8",
            "fmt": "e4m3",
            "activation_scheme": "static" if inputs and inputs.scale is not None else "dynamic",
            "weight_block_size": list(scheme.block) if scheme.block else None,
            **({"scale_fmt": "ue8m0"} if mx else {}),
            "modules_to_not_convert": pinned,
            "ignored_layers": [module for module in kept if "#" not in module],
        }


WRITER = _Fp8()


def _unknown_activation_scheme(source: Source) -> Iterator[Problem]:
    scheme = source.quantization.get("activation_scheme", "dynamic")
    if str(scheme).lower() not in ("dynamic", "static"):
        cause = f"raises on the activation_scheme {scheme!r}"
        yield "wrong-setting", cause, 'Set "activation_scheme": "dynamic"'


def _missing_activation_scheme(source: Source) -> Iterator[Problem]:
    if "activation_scheme" not in source.quantization:
        cause = "raises on a quantization config without activation_scheme"
        yield "incomplete-config", cause, 'Add "activation_scheme": "dynamic"'


def _blocks_without_a_size(source: Source) -> Iterator[str]:
    """llama.cpp has no default for the size of a block, as transformers has."""
    scales = (tensor for name, tensor in source.tensors.items() if name.endswith("_scale_inv"))
    if not source.quantization.get("weight_block_size") and any(x.size > 1 for x in scales):
        yield "block scales without a weight_block_size"


_INVERSE_NAMES = ("weight_scale_inv", "scale", "qscale_weight")
_SERVED = {
    "tensor": ("weight_scale", *_INVERSE_NAMES),
    "block": _INVERSE_NAMES,
    "mxfp4": ("scale",),
}

SUPPORT = {
    "fp8": Support(
        transformers=InTransformers(
            {**dict.fromkeys(("tensor", "block", "mxfp8"), _INVERSE_NAMES), "mxfp4": ("scale",)},
            config_problems=_unknown_activation_scheme,
            has_gpu_path=True,
            renames_scale_parameters=True,
            guesses_blocks=True,
            untried_fp4_experts=True,
        ),
        vllm=InVllm(_SERVED, config_problems=_missing_activation_scheme),
        sglang=InSglang(
            _SERVED,
            config_problems=_missing_activation_scheme,
            scale_parameters={"tensor": "weight_scale", "block": "weight_scale_inv"},
            fuses_only_whole_blocks=True,
        ),
        llama_cpp=InLlamaCpp(
            dict.fromkeys(("tensor", "block"), ("weight_scale_inv",)),
            untried_kinds=("mxfp8", "mxfp4"),
            untried_settings=_blocks_without_a_size,
            refuses_cache_scales=True,
        ),
    ),
    "mxfp8": Support(
        transformers=InTransformers(
            {"mxfp8": _INVERSE_NAMES}, has_gpu_path=True, renames_scale_parameters=True
        ),
        vllm=InVllm({"mxfp8": ("weight_scale", *_INVERSE_NAMES)}),
        sglang=InSglang({"mxfp8": _INVERSE_NAMES}),
        llama_cpp=InLlamaCpp(
            {"mxfp8": ("weight_scale_inv",)},
            untried_settings=_blocks_without_a_size,
            refuses_cache_scales=True,
        ),
    ),
}
