"""Runs ComfyUI's own loading code on the CPU, as a library. It needs ComfyUI's requirements.

    python tools/comfyui_run.py COMFYUI make FOLDER
    python tools/comfyui_run.py COMFYUI load FOLDER

`make` writes a small model of each kind to `FOLDER/KIND/original.safetensors`. `load` loads every
`FOLDER/KIND/NAME.safetensors`, and writes beside it `NAME.loaded`: a safetensors file of the
matrices that ComfyUI ended up with, and of the model's `output` where it is run. If ComfyUI raises,
it writes `NAME.error`. `tests/checkpoint/test_comfyui_itself.py` judges the results.

A ComfyUI that predates per-layer markers is given each file in the old form, with the same codes
and scales. That shows where scales are applied and lost, and nothing about the markers themselves.
"""

import importlib
import json
import logging
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file, save_file

Shapes = dict[str, tuple[int, ...]]
Tensors = dict[str, torch.Tensor]

# ComfyUI imports these for pictures and sound. Loading never calls them.
_MEDIA = (
    *("torchvision", "torchvision.models", "torchvision.ops", "torchvision.transforms"),
    *("torchvision.transforms.functional", "torchaudio", "torchaudio.functional"),
    "torchaudio.transforms",
)
# ComfyUI takes a text encoder's sizes from these options, not from the file. It tells T5-XXL by
# its depth and d_ff, so those stay.
_CLIP = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
_T5 = {"d_model": 8, "d_kv": 4, "num_heads": 2}
_TEXT_OPTIONS = {
    "model_config": dict(_CLIP),  # for a CLIP that has a file to itself
    "clip_l_model_config": _CLIP,
    "t5xxl_model_config": _T5,
    "dtype": torch.float32,
}
_FLUX = {"hidden_size": 128, "num_heads": 1, "context_in_dim": 32}
_T5_KEYS = "encoder.block.0.layer.0.SelfAttention.k"
_T5_LAST = "encoder.block.23.layer.1.DenseReluDense.wi_1"

comfy: Any = None


def start(folder: str) -> None:
    """Import ComfyUI, to compute in float32 and otherwise act as on a GPU that has FP8."""
    global comfy
    from transformers import CLIPTokenizer  # noqa: F401  (it must not see the stand-ins)

    sys.modules.update({name: MagicMock() for name in _MEDIA})
    sys.path.insert(0, folder)
    options = importlib.import_module("comfy.cli_args").args
    options.cpu = options.force_fp32 = options.fp32_unet = options.fp32_text_enc = True
    options.supports_fp8_compute = True  # without it, no activation is ever quantized
    for name in ("comfy.sd", "comfy.controlnet"):
        importlib.import_module(name)
    comfy = sys.modules["comfy"]
    logging.disable(logging.WARNING)
    if not reads_markers():
        allow_small_models()


def allow_small_models() -> None:
    """Older versions take every FLUX to be 3072 wide, and know T5-XXL by its width of 4096."""
    detect_diffusion, detect_text = (
        comfy.model_detection.detect_unet_config,
        comfy.sd.detect_te_model,
    )

    def diffusion(*arguments: Any, **keywords: Any) -> Any:
        found = detect_diffusion(*arguments, **keywords)
        return found | _FLUX if found and found.get("image_model") == "flux" else found

    def text(tensors: Tensors) -> Any:
        is_xxl = len(tensors.get(f"{_T5_LAST}.weight", ())) == 10240
        return comfy.sd.TEModel.T5_XXL if is_xxl else detect_text(tensors)

    comfy.model_detection.detect_unet_config, comfy.sd.detect_te_model = diffusion, text


def reads_markers() -> bool:
    return hasattr(comfy.utils, "convert_old_quants")


def in_old_form(tensors: Tensors) -> Tensors:
    """One marker for each model of a file, in place of one for each layer."""
    old = {}
    for name, tensor in tensors.items():
        if name.endswith(".comfy_quant"):
            prefix = re.match(r"(model\.diffusion_model\.|text_encoders\.\w+\.\w+\.|vae\.)?", name)
            assert prefix
            wide_inputs = json.loads(tensor.numpy().tobytes()).get("full_precision_matrix_mult")
            # Two elements ask for wide inputs. T5 always has those, and takes only an empty marker.
            size = 2 if wide_inputs and "encoder.block." not in name else 0
            marker = torch.zeros(size, dtype=torch.float8_e4m3fn)
            old[f"{prefix[0]}scaled_fp8"] = marker
        else:
            old[name.replace(".weight_scale", ".scale_weight")] = tensor
    return old


def shapes_of(module: Any, prefix: str = "") -> Shapes:
    return {prefix + name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def diffusion_model(telltales: Shapes) -> Shapes:
    """All the tensors of the model that ComfyUI detects from a few."""
    few = {name: torch.zeros(shape) for name, shape in telltales.items()}
    config = comfy.model_detection.model_config_from_unet(few, "")
    config.set_inference_dtype(torch.float32, None)
    return shapes_of(config.get_model(few).diffusion_model)


def flux() -> Shapes:
    telltales: Shapes = {
        "double_blocks.0.img_attn.norm.key_norm.scale": (128,),
        "single_blocks.0.linear1.bias": (896,),
        "img_in.weight": (128, 64),
        "txt_in.weight": (128, 32),
        "vector_in.in_layer.weight": (128, 16),
        "guidance_in.in_layer.weight": (128, 256),
    }
    return diffusion_model(telltales)


def sd3() -> Shapes:
    return diffusion_model(
        {
            "joint_blocks.0.context_block.attn.qkv.weight": (384, 128),
            "x_embedder.proj.weight": (128, 16, 2, 2),
            "y_embedder.mlp.0.weight": (128, 16),
            "context_embedder.weight": (128, 32),
            "pos_embed": (1, 64, 128),
        }
    )


def wan() -> Shapes:
    return diffusion_model(
        {
            "head.modulation": (1, 2, 128),
            "head.head.weight": (64, 128),
            "blocks.0.ffn.0.weight": (64, 128),
            "patch_embedding.weight": (128, 16, 1, 2, 2),
        }
    )


def as_diffusers(native: Shapes, places: Mapping[str, Any]) -> Shapes:
    """A model under diffusers' names, from ComfyUI's table of where each of those goes."""
    shapes = {}
    for name, place in places.items():
        target, rows = (place, None) if isinstance(place, str) else place[:2]
        if target in native:
            shapes[name] = (rows[2], *native[target][1:]) if rows else native[target]
    return shapes


def flux_diffusers() -> Shapes:
    sizes = {"depth": 1, "depth_single_blocks": 1, "hidden_size": 128}
    return as_diffusers(flux(), comfy.utils.flux_to_diffusers(sizes))


def sd3_diffusers() -> Shapes:
    return as_diffusers(sd3(), comfy.utils.mmdit_to_diffusers({"depth": 2, "num_blocks": 2}))


def unet_diffusers() -> Shapes:
    """Just enough of Stable Diffusion 1.5 to be detected."""
    shapes: Shapes = {"conv_in.weight": (320, 4, 3, 3)}
    for block, width in enumerate((320, 640, 1280, 1280)):
        for n in range(2):
            shapes[f"down_blocks.{block}.resnets.{n}.conv1.bias"] = (width,)
            if block < 3:
                attention = f"down_blocks.{block}.attentions.{n}.transformer_blocks.0.attn2"
                shapes[f"{attention}.to_k.weight"] = (width, 768)
    return shapes


def controlnet() -> Shapes:
    """Just enough of a ControlNet for FLUX to be detected."""
    return flux() | {"controlnet_blocks.0.weight": (128, 128), "input_hint_block.0.bias": (16,)}


def clip(prefix: str = "") -> Shapes:
    return shapes_of(comfy.sd1_clip.SDClipModel(model_options=_TEXT_OPTIONS).transformer, prefix)


def t5_xxl(prefix: str = "") -> Shapes:
    model = comfy.text_encoders.sd3_clip.T5XXLModel(model_options=_TEXT_OPTIONS)
    return shapes_of(model.transformer, prefix)


def vae(prefix: str = "") -> Shapes:
    """Just enough of a VAE to be detected. Diffusers stores its attention as matrices."""
    shapes: Shapes = {
        "decoder.up_blocks.0.resnets.0.norm1.weight": (512,),
        "decoder.conv_in.weight": (512, 16, 3, 3),
        "decoder.mid_block.attentions.0.to_q.weight": (512, 512),
    }
    return {prefix + name: shape for name, shape in shapes.items()}


def all_in_one() -> Shapes:
    shapes = {f"model.diffusion_model.{name}": shape for name, shape in flux().items()}
    encoders = clip("text_encoders.clip_l.transformer.") | t5_xxl(
        "text_encoders.t5xxl.transformer."
    )
    return shapes | encoders | vae("vae.")


def matrices(module: Any, pattern: str = "", prefix: str = "") -> Tensors:
    """The weights that a loaded model computes with."""
    found = {}
    for name, part in module.named_modules():
        weight = getattr(part, "weight", None)
        if isinstance(weight, torch.Tensor) and weight.ndim > 1 and re.search(pattern, name):
            if hasattr(part, "convert_weight"):  # only layers that can hold a scale have this
                weight = part.convert_weight(weight if reads_markers() else weight.float())
            found[f"{prefix}{name}.weight"] = weight.float()
    return found


def load_diffusion(path: str, pattern: str = "") -> Tensors:
    return matrices(comfy.sd.load_diffusion_model(path).model.diffusion_model, pattern)


def load_flux(path: str) -> Tensors:
    model = comfy.sd.load_diffusion_model(path).model.diffusion_model
    image, text, pooled = noise((1, 16, 8, 8)), noise((1, 6, 32)), noise((1, 16))
    half = torch.tensor([0.5])
    return matrices(model) | {"output": model(image, half, text, y=pooled, guidance=half)}


def load_text(path: str) -> Tensors:
    encoder = comfy.sd.load_clip([path], model_options=dict(_TEXT_OPTIONS))
    model = next(encoder.cond_stage_model.children()).transformer
    tokens = encoder.tokenize("a red fox")
    return matrices(model) | {"output": encoder.encode_from_tokens(tokens)}


def load_part_of_text(path: str, pattern: str) -> Tensors:
    return matrices(comfy.sd.load_clip([path]).cond_stage_model, pattern)


def load_vae(path: str) -> Tensors:
    return matrices(comfy.sd.VAE(sd=load_file(path)).first_stage_model, r"decoder\.mid\.attn_1\.q")


def load_all_in_one(path: str) -> Tensors:
    loaded = comfy.sd.load_checkpoint_guess_config(path, te_model_options=dict(_TEXT_OPTIONS))
    model, encoders, decoder, _ = loaded
    return (
        matrices(model.model, prefix="model.")
        | matrices(encoders.cond_stage_model, prefix="text_encoders.")
        | matrices(decoder.first_stage_model, r"decoder\.mid\.attn_1\.q", "vae.")
    )


def rename(path: str) -> Tensors:
    """Only the first step of loading, for models whose width ComfyUI fixes at thousands."""
    renamed = comfy.model_detection.convert_diffusers_mmdit(load_file(path))
    scale = ".weight_scale" if reads_markers() else ".scale_weight"
    return {
        name: tensor.float() * renamed.get(name.removesuffix(".weight") + scale, 1)
        for name, tensor in renamed.items()
        if tensor.ndim == 2
    }


class Kind(NamedTuple):
    """A model's tensors, and how ComfyUI loads them.

    Where ComfyUI fixes a model's size, the file holds a few tensors and only those are looked at.
    """

    shapes: Callable[[], Shapes]
    load: Callable[[str], Tensors]


def attention(module: str, width: int) -> Shapes:
    return {f"{module}.to_{x}.weight": (width, width) for x in "qkv"}


KINDS = {
    "flux": Kind(flux, load_flux),
    "sd3": Kind(sd3, load_diffusion),
    "wan": Kind(wan, load_diffusion),
    "t5-xxl": Kind(t5_xxl, load_text),
    "all-in-one": Kind(all_in_one, load_all_in_one),
    "clip": Kind(clip, load_text),
    "open-clip": Kind(
        lambda: {
            "transformer.resblocks.0.ln_1.weight": (768,),
            "transformer.resblocks.0.mlp.c_fc.weight": (3072, 768),
        },
        lambda path: load_part_of_text(path, r"layers\.0\.mlp\.fc1"),
    ),
    "clip-vision": Kind(
        lambda: {
            "vision_model.encoder.layers.0.layer_norm1.weight": (1024,),
            "vision_model.encoder.layers.22.layer_norm1.weight": (1024,),
            "vision_model.embeddings.position_embedding.weight": (257, 1024),
            "vision_model.encoder.layers.0.self_attn.q_proj.weight": (1024, 1024),
        },
        lambda path: matrices(comfy.clip_vision.load(path).model, r"layers\.0\.self_attn\.q_proj"),
    ),
    "t5-base": Kind(
        lambda: {f"{_T5_KEYS}.weight": (768, 768)}, lambda path: load_part_of_text(path, _T5_KEYS)
    ),
    "t5-xl": Kind(
        lambda: {f"{_T5_KEYS}.weight": (2048, 2048), f"{_T5_LAST}.weight": (5120, 2048)},
        lambda path: load_part_of_text(path, _T5_KEYS),
    ),
    "vae": Kind(vae, load_vae),
    "controlnet": Kind(
        controlnet,
        lambda path: matrices(comfy.controlnet.load_controlnet(path).control_model, "^double_b"),
    ),
    "flux-diffusers": Kind(flux_diffusers, load_flux),
    "sd3-diffusers": Kind(sd3_diffusers, load_diffusion),
    "unet-diffusers": Kind(
        unet_diffusers, lambda path: load_diffusion(path, r"input_blocks.*attn2\.to_k")
    ),
    "auraflow-diffusers": Kind(
        lambda: {"joint_transformer_blocks.0.attn.add_k_proj.weight": (16, 16)}, rename
    ),
    "pixart-diffusers": Kind(
        lambda: (
            attention("transformer_blocks.0.attn1", 1152)
            | {"adaln_single.emb.timestep_embedder.linear_1.bias": (16,)}
            | {"pos_embed.proj.bias": (16,)}
        ),
        rename,
    ),
}


def noise(shape: tuple[int, ...], seed: int = 0) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make(folder: Path) -> None:
    for name, kind in KINDS.items():
        tensors = {}
        for n, (key, shape) in enumerate(kind.shapes().items()):
            # Each matrix has its own magnitude, so that a scale in the wrong place shows.
            size = (1 + n % 3) / 2 / shape[-1] ** 0.5 if len(shape) > 1 else 0.5
            tensors[key] = noise(shape, n) * size
            if key.endswith(".bias"):  # under the old form, ComfyUI would round it so
                tensors[key] = tensors[key].to(torch.float8_e4m3fn).float()
        (folder / name).mkdir(parents=True)
        save_file(tensors, folder / name / "original.safetensors")


def load_file_of_kind(path: Path, kind: Kind) -> Tensors:
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        if not reads_markers():
            save_file(in_old_form(load_file(path)), path := Path(scratch, path.name))
        return kind.load(str(path))


def load(folder: Path) -> None:
    for path in sorted(folder.glob("*/*.safetensors")):
        try:
            found = load_file_of_kind(path, KINDS[path.parent.name])
        except Exception:
            path.with_suffix(".error").write_text(traceback.format_exc())
        else:
            own = {name: tensor.detach().contiguous().clone() for name, tensor in found.items()}
            save_file(own, path.with_suffix(".loaded"))


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[2] not in ("make", "load"):
        sys.exit(__doc__)
    start(sys.argv[1])
    (make if sys.argv[2] == "make" else load)(Path(sys.argv[3]))
    print(importlib.import_module("comfyui_version").__version__)
