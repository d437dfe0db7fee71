"""The names under which loaders look for a model's files, whatever its config says."""

import re
from pathlib import PurePosixPath

from fp8kit.checkpoint._files import folders

CARD = "README.md"
MODULES = "modules.json"  # sentence-transformers' list of subfolders
ADAPTER = "adapter_config.json"  # transformers applies the adapter that this describes
TEMPLATES = "additional_chat_templates"
GENERATION_CODE = "custom_generate/generate.py"  # transformers runs it although no config names it

VOCABULARY = re.compile(
    r"(tokenizer|vocab|merges)(\.\d+)*\.(json|txt|bpe)|(tekken|vocab-(src|tgt))\.json"
    r"|(\w*tokenizer|tiktoken|spiece|spm\w*|sentencepiece(\.bpe)?)\.model(\.v\d\w*)?"
    r"|(source|target)\.spm|prophetnet\.tokenizer|.*\.tiktoken"
)
PROCESSOR = re.compile(r"(video_)?(pre)?processor_config\.json")
# All that turns a user's text, pictures or sound into a model's input.
PREPROCESSING = re.compile(
    rf"{VOCABULARY.pattern}|{PROCESSOR.pattern}|(audio_)?tokenizer_config\.json"
    r"|(special_tokens_map|added_tokens|(target|entity)_vocab|normalizer|alphabet)\.json"
    r"|(byte_maps|emoji|word_pronunciation|word_shape|speaker_embeddings_path)\.json"
    r"|bpe\.codes|dict\.txt|chat_template\.(json|jinja)"
)
SENTENCE_SETTINGS = re.compile(
    r"(modules|config_sentence_transformers|sentence_[\w-]+_config|router_config)\.json"
)
MODEL_SETTINGS = re.compile(r"(config|params|generation_config|scheduler_config|model_index)\.json")
# Files that only say how a model was quantized.
DECLARATIONS = re.compile(r"(hf_)?quant\w*_config\.json|recipe\.yaml")

_SHARD = r"(-\d+-of-\d+)?"
_VARIANT = r"(\.(fp|bf)\d+)?"
_SAFETENSORS = r"(model(\.safetensors)?|diffusion_pytorch_model|consolidated)"
WEIGHTS = re.compile(
    rf"{_SAFETENSORS}{_VARIANT}{_SHARD}{_VARIANT}\.safetensors"
    rf"|(diffusion_)?pytorch_model{_VARIANT}{_SHARD}{_VARIANT}\.bin"
    rf"|tf_model{_SHARD}\.h5|flax_model{_SHARD}\.msgpack|consolidated(\.\d+)?\.pth"
)
INDEXES = re.compile(
    rf"({_SAFETENSORS}\.safetensors|(diffusion_)?pytorch_model\.bin|tf_model\.h5"
    rf"|flax_model\.msgpack)\.index{_VARIANT}\.json"
)
ADAPTER_FILES = re.compile(r"adapter_config\.json|adapter_model\.(safetensors|bin)")


def is_setting(name: str) -> bool:
    """Whether loaders read a file of this name beside a model's weights."""
    return any(x.fullmatch(name) for x in (PREPROCESSING, SENTENCE_SETTINGS, MODEL_SETTINGS))


def is_template(name: str) -> bool:
    """Whether a file is one of a tokenizer's further chat templates."""
    return bool(re.fullmatch(rf"{TEMPLATES}/[^/]+\.jinja", name))


def is_config(name: str) -> bool:
    """Whether a file, in any folder, holds options as JSON, as opposed to a vocabulary."""
    own = PurePosixPath(name).name
    return own.endswith(folders.CONFIG) or any(
        x.fullmatch(own) for x in (SENTENCE_SETTINGS, MODEL_SETTINGS)
    )


def is_part_of_module(name: str) -> bool:
    """Whether a file in the folder of a module, such as `1_Pooling`, is one that it loads."""
    own = PurePosixPath(name).name
    return is_config(own) or is_setting(own) or any(x.fullmatch(own) for x in (WEIGHTS, INDEXES))
