"""An adapter's config, for the stacks of the dequantized model and for the layers of this one."""

import copy
import json
import re
import zlib
from typing import Any

from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper

from fp8kit.torch._model.adapters import stacks

# A saved config keeps the settings that it was trained with under this key of `auto_mapping`.
# That is the one field that peft takes with any content, and without a warning.
_RECORD = "fp8kit_trained_with"
_TARGETS_AND_PATTERNS = (
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "rank_pattern", "alpha_pattern"),
)
_RECORDED = (*_TARGETS_AND_PATTERNS, "lora_dropout", "init_lora_weights")
_DIGEST = "saved_as"
# The initializations that leave the base model's weights as they are.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_REMEDY = (
    "Load the model again and leave its experts out of the adapter, or run `fp8kit dequantize` and "
    "train on the result"
)


def needs_stacked_form(model: Any, adapter: str) -> bool:
    """Whether peft would read this adapter's config as one for stacks, and it has such a form.

    That goes for a shared expert's or a dense layer's adapter too, as those have experts' names.
    """
    members = {member for stack in stacks.stacks_in(model) for member in stack.members}
    if not members:
        return False
    adapted = (path.rpartition(".")[2] for path, _ in _lora_layers(model, adapter))
    if members.isdisjoint(adapted):
        return False
    config = model.peft_config[adapter]
    return config.peft_type == "LORA" and not _obstacle(model, adapter, config)


def stacked_config(model: Any, adapter: str) -> Any:
    """A config that names each layer and stack in full, so that peft has nothing to guess."""
    config = model.peft_config[adapter]
    inside = tuple(f"{stack.path}." for stack in stacks.stacks_in(model))
    modules, parameters = {}, {}  # each with its rank and alpha
    for path, layer in _lora_layers(model, adapter):
        numbers = layer.r[adapter], layer.lora_alpha[adapter]
        if isinstance(layer, ParamWrapper):
            parameters[f"{path}.{layer.parameter_name}"] = numbers
        elif not path.startswith(inside):
            modules[path] = numbers
    for lora in stacks.stacked_loras(model, adapter, config):
        parameters[lora.stack.parameter] = lora.rank, lora.alpha

    saved, targets = copy.copy(config), (modules | parameters).items()
    saved.target_modules, saved.target_parameters = sorted(modules), sorted(parameters) or None
    saved.exclude_modules = saved.layers_to_transform = saved.layers_pattern = None
    saved.rank_pattern = {re.escape(name): r for name, (r, _) in targets if r != config.r}
    saved.alpha_pattern = {re.escape(n): a for n, (_, a) in targets if a != config.lora_alpha}
    if parameters:  # peft's stacks take neither dropout nor most initializations
        saved.lora_dropout, saved.init_lora_weights = 0.0, bool(config.init_lora_weights)
    values = {name: getattr(config, name) for name in _RECORDED}
    unused = stacks.targeted_stacks(config, stacks.stacks_in(model))
    values["target_parameters"] = set(config.target_parameters or ()) - unused or None
    record = {name: sorted(x) if isinstance(x, set) else x for name, x in values.items()}
    record[_DIGEST] = _digest(saved, bool(config.alpha_pattern))

    def save(folder: str, auto_mapping_dict: Any = None, **options: Any) -> None:
        mapping = (auto_mapping_dict or config.auto_mapping or {}) | {_RECORD: record}
        type(saved).save_pretrained(saved, folder, auto_mapping_dict=mapping, **options)

    saved.save_pretrained = save
    return saved


def restore(config: Any) -> None:
    """Give a config from `stacked_config` the settings that it was trained with, or raise."""
    mapping = dict(config.auto_mapping or {})
    if record := mapping.pop(_RECORD, None):
        if record[_DIGEST] != _digest(config, bool(record["alpha_pattern"])):
            raise ValueError(
                "this adapter's config has been edited, and its targets, ranks or alphas no longer "
                "describe the layers of a quantized model. Undo the edit, or for a new adapter "
                "make a new LoraConfig"
            )
        config.auto_mapping = mapping or None
        record = record | {"lora_dropout": config.lora_dropout or record["lora_dropout"]}
        for name in _RECORDED:
            is_set = name in ("target_modules", "exclude_modules") and type(record[name]) is list
            setattr(config, name, set(record[name]) if is_set else copy.copy(record[name]))


def _digest(saved: Any, has_alpha_pattern: bool) -> int:
    """A checksum of the settings of a stacked config that cannot be edited."""
    names = [*_TARGETS_AND_PATTERNS, "use_rslora", *["lora_alpha"] * has_alpha_pattern]
    values = [getattr(saved, name) or None for name in names]
    plain = [sorted(each) if isinstance(each, set | list) else each for each in values]
    return zlib.crc32(json.dumps(plain, sort_keys=True).encode())


def require_no_stacks(config: Any, model: Any) -> None:
    """peft would find no such parameters, and would train the rest without them."""
    if targets := stacks.targeted_stacks(config, stacks.stacks_in(model)):
        raise ValueError(
            f"`target_parameters` has {min(targets)}, which is for stacked experts. A quantized "
            "model has a layer for each of their matrices: name those in `target_modules`"
        )


def require_stacked_form(model: Any, adapter: str, config: Any) -> None:
    if obstacle := _obstacle(model, adapter, config):
        raise ValueError(
            f"an adapter with {obstacle} could not be loaded onto the dequantized model, whose "
            f"stacked experts take only plain LoRA. {_REMEDY}"
        )


def _obstacle(model: Any, adapter: str, config: Any) -> str | None:
    """What this adapter does to experts that has no equal on stacks, if anything."""
    inside = tuple(f"{stack.path}." for stack in stacks.stacks_in(model))
    for path, module in stacks.plain_modules(model):
        if isinstance(module, ModulesToSaveWrapper) and adapter in module.modules_to_save:
            if path.startswith(inside) or any(each.startswith(f"{path}.") for each in inside):
                return f"{path} in `modules_to_save`"
        elif isinstance(module, BaseTunerLayer) and path.startswith(inside):
            if not any(adapter in getattr(module, name) for name in module.adapter_layer_names):
                continue
            if config.peft_type != "LORA" or not isinstance(module, LoraLayer):
                return f"{config.peft_type.value} on {path}"
            if variant := module.lora_variant.get(adapter):
                return f"{'DoRA' if config.use_dora else type(variant).__name__} on {path}"
            if config.lora_bias:
                return f"`lora_bias` on {path}"
            if config.init_lora_weights not in _PLAIN_STARTS:
                return f"the initialization {config.init_lora_weights} on {path}"
    return None


def _lora_layers(model: Any, adapter: str) -> list[tuple[str, Any]]:
    modules = stacks.plain_modules(model)
    return [(path, m) for path, m in modules if isinstance(m, LoraLayer) and adapter in m.r]
