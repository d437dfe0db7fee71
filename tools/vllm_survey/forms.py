"""The ways of storing a layer that the survey tries, as headers and a quantization config."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fp8kit._spec import geometry
from fp8kit._spec.scheme import scheme_of
from fp8kit.checkpoint._dialects.declaration import FP4_KINDS, Activations
from fp8kit.checkpoint._dialects.registry import WRITERS
from fp8kit.checkpoint._files import FileTensor, Source, planned
from fp8kit.checkpoint._model.vllm import form_of
from fp8kit.checkpoint._plan import InputRule, LayerPlan, Plan
from fp8kit.checkpoint._planning import RoundToNearest

CT = "compressed-tensors"

_ANY = planned("any.weight", "bfloat16", (128, 128))
_MODELOPT = {
    "tensor": "FP8",
    "channel": "FP8_PER_CHANNEL_PER_TOKEN",
    "block": "FP8_PB_WO",
    "mxfp8": "MXFP8",
}


class Form(NamedTuple):
    """A way to store a layer. Its fields are the arguments of `form_of`."""

    dialect: str
    kind: str
    scale: str = "weight_scale"
    inputs: str = "dynamic"

    def __str__(self) -> str:
        return form_of(*self)

    @property
    def activations(self) -> Activations:
        if self.inputs.startswith("dynamic"):
            return "dynamic"
        return "none" if self.inputs == "none" else "static"

    @property
    def has_stacks(self) -> bool:
        """Whether there is a custom for storing a stack of experts in this form."""
        if self.kind in FP4_KINDS:
            return False
        return self.dialect != "modelopt" and self.scale != "scale" and self.activations != "static"

    def _layer(self, weight: FileTensor) -> LayerPlan:
        scheme = scheme_of(self.kind)
        inputs = InputRule.beside(scheme, 1.0 if self.activations == "static" else None)
        rule = None if self.activations == "none" else inputs
        return LayerPlan(weight, scheme, rule, RoundToNearest())

    def settings(self, kept: list[str]) -> dict[str, Any]:
        """The quantization config, whose skip list names just `kept`."""
        if self.dialect == "modelopt":
            return {"quant_method": "modelopt", "quant_algo": _MODELOPT[self.kind], "ignore": kept}
        writer = WRITERS[CT if self.dialect == CT else "fp8"]
        settings = writer.config(Plan(Source(Path(), {}, {}), {"": self._layer(_ANY)})) or {}
        if self.dialect != CT:
            return settings | dict.fromkeys(("ignored_layers", "modules_to_not_convert"), kept)
        if strategy := self.inputs.partition("dynamic-")[2]:
            settings["config_groups"]["group_0"]["input_activations"]["strategy"] = strategy
        # `quantize` gives experts a pattern too, which matches whatever vLLM calls their matrices.
        experts = {name.partition(".experts.")[0] for name in kept if ".experts.0." in name}
        patterns = [rf"re:{re.escape(parent)}\.experts\." for parent in sorted(experts)]
        return settings | {"ignore": kept + patterns}

    def tensors(self, weight: FileTensor) -> Iterator[FileTensor]:
        """What is stored for a weight."""
        scheme = scheme_of(self.kind)
        if self.kind in FP4_KINDS:
            yield from WRITERS[CT].parts(self._layer(weight)).tensors
            return
        shape = geometry.scale_shape(scheme, weight.shape) if scheme.block else ()
        if self.dialect == CT:
            shape = shape or (1,)
        elif self.dialect == "modelopt" and self.kind == "channel":
            shape = shape[:1]
        elif self.dialect == "modelopt" and self.kind == "block":
            shape = shape[0], 1, shape[1], 1
        name = f"{weight.module}.{self.scale}"
        if weight.module == weight.name:
            name = weight.name + self.scale.removeprefix("weight")
        yield planned(weight.name, scheme.format, weight.shape)
        yield planned(name, "uint8" if self.kind == "mxfp8" else "float32", shape)
        if self.activations == "static":
            yield planned(f"{weight.module}.{self.inputs}", "float32", shape[:1] and (1,))


CHANNEL = Form(CT, "channel")
BLOCK = Form("fp8", "block", "weight_scale_inv")

FORMS = (
    *(
        Form(CT, kind, inputs=inputs)
        for inputs in ("dynamic", "none")
        for kind in ("channel", "tensor", "block", "mxfp8")
    ),
    Form(CT, "channel", inputs="input_scale"),
    Form(CT, "tensor", inputs="input_scale"),
    BLOCK,
    Form("fp8", "block", "scale"),
    Form("fp8", "tensor"),
    Form("fp8", "tensor", inputs="input_scale"),
    Form("fp8", "tensor", "weight_scale_inv"),
    Form("fp8", "tensor", "weight_scale_inv", "activation_scale"),
    Form("mxfp8", "mxfp8", "weight_scale_inv"),
    Form("modelopt", "tensor", inputs="input_scale"),
    Form("modelopt", "channel"),
    Form("modelopt", "block", inputs="none"),
    Form("modelopt", "mxfp8"),
    Form(CT, "channel", inputs="dynamic-tensor"),
    Form(CT, "tensor", inputs="dynamic-token"),
    Form(CT, "nvfp4", inputs="none"),
    Form(CT, "nvfp4", inputs="input_global_scale"),
    Form(CT, "mxfp4"),
    Form(CT, "mxfp4", inputs="none"),
)
