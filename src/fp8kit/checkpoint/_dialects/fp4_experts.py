"""FP4 experts in a checkpoint whose `quant_method` declares the FP8 of its other layers."""

from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint._dialects import compressed_tensors, modelopt
from fp8kit.checkpoint._dialects.declaration import MX, NV, Activations, LayerScaling, PackedForm
from fp8kit.checkpoint._dialects.packed import BYTES
from fp8kit.checkpoint._files import Source

EXPERT_DTYPE = "expert_dtype"  # DeepSeek-V4 has this outside the quantization config
# The fields of the quantization config by which other models declare MXFP4 experts.
_MXFP4_FIELDS = ("routed_experts_quant_method", "store_dtype", EXPERT_DTYPE)
FIELDS = (*_MXFP4_FIELDS, "moe_quant_algo", "moe_quant_format")

_NVFP4_FORMS = (modelopt.PACKED, modelopt.STACKED, compressed_tensors.PACKED)
_MXFP4_FORMS = tuple(PackedForm(".weight", end) for end in (".scale", ".weight_scale_inv"))
FORMS = (*_MXFP4_FORMS, *_NVFP4_FORMS)  # ModelOpt's form serves MXFP4 too


def has_nvfp4(source: Source) -> bool:
    """Whether the quantization config declares NVFP4 experts."""
    settings = source.quantization
    if str(settings.get("moe_quant_algo")).upper() != "NVFP4":
        return False
    modelopt.require_nvfp4_blocks(settings)
    return True


def are_declared(source: Source) -> bool:
    """Whether the quantization config itself declares FP4 experts of either kind."""
    values = (str(source.quantization.get(field)).lower() for field in _MXFP4_FIELDS)
    return has_nvfp4(source) or "mxfp4" in values


def scaling_of(source: Source, module: str) -> LayerScaling | None:
    """How a module is scaled if it is FP4. No config lists those, so their tensors must tell."""
    tensors = source.tensors
    forms = [
        form
        for form in _NVFP4_FORMS
        if (codes := tensors.get(module + form.codes)) and codes.element in BYTES
    ]
    if not forms:
        return None
    # Experts that were left out of a conversion to NVFP4 still have MXFP4's scales.
    if has_nvfp4(source) and not any(module + form.scale in tensors for form in _MXFP4_FORMS):
        is_static = module + forms[0].input_scale in tensors
        activations: Activations = "static" if is_static else "dynamic"
        return LayerScaling(NV, activations, "nvfp4")
    if are_declared(source) or source.setting(EXPERT_DTYPE) == "fp4":
        return LayerScaling(MX, "dynamic", "mxfp4", Scheme.of("mxfp8"))
    return None
