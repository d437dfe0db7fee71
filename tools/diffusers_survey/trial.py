"""Quantizes a tiny model, loads it in diffusers, and compares it with a plain one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from fp8kit import checkpoint

from diffusers_survey import inputs, tiny

# torchao adds a bias after the product is rounded to bfloat16, and a plain layer adds it before.
# So the plain model's layers are made to do the same, and the outputs must then be equal.


def _bias_after(layer: Any) -> None:
    def forward(input: torch.Tensor) -> torch.Tensor:
        product = torch.matmul(input, layer.weight.t())
        return product if layer.bias is None else product + layer.bias

    layer.forward = forward


def require_right(kind: Any, source: Path, result: Path) -> None:
    """Raise unless `result` stays in FP8, and computes what its codes and scales mean."""
    stored = {n: t for file in result.glob("*.safetensors") for n, t in load_file(file).items()}
    model, notes = kind.from_pretrained(result, output_loading_info=True)
    assert not any(notes.values()), notes
    plain = kind.from_pretrained(source, dtype=torch.bfloat16)
    modules = [name.removesuffix("._weight_qdata") for name in stored if name.endswith("_qdata")]
    assert modules, "nothing is quantized"
    for name in modules:
        assert model.get_submodule(name).weight.qdata.dtype == torch.float8_e4m3fn, name
        values = stored[f"{name}._weight_qdata"].float() * stored[f"{name}._weight_scale"]
        layer = plain.get_submodule(name)
        assert (values - layer.weight).norm() < 0.07 * values.norm(), f"{name} is far off"
        layer.weight.data = values.to(layer.weight.dtype)
        _bias_after(layer)
    found, wanted = inputs.outputs_of(model), inputs.outputs_of(plain)
    assert wanted.std() > 0, "the plain model's outputs show nothing"
    assert torch.equal(found, wanted), f"outputs differ by {(found - wanted).abs().max():.3g}"


def run(kind: Any, folder: Path, changes: Mapping[str, Any] = {}, **options: Any) -> None:
    """Raise unless a tiny model works when it is quantized, with `options`, into `folder`/out."""
    tiny.model_of(kind, **changes).save_pretrained(folder / "source")
    checkpoint.quantize(folder / "source", folder / "out", **options)
    require_right(kind, folder / "source", folder / "out")
