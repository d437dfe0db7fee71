"""How a pipeline of diffusers loads each of its parts."""

import dataclasses
from collections.abc import Iterator, Sequence

from fp8kit.checkpoint._checks.loaders import diffusers, transformers
from fp8kit.checkpoint._files import Source, folders
from fp8kit.checkpoint._model.diffusers import is_its_model
from fp8kit.checkpoint._results import Finding

_USUAL_NAMES = (folders.WEIGHTS, folders.INDEX)  # transformers' own


def as_loaded(pipeline: Source, part: str, model: Source) -> tuple[Source, str | None]:
    """A part under the class that the index names, and the library that has that class.

    There is none if the class is the pipeline's own, whose config then says little.
    """
    if is_its_model(model):
        return model, diffusers.LOADER.name
    if pipeline.parts[part] == transformers.LOADER.name and model.config and pipeline.config:
        config = model.config | {"architectures": [pipeline.config[part][1]]}
        return dataclasses.replace(model, config=config, facts={}), transformers.LOADER.name
    if model.quantization:
        return model, transformers.LOADER.name if model.model_type else diffusers.LOADER.name
    return dataclasses.replace(model, config=None), None


def variant_doubts(model: Source, library: str | None) -> Iterator[Finding]:
    """A finding if transformers would look in vain for a part's weights."""
    first = model.index or next(iter(model.shards))
    if library == transformers.LOADER.name and first.name not in _USUAL_NAMES:
        yield diffusers.needs_variant(first.name, folders.WEIGHTS)


def of_part(part: str, findings: Sequence[Finding]) -> list[Finding]:
    """The same findings, with the part's name before each tensor's."""
    return [dataclasses.replace(each, tensor=f"{part}.{each.tensor}") for each in findings]
