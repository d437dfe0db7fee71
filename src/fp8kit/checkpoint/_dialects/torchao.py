"""`quant_method` "torchao": the FP8 folders that diffusers loads, and those in NVFP4 or MX.

A weight `m.weight` is stored as `m._weight_qdata` and `m._weight_scale`. The files' metadata lists
every tensor of the model, with a record from which torchao builds it.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from fp8kit._backends import packing
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape, scheme_of
from fp8kit.checkpoint._dialects.declaration import (
    CHANNEL,
    MX,
    NV,
    Activations,
    Declaration,
    LayerScaling,
    PackedForm,
    SchemeName,
    kind_of,
)
from fp8kit.checkpoint._dialects.support import InDiffusers, Problem, Support
from fp8kit.checkpoint._dialects.writer import LayerParts, Writer
from fp8kit.checkpoint._files import FileTensor, Source, views
from fp8kit.checkpoint._files.folders import parse_json, parse_object
from fp8kit.checkpoint._model import diffusers
from fp8kit.checkpoint._plan import InputRule, LayerPlan, Plan
from fp8kit.checkpoint._results import CheckpointError, UnknownMethodError

_NAME = CARD_TAGS = "torchao"
_CODES, _SCALE = "._weight_qdata", "_weight_scale"
_LIST = "tensor_names"
_PLAIN, _FP8 = "Tensor", "Float8Tensor"
_WEIGHTS_ONLY = "Float8WeightOnlyConfig"
# A weight runs only in the type of its record, and by default diffusers loads the rest in this one.
_DTYPE = "bfloat16"
_REPAIR = f"Run `fp8kit convert --dialect {_NAME}`, which writes the description afresh"
_PACKED = PackedForm(
    ".weight",
    f".{_SCALE}",
    "._weight_per_tensor_scale",
    "._weight_act_per_tensor_scale",
    may_lack_tensor_scale=True,
)
_MX_KINDS: dict[str, SchemeName] = {"float4_e2m1fn_x2": "mxfp4", "float8_e4m3fn": "mxfp8"}


def read(source: Source) -> Declaration | None:
    """What the config or the metadata says, if either is in this dialect."""
    codes = {n.removesuffix(_CODES): t for n, t in source.tensors.items() if n.endswith(_CODES)}
    is_declared = source.quantization.get("quant_method") == _NAME
    if not (is_declared or (codes and not source.quantization and _LIST in _metadata(source))):
        return None
    loaders = ("transformers", "vllm", "sglang") if source.model_type else (diffusers.LIBRARY,)
    loaders = (diffusers.LIBRARY,) if diffusers.is_its_model(source) else loaders
    records = _records(source)
    in_blocks = {
        module: scaling
        for module, weight in codes.items()
        if len(weight.shape) == 2
        and (scaling := _in_blocks(source, module, records.get(f"{module}.weight", {})))
    }
    if other := next(_other_forms(source, records, in_blocks), None):
        known = "of torchao's forms, fp8kit reads FP8, and matrices in NVFP4, MXFP4 or MXFP8"
        raise UnknownMethodError(f"{other}; {known}", loaders)
    scalings = {}
    for module, weight in codes.items():
        if (name := f"{module}.weight") in source.tensors:
            raise CheckpointError(f"{name} is also stored as {weight.name}: remove the stale one")
        inputs = _fields(records.get(name, {})).get("act_quant_kwargs")
        block = _block(weight, source.tensors.get(f"{module}.{_SCALE}"))
        scalings[module] = in_blocks.get(
            module, LayerScaling(block, "dynamic" if inputs else "none")
        )
    unswizzled = [
        _unswizzled(codes[module], scale, scaling)
        for module, scaling in in_blocks.items()
        if _fields(records[f"{module}.weight"]).get("is_swizzled_scales")
        and (scale := source.tensors.get(module + _PACKED.scale))
    ]
    return Declaration(
        "torchao",
        scalings.get,
        (_SCALE,),
        loaders=loaders,
        has_loader_rules=diffusers.LIBRARY in loaders and not in_blocks,
        views={scale.name: scale for scale in unswizzled},
        packed_forms=(_PACKED,),
        renames={weight.name: f"{module}.weight" for module, weight in codes.items()},
    )


def declaring_keys(metadata: Mapping[str, str]) -> list[str]:
    """The keys of a file's metadata that describe its tensors to torchao."""
    records = [key for key, text in metadata.items() if text.startswith('{"_type"')]
    return [_LIST, *records] if records and _LIST in metadata else []


def _metadata(source: Source) -> dict[str, str]:
    """That of all shards. As in diffusers, the last one wins."""
    return {key: text for found in source.shards.values() for key, text in found.items()}


def _records(source: Source) -> dict[str, dict[str, Any]]:
    """The record of each listed tensor. It is empty if the metadata lacks it."""
    metadata = _metadata(source)
    names = parse_json(metadata.get(_LIST, "[]"), f"the metadata's {_LIST}")
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise CheckpointError(f"the metadata's {_LIST} must be a list of names")
    return {n: parse_object(metadata.get(n, "{}"), f"the metadata of {n}") for n in names}


def _fields(record: Mapping[str, Any]) -> dict[str, Any]:
    return fields if isinstance(fields := record.get("_data"), dict) else {}


def _in_blocks(source: Source, module: str, record: Mapping[str, Any]) -> LayerScaling | None:
    """How a weight is scaled, if its record says NVFP4, MXFP4 or MXFP8."""
    fields = _fields(record)
    inputs = _fields(given) if isinstance(given := fields.get("act_quant_kwargs"), dict) else None
    if record.get("_type") == "MXTensor" and (kind := _mx_kind(fields)):
        if inputs is None:
            return LayerScaling(MX, "none", kind)
        if of_inputs := _mx_kind(inputs):
            return LayerScaling(MX, "dynamic", kind, InputRule.beside(Scheme.of(of_inputs)).scheme)
    if record.get("_type") == "NVFP4Tensor" and fields.get("block_size") == NV[1]:
        if inputs is None:
            return LayerScaling(NV, "none", "nvfp4")
        if inputs.get("use_dynamic_per_tensor_scale"):
            return LayerScaling(NV, "dynamic", "nvfp4")
        if module + _PACKED.input_scale in source.tensors:
            return LayerScaling(NV, "static", "nvfp4")
        return LayerScaling(NV, "dynamic", "nvfp4", "NVFP4 inputs without a tensor scale")
    return None


def _mx_kind(fields: Mapping[str, Any]) -> SchemeName | None:
    element = fields.get("elem_dtype")
    is_mx = isinstance(element, dict) and fields.get("block_size") == MX[1]
    return _MX_KINDS.get(str(fields["elem_dtype"].get("_data"))) if is_mx else None


def _unswizzled(codes: FileTensor, scale: FileTensor, scaling: LayerScaling) -> FileTensor:
    """torchao stores swizzled scales in the usual order, under a shape of its own."""
    scheme, rows = scheme_of(str(scaling.packed)), codes.shape[0]
    columns = codes.nbytes // max(rows, 1) * 8 // scheme.format.bits
    grid = rows, columns // (NV if scheme.tensor_scale else MX)[1]
    height, width = packing.swizzled_shape(grid)
    if not scale.size == scale.nbytes == height * width:
        raise CheckpointError(f"{scale.name} must be {height * width} bytes of swizzled scales")
    return views.unswizzled(scale, grid)


def _other_forms(
    source: Source, records: Mapping[str, Mapping[str, Any]], in_blocks: Collection[str]
) -> Iterator[str]:
    """torchao's integer tensors, among others, have the same names and another meaning."""
    for name, record in records.items():
        if (
            record.get("_type", _PLAIN) not in (_PLAIN, _FP8)
            and name.removesuffix(".weight") not in in_blocks
        ):
            yield f"{name} is a {record['_type']}"
    for name, tensor in source.tensors.items():
        if name.endswith("_qdata") and name.removesuffix(_CODES) not in in_blocks:
            scale = source.tensors.get(name.removesuffix("qdata") + "scale")
            if not (name.endswith(_CODES) and isinstance(tensor.element, Format)):
                yield f"{name} is no FP8 weight"
            elif scale and scale.element != "float32":
                yield f"{scale.name} is {scale.element}"


def _block(weight: FileTensor, scale: FileTensor | None) -> Shape | None:
    """torchao spreads the scales evenly over the weight, whatever the record says."""
    if scale is None or len(scale.shape) != len(weight.shape) or not scale.size:
        return None
    if scale.shape == (*weight.shape[:1], 1):
        return CHANNEL
    sides = zip(weight.shape, scale.shape, strict=True)
    return None if scale.size == 1 else tuple(-1 if s == 1 else max(n // s, 1) for n, s in sides)


def _typed(name: str, fields: object, **more: object) -> dict[str, Any]:
    """An object as torchao serializes it."""
    return {"_type": name, "_data": fields, **more}


class _TorchAo(Writer):
    """Weights only, since torchao quantizes activations on recent GPUs alone."""

    name = _NAME
    library = diffusers.LIBRARY
    kinds = ("channel", "tensor")
    fuses = False
    scale_name = _SCALE
    scalar_shape = (1, 1)

    def keeps(self, source: Source, weight: FileTensor) -> str | None:
        known = diffusers.class_of(source)
        return known.need_to_be_wide(weight.module) if known else None

    def activations(self, wanted: Activations, kind: str) -> Activations:
        return "none"

    def parts(self, layer: LayerPlan) -> LayerParts:
        parts = super().parts(layer)
        return parts._replace(codes=parts.codes._replace(name=layer.weight.module + _CODES))

    def metadata(self, tensors: Sequence[FileTensor]) -> dict[str, str]:
        scales = {t.name: t for t in tensors if t.name.endswith(f".{_SCALE}")}
        records: dict[str, dict[str, Any]] = {}
        for tensor in (tensor for tensor in tensors if tensor.name not in scales):
            if not tensor.name.endswith(_CODES):
                records[tensor.name] = {"_type": _PLAIN}
                continue
            module = tensor.name.removesuffix(_CODES)
            sides = zip(tensor.shape, scales[f"{module}.{_SCALE}"].shape, strict=True)
            fields = {
                "block_size": [size // count for size, count in sides],
                "mm_config": None,
                "act_quant_kwargs": None,
                "kernel_preference": _typed("KernelPreference", "AUTO"),
                "dtype": _typed("torch.dtype", _DTYPE),
            }
            records[f"{module}.weight"] = _typed(
                _FP8, fields, _tensor_data_names=["qdata", "scale"]
            )
        return {key: json.dumps(x) for key, x in {**records, _LIST: list(records)}.items()}

    def config(self, plan: Plan) -> dict[str, Any]:
        if not diffusers.is_its_model(plan.source):
            raise CheckpointError(
                f"fp8kit writes the {self.name} dialect only for a model of diffusers, and "
                f"{plan.source.path} has no config.json that names such a class: drop `dialect`"
            )
        # Loading goes by each tensor's record, so this need not describe a mix or what is wide.
        by_row = any(kind_of(layer.scheme) == "channel" for layer in plan.layers.values())
        granularity = ("PerRow", {"dim": -1}) if by_row else ("PerTensor", {})
        fields = {
            "granularity": _typed(*granularity, _version=1),
            "set_inductor_config": True,
            "weight_dtype": _typed("torch.dtype", self.formats[0]),
        }
        return {
            "quant_method": self.name,
            "quant_type": {"default": _typed(_WEIGHTS_ONLY, fields, _version=2)},
            "modules_to_not_convert": None,
        }


WRITER = _TorchAo()


def _faults_of_description(source: Source) -> Iterator[Problem]:
    """Where the config or the metadata does not describe the tensors, as `parse` names them."""
    if source.config is not None and not source.quantization.get("quant_type"):
        yield "incomplete-config", "needs a quantization config with a quant_type", _REPAIR
    if not source.shards:  # it is only planned
        return
    records = _records(source)
    stored = {
        name: _FP8 if f"{tensor.module}.{_SCALE}" in source.tensors else _PLAIN
        for name, tensor in source.tensors.items()
        if not name.endswith(f".{_SCALE}")
    }
    if name := next((n for n in stored if records.get(n, {}).get("_type") != stored[n]), None):
        yield "undescribed-tensor", f"drops {name}, which the metadata does not describe", _REPAIR
    if name := next((name for name in records if name not in stored), None):
        cause = f"goes without {name}, which the metadata lists and no file holds"
        yield "missing-tensor", cause, "Download or copy the model again"
    types = {name: _fields(record).get("dtype") for name, record in records.items()}
    if name := next(
        (n for n, x in types.items() if x and x != _typed("torch.dtype", _DTYPE)), None
    ):
        cause = f"loads the model in {_DTYPE} but {name} in another type, so the first call raises"
        yield "dtype-clash", cause, f"Pass that type as dtype. Or else: {_REPAIR}"


def _untried_settings(source: Source) -> Iterator[str]:
    types = source.quantization.get("quant_type")
    usual = types.get("default") if isinstance(types, dict) else None
    if types and not (isinstance(usual, dict) and usual.get("_type") == _WEIGHTS_ONLY):
        yield f"a quant_type other than {_WEIGHTS_ONLY}"


SUPPORT = {
    _NAME: Support(
        diffusers=InDiffusers(
            dict.fromkeys(("channel", "tensor"), (_SCALE,)),
            untried_kinds=("block",),
            config_problems=_faults_of_description,
            untried_settings=_untried_settings,
        )
    )
}
