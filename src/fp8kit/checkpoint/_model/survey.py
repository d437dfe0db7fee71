"""Takes an architecture's facts from the installed transformers. Importing this imports torch.

Models are built on the meta device, so they take no memory, and only transformers' own code runs.
"""

import contextlib
import copy
import functools
import inspect
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    get_model_conversion_mapping,
)
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from fp8kit._backends.libraries.torch_internals import buffers_of, parameters_of
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._model.constructors import tracing
from fp8kit.checkpoint._model.inventory_survey import take_inventory
from fp8kit.checkpoint._model.layout import Kind, template
from fp8kit.checkpoint._results import CheckpointError

_source_of = functools.cache(inspect.getsource)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keep transformers off the terminal, off the Hub and on this thread."""
    logging: Any = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
            mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        ):
            yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def model_class(source: Source) -> type[PreTrainedModel]:
    """The class that config.json names."""
    if source.config is None:
        raise CheckpointError(
            f"{source.path} has no config.json to say what model it is: name a transformers "
            "model's folder, or read the tensors with fp8kit.checkpoint.open"
        )
    kind = getattr(transformers, source.class_name or "", None)
    known = isinstance(kind, type) and issubclass(kind, PreTrainedModel)
    if kind and known and source.model_type in transformers.CONFIG_MAPPING:
        return kind  # type: ignore[no-any-return]
    if "_diffusers_version" in source.config and not source.model_type:
        raise CheckpointError(
            f"{source.path} is a model of diffusers, and only models of transformers can be "
            "calibrated, evaluated or loaded. `quantize` takes it without calibration"
        )
    if "auto_map" in source.config:
        raise CheckpointError(f"{source.path} needs remote code, which fp8kit never runs")
    raise CheckpointError(
        f"{source.path} is no model that transformers {transformers.__version__} has: its "
        f"config.json gives the architectures {source.config.get('architectures')!r} and the "
        f"model_type {source.model_type!r}"
    )


def model_config(settings: dict[str, Any]) -> PreTrainedConfig:
    """The settings of a config.json, less any choice of kernels: those may be code from the Hub."""

    def portable(found: dict[str, Any]) -> dict[str, Any]:
        return {
            key: portable(value) if isinstance(value, dict) else copy.deepcopy(value)
            for key, value in found.items()
            if not re.fullmatch(r"_?(attn|experts)_implementation\w*", key)
        }

    decoded = PreTrainedConfig._decode_special_floats(portable(settings))
    return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(decoded)


def base_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The class that `AutoModel` gives."""
    found: Any = transformers.MODEL_MAPPING.get(type(config), None)
    return found[0] if isinstance(found, tuple) else found  # type: ignore[no-any-return]


def describe(kind: type[PreTrainedModel], config: PreTrainedConfig) -> dict[str, Any]:
    """The fields of a class's `Layout`, less those that are empty."""
    with torch.device("meta"), tracing() as origins:
        model = kind(copy.deepcopy(config))
    ties_head, pairs = bool(model.all_tied_weights_keys), _tied(model)
    tied = {name for pair in pairs.items() for name in pair if name.endswith(".weight")}
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    fields = {
        "prefix": model.base_model_prefix,
        "modules": _modules(model),
        "renames": [rename for each in transforms for rename in _renames(each)],
        "heads": _heads(model),
        "tied": sorted({template(n).removesuffix(".weight") for n in tied}),
        "float32": sorted(model._keep_in_fp32_modules or ()),
        "ignored": sorted(model._keys_to_ignore_on_load_unexpected or ()),
        "experts_apart": _experts_apart(model),
        "no_fp8_experts": any(map(only_stacks, converters)) and not _has_fp8_experts(model),
        "plain_stacks": _plain_stacks(model),
        "generates": hasattr(model, "generate"),
        "generates_in_parts": _generates_in_parts(model),
        "has_features": any(re.fullmatch(r"get_\w+_features", name) for name in dir(kind)),
        "decoder": _decoder(model),
        "must_be_scaled": sorted({t for each in converters for t in _must_be_scaled(each)}),
        "dtype_clash": _dtype_clash(model),
        "approximate": any(_is_irregular(each) for each in transforms),
        "inventory": take_inventory(model, origins, pairs, ties_head),
        "initialized": _initialized(model),  # last, because it takes the model apart
    }
    return {key: value for key, value in fields.items() if value}


def common_renames() -> list[list[Any]]:
    """The renames that every class applies after its own."""
    legacy = get_checkpoint_conversion_mapping("legacy")  # type: ignore[no-untyped-call]
    return [rename for each in legacy for rename in _renames(each)]


def _modules(model: PreTrainedModel) -> dict[str, Kind]:
    found: dict[str, Kind] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, value in [*parameters_of(module).items(), *buffers_of(module).items()]:
            if value is not None and name == "weight" and value.ndim == 2:
                kind = _kind(module)
                found[template(path)] = kind if found.get(template(path), kind) == kind else "mixed"
            elif value is not None and value.ndim == 3 and path.endswith("experts"):
                found[template(f"{path}.{name}")] = "stack"
    return found


def _kind(module: nn.Module) -> Kind:
    if isinstance(module, nn.Linear):
        return "linear" if type(module) is nn.Linear else "linear subclass"
    if isinstance(module, nn.Embedding):
        return "embedding"
    return "Conv1D" if isinstance(module, Conv1D) else "other"


def _renames(transform: Any) -> Iterator[list[Any]]:
    """The fields of each `Rename`."""
    scopes = [""]
    if transform.scope_prefix is not None:
        base, scope = (p and f"{p}." for p in (transform.base_model_prefix, transform.scope_prefix))
        scopes = list(dict.fromkeys([base + scope, scope]))
    pattern, targets = transform.compiled_sources.pattern, transform.target_patterns
    if isinstance(transform, loading.GroupWeightRename):
        # One name's target is the next one's source. From last to first, none is renamed twice.
        for source, target in zip(transform.source_patterns[::-1], targets[::-1], strict=True):
            yield [scopes, f"(?P<g0>{source})", [target]]
    elif not isinstance(transform, loading.WeightConverter):
        yield [scopes, pattern, targets[:1]]
    elif only_stacks(transform):
        members = [source.split(".")[-2].rstrip("\\") for source in transform.source_patterns]
        yield [scopes, pattern, targets, "stack", members]
    else:
        action = "split" if only_cuts_rows(transform) and _must_be_scaled(transform) else "convert"
        yield [scopes, pattern, targets, action]


def _steps(converter: loading.WeightConverter) -> list[tuple[type, int | None]]:
    return [(type(step), getattr(step, "dim", None)) for step in converter.operations]


def _must_be_scaled(converter: loading.WeightConverter) -> list[str]:
    """The first target of a converter that makes several weights of one.

    Unless some module of that name has a scale, a quantizer adds the scales to the converter's
    sources, and that raises: no operation takes scales and has several targets.
    """
    sources, targets = converter._original_source_patterns, converter._original_target_patterns
    of_weights = all(source.endswith(".weight") for source in sources)
    return [targets[0]] if of_weights and len(targets) > 1 else []


def _dtype_clash(model: PreTrainedModel) -> str | None:
    """Why a 16-bit model would meet a float32 tensor under compressed-tensors, if it would."""
    if any(re.search(p, "weight_scale") for p in model._keep_in_fp32_modules_strict or ()):
        return "keeps the scales in float32, and so the weights that it makes with them"
    for kind in {type(module) for module in model.modules() if buffers_of(module)}:
        if re.search(r"self\.(\w+) = self\.\1\.to\((?!\w*\.?device\))", _source_of(kind.forward)):
            return "does not let the model change the type of its own buffers"
    return None


def _initialized(model: Any) -> list[str]:
    """The Linear layers whose weight its initialization asks for. That runs after loading too."""
    linears: dict[Any, str] = {
        m: template(path) for path, m in model.named_modules() if isinstance(m, nn.Linear)
    }
    weights = {module: parameters_of(module).pop("weight", None) for module in linears}
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    found: list[str] = []
    while True:
        try:
            with torch.device("meta"):
                model.initialize_weights()
        except Exception as error:
            asked = linears.get(error.obj) if isinstance(error, AttributeError) else None
            if asked and asked not in found:
                found.append(asked)
                for module in (module for module, name in linears.items() if name == asked):
                    module.weight = weights[module]
                continue
        return sorted(found)


def only_stacks(converter: loading.WeightConverter) -> bool:
    """Whether it makes a stack of experts' matrices, and changes them in no other way."""
    stack, join = (loading.MergeModulelist, 0), (loading.Concatenate, 1)
    return _steps(converter) in ([stack], [stack, join])


def only_cuts_rows(converter: loading.WeightConverter) -> bool:
    """Whether it shares out a tensor's rows in order, and changes them in no other way."""
    return _steps(converter) in ([(loading.Chunk, 0)], [(loading.Split, 0)])


def _is_irregular(transform: Any) -> bool:
    """Whether it computes its new names, which a `Rename` cannot follow."""
    regular = loading.WeightTransform, loading.GroupWeightRename
    return all(type(transform).rename_source_key is not k.rename_source_key for k in regular)


def _generates_in_parts(model: Any) -> bool:
    """Whether `generate` runs an encoder by itself, or hands the work to a part of the model."""
    if not hasattr(model, "generate"):
        return False
    if model.can_generate() and model.config.is_encoder_decoder:
        return True
    return bool(re.search(r"self(\.\w+)+\.generate\(", _source_of(type(model).generate)))


def _heads(model: Any) -> list[str]:
    """The output embeddings, and the Linear layers that a task adds to the base model."""
    base, output = set(model.base_model.modules()), model.get_output_embeddings()
    return [
        path
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and (module is output or (module not in base and template(path) == path))
    ]


def _tied(model: Any) -> dict[str, str]:
    """The pairs of tensors that are shared, or would be under `tie_word_embeddings`."""
    pairs = dict(model.all_tied_weights_keys)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config.tie_word_embeddings = True
    with contextlib.suppress(ValueError):  # a class may name modules that this config lacks
        pairs |= model.get_expanded_tied_weights_keys(all_submodels=True)
    return pairs


def _decoder(model: Any) -> str:
    """The name of the language model inside a model that generates, if it is not the whole."""
    decoder = model.get_decoder() if hasattr(model, "generate") else model
    return next((str(path) for path, module in model.named_modules() if module is decoder), "")


def _plain_stacks(model: PreTrainedModel) -> list[str]:
    """Modules whose stacks hold each expert's matrices as they are, the gate's rows first."""
    return sorted(
        {
            template(path)
            for path, module in model.named_modules()
            if getattr(module, "is_concatenated", False) and not module.is_transposed
            if parameters_of(module).keys() == {"gate_up_proj", "down_proj"}
        }
    )


def _experts_apart(model: Any) -> dict[str, list[str]]:
    """Modules of stacked experts that become a Linear for each matrix under some quant_methods."""
    patches: Any = MODULES_TO_PATCH_FOR_QUANTIZATION
    return {
        template(path): [method.value for method in patch["quantization_methods"]]
        for path, module in model.named_modules()
        if (patch := patches.get(type(module).__name__))
    }


def _has_fp8_experts(model: PreTrainedModel) -> bool:
    """Whether the module that the fp8 dialect has for experts on a GPU can stand in for these."""
    experts = next((m for path, m in model.named_modules() if path.endswith(".experts")), None)
    if experts is None:
        return True
    holder: Any = nn.ModuleDict({"mlp": nn.ModuleDict({"experts": experts})})
    holder.config = model.config
    try:
        replace_with_fp8_linear(holder, [], transformers.FineGrainedFP8Config())
    except (AttributeError, AssertionError, KeyError, TypeError):  # it lacks a setting or a feature
        return False
    made = {name: weight.shape for name, weight in holder.mlp.experts.named_parameters()}
    return all(made.get(name) == weight.shape for name, weight in experts.named_parameters())
