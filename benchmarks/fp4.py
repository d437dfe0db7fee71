"""Quantizing to NVFP4 and MXFP4 on one thread, beside their peers: `python benchmarks/fp4.py`.

Every call allocates its result. Figures are billions of elements a second.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

import fp8kit as fp8

from rows import Row


def quantizing(x: np.ndarray) -> Iterator[Row]:
    tensor = torch.from_numpy(x)
    peers = {
        "mxfp4": lambda: to_mx(tensor, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL),
        "nvfp4": lambda: nvfp4_quantize(tensor, 16, per_tensor_amax_to_scale(tensor.abs().max())),
    }
    for scheme in ("mxfp4", "nvfp4"):
        contenders = {
            "fp8kit": lambda scheme=scheme: fp8.quantize(x, scheme),
            "torchao": peers[scheme],
            "our cast": lambda: fp8.cast(x, "e4m3fn"),
        }
        yield Row(f"{scheme} quantize", x.size, contenders, [("torchao",), ("our cast",)])
    searched = dataclasses.replace(fp8.Scheme.of("nvfp4"), scale_rule="search")
    contenders = {
        "fp8kit": lambda: fp8.quantize(x, searched),
        "no search": lambda: fp8.quantize(x, "nvfp4"),
    }
    yield Row("nvfp4 with a search", x.size, contenders, [("no search",)])


if __name__ == "__main__":
    fp8.show_config()
    print("\n| Work | fp8kit | Peers | Ratio |\n|---|---|---|---|")
    for row in quantizing(np.random.default_rng(0).standard_normal((4096, 8192), np.float32)):
        row.measure()
        print(row.markdown(), flush=True)
