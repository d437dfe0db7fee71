"""What a tensor is to its model.

The architecture says which modules are Linear layers. Names say which of those are kept wide by
custom, and are all there is to go by in a model that neither transformers nor diffusers has.
"""

import re
from typing import Literal

from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model import diffusers, vllm
from fp8kit.checkpoint._model.architecture import architecture_of, is_matrix, is_spare
from fp8kit.checkpoint._model.layout import LINEARS, Layout, Place, template

Role = Literal[
    "linear",
    "embedding",
    "norm",
    "router",
    "gate",
    "output head",
    "vision or audio tower",
    "projector",
    "shared between layers",
    "rearranged on loading",
    "never quantized by vLLM",
    "Conv1D",
    "fused experts",
    "not a Linear",
    "unused by this class",
    "outside the blocks",
    "not known to be a Linear",
]

_EMBEDDING = re.compile(r".*emb.*|wte|wpe|shared|relative_attention_bias|.*_token")
_HEAD = re.compile(r"\w*lm_head|head|embed_out|cls|score|classifier|qa_outputs")
_TOWER = re.compile(
    r"(?!vision_moe)(\w+_)?(vision|visual|audio|speech)(_\w+)?|vit|vpm|apm|sam_model|qformer"
    r"|image_(encoder|tower)|codec_model"
)
_PROJECTOR = re.compile(r"\w*(projector|connector|resampler|merger)\w*|mlp1|language_projection")


def role_of(tensor: FileTensor, source: Source) -> Role | None:
    """The role of a weight matrix, or of a stack of experts. Other tensors have none."""
    if len(tensor.shape) == 3 and re.search("expert|moe", tensor.name):
        return "fused experts"
    if not is_matrix(tensor):
        return None
    roles: dict[object, Role] = source.facts.setdefault("roles", {})
    key = re.sub(r"experts\.\d+", "experts.0", tensor.name), tensor.shape
    if key not in roles:
        known = architecture_of(source)
        if known and (place := known.own.place(tensor.name)):
            roles[key] = _role_in(known.own, place, tensor, source)
        elif kind := diffusers.class_of(source):
            roles[key] = _role_in_diffusers(kind, tensor.module)
        else:
            roles[key] = _role_by_name(tensor, source)
            if roles[key] == "linear" and is_spare(source, tensor.name):
                roles[key] = "unused by this class"
    return roles[key]


def _role_in(layout: Layout, place: Place, tensor: FileTensor, source: Source) -> Role:
    module = place.modules[0]
    if place.kind == "embedding" or place.kind == "Conv1D":
        return place.kind
    if place.kind in ("other", "mixed"):
        return "router" if _is_router(module) else "not a Linear"
    if module in layout.heads:
        return "output head"
    if template(module) in layout.tied:  # loaders tie weights, and not their scales
        return "shared between layers"
    if place.action == "convert":
        return "rearranged on loading"
    if vllm.never_quantized(source, tensor.module):
        return _custom(tensor.module, source) or "never quantized by vLLM"
    if place.action == "split" and _is_needed_scaled(layout, module):
        return "linear"
    inner = module.removeprefix(f"{layout.prefix}.")  # the base model is no tower of itself
    return _custom(tensor.module, source) or _custom(inner, source) or "linear"


def _role_in_diffusers(known: diffusers.ModelClass, module: str) -> Role:
    kind = known.kind_of(module)
    if kind is None:
        return "not known to be a Linear"
    if kind in ("embedding", "other"):
        return "embedding" if kind == "embedding" else "not a Linear"
    if _is_router(module):
        return "router"
    # The layers that embed the input and the time, or make the output, are small and sensitive.
    return "linear" if diffusers.block_of(module) else "outside the blocks"


def _is_needed_scaled(layout: Layout, module: str) -> bool:
    """Whether the model cannot load unless this module is quantized, even if it is in a tower."""
    usual = [
        name for name, kind in layout.modules.items() if kind in LINEARS and not tower_of(name)
    ]
    return layout.unscaled_among(usual) != layout.unscaled_among([*usual, module])


def _role_by_name(tensor: FileTensor, source: Source) -> Role:
    module, (rows, columns) = tensor.module, tensor.shape
    leaf, custom = _parts(module)[-1], _custom(module, source)
    if custom == "output head":
        return custom
    if _EMBEDDING.fullmatch(leaf) or (leaf.startswith("shard") and "emb" in module):
        return "embedding"
    if "norm" in leaf:
        return "norm"
    if custom:
        return custom
    if vllm.never_quantized(source, module):
        return "never quantized by vLLM"
    if template(module) == module and rows == source.count("vocab_size"):
        return "output head"
    return "Conv1D" if leaf == "c_attn" and columns == 3 * rows else "linear"


def _custom(module: str, source: Source) -> Role | None:
    """Why a Linear is usually left wide, if it is."""
    parts = _parts(module)
    if any(map(_HEAD.fullmatch, parts)) and "router" not in parts:
        return "output head"
    if _is_router(module):
        return "router"
    if parts[-1].endswith("expert_gate"):
        return "gate"
    if any(map(_PROJECTOR.fullmatch, parts)):
        return "projector"
    if any(map(_TOWER.fullmatch, parts)) and _has_layers_besides_towers(source):
        return "vision or audio tower"
    return None


def _parts(module: str) -> list[str]:
    return [part for part in module.split(".") if not part.isdecimal()] or [""]


def _is_router(module: str) -> bool:
    parts = _parts(module)
    return parts[-1] == "wg" or not {"gate", "router"}.isdisjoint(parts[-2:])


def _has_layers_besides_towers(source: Source) -> bool:
    """A model that is nothing but a tower, as ViT is, has that tower quantized."""
    if "besides towers" not in source.facts:
        modules = (tensor.module for tensor in source.tensors.values() if is_matrix(tensor))
        layers = (m for m in modules if template(m) != m and "head" not in m)
        source.facts["besides towers"] = not all(map(tower_of, layers))
    return bool(source.facts["besides towers"])


def experts_of(module: str) -> str | None:
    """The one module that loaders make of this expert and the others of its layer."""
    match = re.match(r"(.*\bexperts)\.", module)
    return match[1] if match else None


def tower_of(module: str) -> str | None:
    """The name of the tower or projector that a module is in."""
    parts = module.split(".")
    return next((p for p in parts if _TOWER.fullmatch(p) or _PROJECTOR.fullmatch(p)), None)


def modules_in(layout: Layout, tensor: FileTensor) -> list[str]:
    """The Linear layers, or the module of stacked experts, to which a class gives a tensor."""
    if len(tensor.shape) < 2 or not (place := layout.place(tensor.name)):
        return []
    if place.kind == "stack":
        return [name.rpartition(".")[0] for name in place.modules]
    return list(place.modules) if place.kind in (*LINEARS, "mixed") else []


def aliases(tensor: FileTensor, source: Source) -> list[str]:
    """What a weight's module is called in the files, and then what loaders call it."""
    known = architecture_of(source)
    if known and known.own.place(tensor.name):
        found = [name for layout in known.layouts for name in modules_in(layout, tensor)]
        return list(dict.fromkeys([tensor.module, *found]))
    return [tensor.module]


def absent_linears(source: Source, layout: Layout) -> list[str]:
    """Linear layers that the files have no weight for: tied ones, and ones that start at random.

    Layers of numbered blocks go by their templates. They count if they are tied, whether the files
    have some or not, or if the files have none of those blocks: `AutoModel` may have more towers
    than the checkpoint's class.
    """
    unnumbered = (t for name, t in source.tensors.items() if "experts." not in name)
    stored = {module for tensor in unnumbered for module in modules_in(layout, tensor)}
    blocks = {template(module).partition("#")[0] for module in stored}
    return [
        module
        for module, kind in layout.modules.items()
        if kind in LINEARS and (module.partition("#")[0] not in blocks or module in layout.tied)
        if module not in stored
    ]


def absent_heads(source: Source) -> list[str]:
    """The `absent_linears` of every class that may load the model, or else the usual tied heads."""
    if known := architecture_of(source):
        found = [name for layout in known.layouts for name in absent_linears(source, layout)]
    else:
        found = ["lm_head"]
    if any(name.startswith("language_model.") for name in source.tensors):
        found.append("language_model.lm_head")  # as vLLM calls it
    return [head for head in dict.fromkeys(found) if f"{head}.weight" not in source.tensors]


def unwrapped(module: str) -> str:
    """A name without the leading wrappers, which loaders rearrange."""
    return re.sub(r"^((model|language_model|thinker)\.)+", "", module)


def is_token_table(tensor: FileTensor, source: Source) -> bool:
    """Whether a weight is beyond doubt an Embedding's: other names with "emb" may be Linears."""
    known = architecture_of(source)
    if place := known and known.own.place(tensor.name):
        return place.kind == "embedding"
    return tensor.module.rpartition(".")[2] in ("embed_tokens", "word_embeddings", "wte", "wpe")
