"""Small checkpoints, and a reading of them that shares no code with fp8kit."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

SCALES = (".weight_scale", ".weight_scale_inv", ".scale_weight")
NOT_WEIGHTS = (*SCALES, ".input_scale", ".activation_scale", ".comfy_quant")

TOY = {"model_type": "toy"}  # the config of a few tensors that are no model of transformers


def tensors_in(path):
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def bytes_in(path):
    """Each tensor's type and bytes."""
    return {
        n: (t.dtype, t.reshape(-1).view(torch.uint8).numpy().tobytes())
        for n, t in tensors_in(path).items()
    }


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    """Change keys of the quantization config."""
    config = config_of(folder)
    config["quantization_config"] = config.get("quantization_config", {}) | changes
    (folder / "config.json").write_text(json.dumps(config))


def tensors_warned_of(summary, code):
    return {name for f in summary.warnings if f.code == code for name in (f.tensor, *f.others)}


def expanded(scale, shape):
    """A float32 scale for each element of a matrix, for any layout in use."""
    if scale.dtype == torch.uint8:
        return (2.0 ** (scale.double() - 127)).float().repeat_interleave(32, 1)
    scale = scale.float()
    if scale.numel() == 1 or scale.shape in ((shape[0],), (shape[0], 1)):
        return scale.reshape(-1, 1)
    grid = scale.reshape(-(-shape[0] // 128), -(-shape[1] // 128))
    return grid.repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]


def dequantized(path, dtype=torch.bfloat16):
    """A checkpoint's weights, with every scale multiplied in."""
    stored = tensors_in(path)
    weights = {name: tensor for name, tensor in stored.items() if not name.endswith(NOT_WEIGHTS)}
    for name, scale in stored.items():
        if name.endswith(SCALES):
            weight = f"{name.rpartition('.')[0]}.weight"
            product = stored[weight].float() * expanded(scale, stored[weight].shape)
            weights[weight] = product.to(dtype)
    return weights


def llama_tensors(layers=2, hidden=256, inner=384, dtype=torch.bfloat16):
    """Each matrix has its own magnitude, so that a scale in the wrong place shows."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"model.embed_tokens": (96, hidden), "lm_head": (96, hidden)}
    for layer in range(layers):
        prefix = f"model.layers.{layer}"
        shapes |= {f"{prefix}.self_attn.{x}_proj": (hidden, hidden) for x in "qkvo"}
        shapes |= {f"{prefix}.mlp.{x}_proj": (inner, hidden) for x in ("gate", "up")}
        shapes |= {f"{prefix}.mlp.down_proj": (hidden, inner)}
        shapes |= {f"{prefix}.{x}_layernorm": (hidden,) for x in ("input", "post_attention")}
    shapes["model.norm"] = (hidden,)
    return {
        f"{module}.weight": (torch.randn(shape, generator=generator) * 0.02 * (1 + n % 5)).to(dtype)
        for n, (module, shape) in enumerate(shapes.items())
    }


def write_model(folder, tensors, config=None, shards=1):
    """Tensors are dealt to the shards in turn, which parts q, k and v."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config or {"model_type": "llama"}))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    places = {name: files[n % shards] for n, name in enumerate(tensors)}
    for file in files:
        part = {name: tensor for name, tensor in tensors.items() if places[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def write_llama(folder, layers=2, hidden=256, inner=384, dtype=torch.bfloat16, shards=1):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": str(dtype).removeprefix("torch."),
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": 96,
        "tie_word_embeddings": False,
    }
    return write_model(folder, llama_tensors(layers, hidden, inner, dtype), config, shards)
