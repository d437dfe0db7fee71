"""Has peft and transformers call this package. Importing this module puts the hooks in place.

peft offers no way for a model to take part in injecting, saving or loading an adapter, so some of
its functions are wrapped. For a model that is not from `fp8kit.torch.load` they do what they did.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from peft.utils import transformers_weight_conversion as conversion
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_utils import load_state_dict

from fp8kit.torch._model.adapters import copies, settings, stacks
from fp8kit.torch._model.adapters.stacks import PEFT_PREFIX, State
from fp8kit.torch._model.linear import FrozenLinear

_Hook = Callable[..., Any]


def _around(owner: Any, name: str) -> Callable[[_Hook], _Hook]:
    """Have the decorated function stand in for this one, which becomes its first argument."""

    def install(hook: _Hook) -> _Hook:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            return hook(original, *arguments, **options)

        setattr(owner, name, wrapper)
        return hook

    return install


def _base(model: Any) -> Any:
    """The model inside peft's wrapper. Its experts' paths are those of an adapter's config."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


# Adding an adapter


@_around(BaseTuner, "inject_adapter")
def _inject(inject: Any, self: Any, model: Any, adapter_name: str, *rest: Any, **named: Any) -> Any:
    config, has_experts = self.peft_config[adapter_name], bool(stacks.stacks_in(model))
    # What an earlier release has trained must still run, even if it is now refused for training.
    is_checked = has_experts and not config.inference_mode
    if has_experts:
        settings.restore(config)
    if is_checked:
        settings.require_no_stacks(config, model)
    result = inject(self, model, adapter_name, *rest, **named)
    if is_checked:
        settings.require_stacked_form(model, adapter_name, config)
    is_loaded = has_experts or any(isinstance(each, FrozenLinear) for each in model.modules())
    if is_loaded and isinstance(model, PreTrainedModel):
        vars(model)["_load_pretrained_model"] = _load_in_transformers
        if refuse := vars(model).get("save_pretrained"):
            vars(model)["save_pretrained"] = functools.partial(_save_in_transformers, model, refuse)
    return result


@_around(conversion, "convert_peft_config_for_transformers")
def _convert_config(convert: Any, peft_config: Any, model: Any, *rest: Any, **named: Any) -> None:
    """peft turns names of experts into those of stacks unless they all find plain layers."""
    if peft_config.peft_type != "LORA" or not (found := stacks.stacks_in(model)):
        convert(peft_config, model, *rest, **named)
        return
    asked = stacks.targeted_stacks(peft_config, found)
    patterns = {n: dict(getattr(peft_config, n) or {}) for n in ("rank_pattern", "alpha_pattern")}
    with _without_adapters(model):
        convert(peft_config, model, *rest, **named)
    if added := stacks.targeted_stacks(peft_config, found) - asked:
        peft_config.target_parameters -= added
        vars(peft_config).update(patterns)


@contextlib.contextmanager
def _without_adapters(model: Any) -> Iterator[None]:
    wrapped = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if isinstance(child, BaseTunerLayer) and not isinstance(parent, BaseTunerLayer)
    ]
    for parent, name, child in wrapped:
        setattr(parent, name, child.get_base_layer())
    try:
        yield
    finally:
        for parent, name, child in wrapped:
            setattr(parent, name, child)


@_around(ModulesToSaveWrapper, "update")
def _copy(update: Any, self: Any, adapter_name: str, *rest: Any, **named: Any) -> None:
    update(self, adapter_name, *rest, **named)
    self.modules_to_save[adapter_name] = copies.widened(self.modules_to_save[adapter_name])


# Saving it


@contextlib.contextmanager
def _stacked_configs(model: Any) -> Iterator[None]:
    configs = getattr(model, "peft_config", {}) if stacks.stacks_in(model) else {}
    names = [name for name in configs if settings.needs_stacked_form(model, name)]
    trained = {name: configs[name] for name in names}
    configs.update({name: settings.stacked_config(model, name) for name in names})
    try:
        yield
    finally:
        configs.update(trained)


def _state_to_save(model: Any, adapter: str, state: State) -> State:
    state = copies.without_codes(model, state)
    is_stacked = settings.needs_stacked_form(model, adapter)
    return stacks.joined(model, adapter, state) if is_stacked else state


@_around(peft.PeftModel, "save_pretrained")
def _save(save: Any, self: Any, *rest: Any, **named: Any) -> Any:
    with _stacked_configs(_base(self)):
        return save(self, *rest, **named)


@_around(peft.peft_model, "get_peft_model_state_dict")
def _get_state(
    get: Any,
    model: Any,
    state_dict: State | None = None,
    adapter_name: str = "default",
    *rest: Any,
    **named: Any,
) -> State:
    state = get(model, state_dict, adapter_name, *rest, **named)
    return _state_to_save(_base(model), adapter_name, state)


@_around(peft, "get_peft_model_state_dict")
@_around(peft.utils, "get_peft_model_state_dict")
def _get_state_alone(get: Any, model: Any, *rest: Any, **named: Any) -> Any:
    """A state without its stacked config fits this model, but peft may misread it on stacks."""
    base = _base(model)
    is_saving = "get_adapter_state_dict" in vars(base)  # as `_save_in_transformers` makes it
    for name in getattr(base, "peft_config", {}):
        if not is_saving and settings.needs_stacked_form(base, name):
            warnings.warn(
                "this state has separate matrices for each expert, so load it only onto the "
                "quantized model. `save_pretrained` writes one that fits the dequantized model too",
                stacklevel=3,
            )
    return get(model, *rest, **named)


def _save_in_transformers(model: Any, refuse: Any, /, *rest: Any, **named: Any) -> None:
    """`save_pretrained` after `add_adapter` or `load_adapter`. It writes the adapter alone."""
    if not model._hf_peft_config_loaded:  # transformers would write the whole model
        refuse()

    def get_state(state_dict: State | None) -> State:
        state = type(model).get_adapter_state_dict(model, state_dict=state_dict)
        return _state_to_save(model, model.active_adapters()[0], state)

    model.get_adapter_state_dict = get_state
    try:
        with _stacked_configs(model):
            type(model).save_pretrained(model, *rest, **named)
    finally:
        del model.get_adapter_state_dict


# Loading it


@_around(peft.peft_model, "set_peft_model_state_dict")
def _set_state(put: Any, model: Any, peft_model_state_dict: State, *rest: Any, **named: Any) -> Any:
    return put(model, copies.with_wide_copies(_base(model), peft_model_state_dict), *rest, **named)


@_around(conversion, "convert_peft_adapter_state_dict_for_transformers")
def _convert_state(
    convert: Any,
    model: Any,
    peft_config: Any,
    adapter_state_dict: State,
    adapter_name: str = "default",
) -> State:
    """peft would stack the matrices of experts, which here stay apart."""
    state, apart = adapter_state_dict, {}
    if inside := tuple(f"{stack.path}." for stack in stacks.stacks_in(_base(model))):
        state = stacks.taken_apart(_base(model), adapter_name, peft_config, state)
        keys = [key for key in state if key.removeprefix(PEFT_PREFIX).startswith(inside)]
        apart = {key: state.pop(key) for key in keys}
    converted: State = convert(model, peft_config, state, adapter_name)
    return converted | apart


def _load_in_transformers(
    model: Any,
    state_dict: State | None,
    checkpoint_files: list[str],
    load_config: Any,
    expected_keys: list[str],
) -> Any:
    """The step of transformers' `load_adapter` that reads the tensors into the model."""
    if state_dict is None:
        state_dict = {k: x for file in checkpoint_files for k, x in load_state_dict(file).items()}
    state = copies.with_wide_copies(model, state_dict)
    # peft saves DoRA's magnitudes under shortened names, which transformers would pass over.
    state = {k + ".weight" if k.endswith(".lora_magnitude_vector") else k: state[k] for k in state}
    if stacks.stacks_in(model):
        # transformers does not pass the adapter's name, but it is a part of each expected key.
        parts = [key.split(".") for key in expected_keys]
        name = next(n for n in reversed(model.peft_config) if all(n in each for each in parts))
        state = stacks.taken_apart(model, name, model.peft_config[name], state)
        # The other rules would stack the matrices of experts.
        rules = [rule for rule in load_config.weight_mapping if isinstance(rule, WeightRenaming)]
        load_config = dataclasses.replace(load_config, weight_mapping=rules)
    return type(model)._load_pretrained_model(model, state, [], load_config, expected_keys)
