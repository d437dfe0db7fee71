"""Whether the tensors are those that the index and the config describe."""

import re
from collections.abc import Iterator

from fp8kit.checkpoint._dialects.parse import ParsedCheckpoint
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._model import diffusers, structure
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._model.missing import missing_tensors
from fp8kit.checkpoint._results import Finding

# The settings that a weight's rows and columns usually equal.
_SIZES = {
    "embed_tokens": ("vocab_size", "hidden_size"),
    "q_proj": (None, "hidden_size"),
    "o_proj": ("hidden_size", None),
    "up_proj": ("intermediate_size", "hidden_size"),
    "down_proj": ("hidden_size", "intermediate_size"),
}


def missing(parsed: ParsedCheckpoint) -> Iterator[Finding]:
    """The tensors that the model needs, and that no file holds. A rehearsal has the last word."""
    source, listed = parsed.source, set(parsed.source.absent)
    tensors = parsed.plain | {name: layer.weight for name, layer in parsed.layers.items()}
    # A weight whose scale is at fault is in neither of those.
    names = source.absent if parsed.faults else missing_tensors(source, tensors)
    if kind := diffusers.class_of(source):
        names = [name for name in names if name in listed or not kind.is_uneven_at(name)]
    if (
        names
        and not parsed.faults
        and source.config
        and (known := architecture_of(source))
        and known.live
    ):
        from fp8kit.checkpoint._checks.loaders.rehearsal import lacks_nothing

        names = () if lacks_nothing(parsed) else names
    for name in dict.fromkeys(names):
        if name in listed:
            cause = "the index lists it, and no shard holds it"
            yield Finding("missing-tensor", name, cause, "Download or copy the model again")
        else:
            cause = "the model that config.json describes has this, and the files do not"
            remedy = "Make sure that the files are complete, and belong with this config.json"
            yield Finding("missing-weight", name, cause, remedy)


def odd_size(source: Source) -> tuple[str, str] | None:
    """A weight whose size is unusual for the config, and how. Some models are made that way."""
    for name, tensor in source.tensors.items():
        bare = structure.unwrapped(tensor.module)
        usual = re.fullmatch(r"(?:layers\.\d+\.(?:self_attn|mlp)\.)?(\w+)", bare)
        for size, key in zip(tensor.shape, _SIZES.get(usual[1], ()) if usual else (), strict=False):
            if key and (wanted := source.count(key)) and size != wanted:
                return (
                    name,
                    f"its shape is {list(tensor.shape)}, and config.json has {key} {wanted}",
                )
    return None


def is_suspect(parsed: ParsedCheckpoint) -> bool:
    """Whether the model is worth building in transformers, which knows better than the table."""
    return bool(odd_size(parsed.source) or any(missing(parsed)))
