"""What a tensor is to its model, told from its name and shape, since no model is ever built."""

import re
from typing import Literal

from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model import vllm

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
    "never quantized by vLLM",
    "Conv1D",
    "fused experts",
    "not a Linear",
]


_EMBEDDING = re.compile(r".*emb.*|wte|wpe|shared|relative_attention_bias|bias_values|pe_k|.*_token")
_HEAD = re.compile(
    r"\w*lm_head|head|embed_out|cls|score|classifier|qa_outputs|lm_loss|pred_layer|vocab_projector"
)
_TOWER = re.compile(
    r"(?!vision_moe)(\w+_)?(vision|visual|audio|speech)(_\w+)?|vit|vpm|apm|sam_model|qformer"
    r"|image_(encoder|tower)|codec_model"
)
_PROJECTOR = re.compile(r"\w*(projector|connector|resampler|merger)\w*|mlp1|language_projection")
# Loaders tie the weights of these, and not their scales.
_SHARED = re.compile(r"shared_transf(ormer)?")

# Model types whose layers of these names look like Linears and are not.
_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")
_OWN_LINEAR_MODELS = ("ibert",)

# Heads that a tied model leaves no trace of in its files, by model type.
_TIED_HEADS = {
    "whisper": "proj_out",
    "moonshine": "proj_out",
    "t5gemma": "lm_head.out_proj",
    "t5gemma2": "lm_head.out_proj",
    "speecht5": "text_decoder_postnet.lm_head",
    "neomme": "unembedding_projection",
    "biogpt": "output_projection",
    "trocr": "output_projection",
    "gpt_neox": "embed_out",
    "gpt_neox_japanese": "embed_out",
}


def role_of(tensor: FileTensor, source: Source) -> Role | None:
    """The role of a weight matrix, or of a stack of experts. Other tensors have none."""
    parts = [part for part in tensor.module.split(".") if not part.isdecimal()] or [""]
    leaf, numbered = parts[-1], len(parts) <= tensor.module.count(".")
    if len(tensor.shape) == 3 and any("expert" in part or "moe" in part for part in parts):
        return "fused experts"
    if len(tensor.shape) != 2 or tensor.module == tensor.name:
        return None
    if any(map(_HEAD.fullmatch, parts)) and "router" not in parts:
        return "output head"
    if _EMBEDDING.fullmatch(leaf):
        return "embedding"
    if "norm" in leaf:
        return "norm"
    if leaf in ("gate", "router", "wg") or parts[-2:-1] in (["gate"], ["router"]):
        return "router"
    if leaf.endswith("expert_gate"):
        return "gate"
    if vllm.never_quantized(source, tensor.module):
        return "never quantized by vLLM"
    if any(map(_PROJECTOR.fullmatch, parts)):
        return "projector"
    if any(map(_TOWER.fullmatch, parts)):
        return "vision or audio tower"
    if any(map(_SHARED.fullmatch, parts)):
        return "shared between layers"
    if not numbered and tensor.shape[0] == source.count("vocab_size"):
        return "embedding" if leaf == "w" else "output head"
    model_type = source.setting("model_type")
    if leaf in _CONV1D_LAYERS and (model_type in _CONV1D_MODELS or _is_transposed(tensor)):
        return "Conv1D"
    return "not a Linear" if model_type in _OWN_LINEAR_MODELS else "linear"


def _is_transposed(tensor: FileTensor) -> bool:
    return tensor.module.endswith("c_attn") and tensor.shape[1] == 3 * tensor.shape[0]


def experts_of(module: str) -> str | None:
    """The one module that loaders make of this expert and the others of its layer."""
    match = re.match(r"(.*\bexperts)\.", module)
    return match[1] if match else None


def tower_of(module: str) -> str | None:
    """The name of the tower, projector or shared block that a module is in."""
    kinds = _TOWER, _PROJECTOR, _SHARED
    return next((p for p in module.split(".") if any(kind.fullmatch(p) for kind in kinds)), None)


def tied_heads(source: Source) -> list[str]:
    """Linear modules that the model may have although the files hold no weight for them."""
    heads = ["lm_head", _TIED_HEADS.get(str((source.config or {}).get("model_type")), "lm_head")]
    for name in source.tensors:
        if name.startswith("language_model."):
            heads.append("language_model.lm_head")
        if re.search(r"(predictions|\blm_head)\.bias$", name):
            heads.append(f"{name.removesuffix('bias')}decoder")
        elif name.endswith(".bias") and not re.search(r"\.\d+\.", name):
            heads.append(name.removesuffix(".bias"))
    return [head for head in dict.fromkeys(heads) if f"{head}.weight" not in source.tensors]


def unwrapped(module: str) -> str:
    """A name without the leading wrappers, which loaders rearrange."""
    return re.sub(r"^((model|language_model|thinker)\.)+", "", module)


def aliases(module: str) -> set[str]:
    """What loaders may call a module."""
    bare = unwrapped(module)
    names = {module, bare, f"model.{module}", f"model.language_model.{bare}"}
    renamed = {n.replace("block_sparse_moe", "mlp").replace("embed_out", "lm_head") for n in names}
    return names | renamed


def is_token_table(tensor: FileTensor) -> bool:
    """Whether a weight is beyond doubt an Embedding's: other names with "emb" may be Linears."""
    return tensor.module.rpartition(".")[2] in ("embed_tokens", "word_embeddings", "wte", "wpe")
