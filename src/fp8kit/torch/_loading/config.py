"""The model that a checkpoint's configuration describes. No code of the checkpoint's is run."""

import copy

import transformers
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from fp8kit.checkpoint._files import Source


def architecture(source: Source) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """The model's class, and its configuration without a word of quantization."""
    if source.config is None:
        raise ValueError(
            f"{source.path} has no config.json to say what model it is: name a transformers "
            "model's folder, or read the tensors with fp8kit.checkpoint.open"
        )
    names = source.config.get("architectures")
    name = names[0] if isinstance(names, list) and names else None
    kind = getattr(transformers, name, None) if isinstance(name, str) else None
    model_type = str(source.config.get("model_type"))
    known = isinstance(kind, type) and issubclass(kind, PreTrainedModel)
    if not (kind and known and model_type in transformers.CONFIG_MAPPING):
        if "auto_map" in source.config:
            raise ValueError(f"{source.path} needs remote code, which fp8kit never runs")
        raise ValueError(
            f"{source.path} is no model that transformers {transformers.__version__} has: its "
            f"config.json gives the architectures {names!r} and the model_type {model_type!r}"
        )
    settings = PreTrainedConfig._decode_special_floats(source.plain_config)
    return kind, transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(settings))


def generation_config(source: Source) -> GenerationConfig:
    """The folder's own, or else what older models keep in config.json."""
    if source.folder and (source.folder / "generation_config.json").exists():
        return GenerationConfig.from_pretrained(source.folder)
    return GenerationConfig.from_model_config(source.plain_config)
