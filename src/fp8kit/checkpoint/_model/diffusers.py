"""What is known of the model classes of diffusers, from the table of `tools/diffusers_survey`."""

import dataclasses
import functools
import importlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._model.layout import template
from fp8kit.checkpoint._results import CheckpointError

TABLE = Path(__file__).with_name("diffusers.json")
LIBRARY = "diffusers"

# What holds a matrix. "read" is a Linear whose weight the model uses besides calling the layer.
Kind = Literal["linear", "read", "embedding", "other"]

# Attention's layers in early files, and what diffusers renames them to as it loads.
_EARLY_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_IN_A_BLOCK = re.compile(r"(.*?)\.(\d{1,9})\.(.*)")


class ModelClass(NamedTuple):
    """One class's facts. Modules go by their templates.

    Attributes:
        modules: The modules that have a matrix, in any of the configurations that were surveyed.
        float32: The parts of names by which it keeps modules in float32.
        needs: The tensors outside its blocks that all of those configurations have.
        counts: Its lists of blocks, each with the setting that is its length.
        even: The lists whose blocks all have the same tensors.
        runs: Whether a tiny model was quantized and loaded, and gave the right outputs.
    """

    name: str
    modules: Mapping[str, Kind] = {}
    float32: Sequence[str] = ()
    needs: Sequence[str] = ()
    counts: Mapping[str, str] = {}
    even: Sequence[str] = ()
    runs: bool = False

    def kind_of(self, module: str) -> Kind | None:
        return self.modules.get(template(module))

    def keeps_in_float32(self, module: str) -> bool:
        """Its quantizers pass over a module if any part of the name ends in one of `float32`."""
        return any(f"{part}." in f"{module}." for part in self.float32)

    def need_to_be_wide(self, module: str) -> str | None:
        """Why a Linear would raise or compute something else if it were quantized, if it would."""
        if self.keeps_in_float32(module):
            return "diffusers keeps it in float32"
        return "the model reads its weight" if self.kind_of(module) == "read" else None

    def is_uneven_at(self, tensor: str) -> bool:
        """Whether a tensor is in a list of blocks that differ by design."""
        return (place := block_of(tensor)) is not None and place[0] not in self.even


@functools.cache
def table() -> dict[str, Any]:
    """The "versions" that were surveyed, diffusers' quantization "methods", and its "classes"."""
    found: dict[str, Any] = json.loads(TABLE.read_bytes())
    return found


def is_its_model(source: Source) -> bool:
    """Whether diffusers saved a model. Its class may still be one that the table lacks."""
    config = source.config or {}
    if not isinstance(name := config.get("_class_name"), str):
        return False
    return name in table()["classes"] or ("_diffusers_version" in config and not source.model_type)


def class_of(source: Source) -> ModelClass | None:
    """None unless the table has the class that the config names."""
    name = (config := source.config or {}).get("_class_name")
    if not (isinstance(name, str) and name in table()["classes"]):
        return None
    name = table()["remapped"].get(name, {}).get(str(config.get("norm_type")), name)
    return ModelClass(name, **table()["classes"][name])


def consult(source: Source) -> None:
    """Have the installed diffusers build this very model, and note the shapes of its tensors."""
    name = (source.config or {})["_class_name"]
    try:
        torch, library = map(importlib.import_module, ("torch", LIBRARY))
        with torch.device("meta"):
            model = getattr(library, name).from_config(source.plain_config)
    except ImportError as error:
        raise CheckpointError(f"`rehearse` needs diffusers and torch: {error}") from None
    except Exception as error:  # it lacks the class, or a constructor meets a bad config
        source.facts["unbuilt"] = " ".join(str(error).split()) or type(error).__name__
    else:
        source.facts["shapes"] = {n: tuple(x.shape) for n, x in model.state_dict().items()}


def block_of(tensor: str) -> tuple[str, int, str] | None:
    """The outermost list of blocks that a tensor is in, the block's number, and its name there."""
    found = _IN_A_BLOCK.fullmatch(tensor)
    return (found[1], int(found[2]), found[3]) if found else None


def current_name(known: ModelClass, tensor: str) -> str:
    """A tensor's name in the model, which differs for attention in early files."""
    found = re.fullmatch(rf"(.*\.)({'|'.join(_EARLY_NAMES)})(\.weight|\.bias)", tensor)
    if not found or known.kind_of(found[1] + found[2]):
        return tensor
    module = found[1] + _EARLY_NAMES[found[2]]
    return module + found[3] if known.kind_of(module) else tensor


def with_current_names(source: Source) -> Source:
    """diffusers loses the tensors that it must rename in a quantized model, so we rename them."""
    if not (known := class_of(source)):
        return source
    tensors = (t._replace(name=current_name(known, name)) for name, t in source.tensors.items())
    renamed = {tensor.name: tensor for tensor in tensors}
    is_clear = len(renamed) == len(source.tensors)  # otherwise it has a tensor under both names
    return dataclasses.replace(source, tensors=renamed) if is_clear else source


def seemingly_absent(source: Source, known: ModelClass, stored: Sequence[str]) -> Iterator[str]:
    """The tensors and blocks that the surveyed configurations would have, and a model lacks."""
    names = {current_name(known, name) for name in stored}
    yield from (name for name in known.needs if name not in names)
    lists: dict[str, dict[int, set[str]]] = {}
    for start, number, rest in filter(None, map(block_of, sorted(names))):
        lists.setdefault(start, {}).setdefault(number, set()).add(rest)
    for start, setting in known.counts.items():
        numbers = range(min(source.count(setting) or 0, len(names)))
        yield from (f"{start}.{n}" for n in numbers if n not in lists.get(start, {}))
    for start in known.even:
        whole = set[str]().union(*lists.get(start, {}).values())
        for number, own in lists.get(start, {}).items():
            yield from (f"{start}.{number}.{rest}" for rest in sorted(whole - own))


def seemingly_unused(source: Source, known: ModelClass, stored: Sequence[str]) -> Iterator[str]:
    """The blocks that a model has beyond the numbers in its config."""
    for start, number in sorted({place[:2] for place in map(block_of, stored) if place}):
        if start in known.counts and number >= (source.count(known.counts[start]) or number + 1):
            yield f"{start}.{number}"
