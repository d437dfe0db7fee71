"""What transformers asks of a `quantization_config`, beyond what it takes to read the weights."""

from collections.abc import Iterator
from typing import Any

from fp8kit.checkpoint._checks.loaders.loader import Problem
from fp8kit.checkpoint._dialects.parse import ParsedCheckpoint

_REWRITE = "Run `fp8kit convert`, which writes the configuration afresh"

# The formats of a config group under which compressed-tensors takes one code for each element.
_FORMATS = (None, "float-quantized", "naive-quantized", "int-quantized")
_MX_FORMATS = (None, "mxfp8-quantized")
_INPUT_STRATEGIES = (None, "tensor", "token", "group")
# The fields of its QuantizationArgs, which raises on any other.
_FIELDS = {
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}


def problems(parsed: ParsedCheckpoint) -> Iterator[Problem]:
    """Settings under which it is known to raise, or to return wrong values."""
    settings = parsed.source.quantization
    if not parsed.layers:
        return
    if groups := _groups(settings):
        if (status := settings.get("quantization_status")) != "compressed":
            cause = f"takes the codes for plain weights, as quantization_status is {status!r}"
            yield "wrong-setting", cause, 'Set "quantization_status": "compressed"'
        if any(group.get("format") == "dense" for group in groups):
            yield (
                "wrong-setting",
                "takes the codes for plain weights in the format 'dense'",
                _REWRITE,
            )
    elif settings.get("quant_method") == "fp8":
        scheme = settings.get("activation_scheme", "dynamic")
        if str(scheme).lower() not in ("dynamic", "static"):
            cause = f"raises on the activation_scheme {scheme!r}"
            yield "wrong-setting", cause, 'Set "activation_scheme": "dynamic"'


def unusual(parsed: ParsedCheckpoint) -> Iterator[str]:
    """Settings that are not known to load, and that a rehearsal can judge."""
    settings = parsed.source.quantization
    if not (parsed.layers and (groups := _groups(settings))):
        return
    for group in groups:
        weights, inputs = group["weights"], group.get("input_activations") or {}
        is_mx = weights.get("group_size") == 32 and "uint8" in str(weights.get("scale_dtype"))
        known: tuple[str | None, ...] = _MX_FORMATS if is_mx else _FORMATS
        if is_fp4 := weights.get("num_bits") == 4:
            known = (None, "mxfp4-pack-quantized" if is_mx else "nvfp4-pack-quantized")
        if group.get("format") not in known:
            yield f"the format {group['format']!r}"
        yield from (f"the field {key!r}" for key in sorted({*weights, *inputs} - _FIELDS))
        if weights.get("dynamic"):
            yield "dynamic weights"
        if inputs.get("strategy") not in _INPUT_STRATEGIES + ("tensor_group",) * is_fp4:
            yield f"the strategy {inputs['strategy']!r} for activations"
    if not parsed.declaration.widens_in_a_hook:  # which drops the scales of inputs and the cache
        yield from ["several config groups under dequantize"] * (len(groups) > 1)
        return
    has_cache_scales = any(name.endswith(".k_scale") for name in parsed.source.tensors)
    if settings.get("kv_cache_scheme") and not has_cache_scales:
        yield "a kv_cache_scheme without a k_scale"
    has_keys = any(name.endswith(".k_proj.weight") for name in parsed.source.tensors)
    if (
        settings.get("kv_cache_scheme")
        and has_keys
        and not parsed.source.count("num_key_value_heads")
    ):
        yield "a kv_cache_scheme without num_key_value_heads"


def _groups(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """The config groups that quantize weights, whose types the dialect's reader has checked."""
    if settings.get("quant_method") != "compressed-tensors":
        return []
    groups = (settings.get("config_groups") or {}).values()
    return [group for group in groups if group and group.get("weights")]
