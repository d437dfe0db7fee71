"""`audit_quantize` on other libraries: `python benchmarks/quantize_audits.py`.

It prints the table in `docs/testing.md`. The peers are in the extra `benchmark`, and run on a CPU.
"""

import functools
from importlib.metadata import version

import torch

import fp8kit as fp8
from fp8kit.testing import audit_quantize


def torchao(x, scheme, mode=None):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    x = torch.from_numpy(x)
    if scheme == "nvfp4":
        whole = per_tensor_amax_to_scale(x.abs().max())
        scale, data = nvfp4_quantize(x, 16, whole)
        return data, scale, whole
    dtype = torch.float4_e2m1fn_x2 if scheme == "mxfp4" else torch.float8_e4m3fn
    scale, data = to_mx(x, dtype, 32, ScaleCalculationMode[mode])
    return data, scale


def compressed_tensors(x, scheme):
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.quantization import preset_name_to_scheme, quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    x, args = torch.from_numpy(x), preset_name_to_scheme(scheme.upper(), ["Linear"]).weights
    divisor = generate_gparam(x.min(), x.max()) if scheme == "nvfp4" else None
    low, high = x.unflatten(1, (-1, args.group_size)).aminmax(dim=2)
    scale, zero = calculate_qparams(low, high, args, divisor)
    data = pack_fp4_to_uint8(quantize(x, scale, zero, args, global_scale=divisor))
    # It stores the reciprocal of the tensor scale, which the audit would name.
    return (data, scale) if divisor is None else (data, scale, 1 / divisor)


def modelopt(x, scheme):
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor

    kind, block = (NVFP4QTensor, 16) if scheme == "nvfp4" else (MXFP4QTensor, 32)
    quantized, *scales = kind.quantize(torch.from_numpy(x), block)
    return quantized._quantized_data, *scales


PEERS = [
    ("fp8kit", "", fp8.quantize, ["nvfp4", "mxfp4"]),
    ("torchao", "", torchao, ["nvfp4"]),
    *(
        ("torchao", f", `{mode}`", functools.partial(torchao, mode=mode), ["mxfp4"])
        for mode in ("FLOOR", "RCEIL", "CEIL", "EVEN")
    ),
    ("compressed-tensors", "", compressed_tensors, ["nvfp4", "mxfp4"]),
    ("nvidia-modelopt", "", modelopt, ["nvfp4", "mxfp4"]),
]


def main():
    print("| Quantizer | Scheme | Scale rule | Scale of zeros | Faults, each with its example |")
    print("|---|---|---|---|---|")
    for package, option, function, schemes in PEERS:
        for scheme in schemes:
            audit = audit_quantize(functools.partial(function, scheme=scheme), scheme)
            faults = [f"{name}: {example.remark}" for name, example in audit.examples.items()]
            peer, zero = f"{package} {version(package)}{option}", audit.blocks["zero block"].scale
            cells = peer, scheme, audit.scale_rule, f"{zero:.3g}", "<br>".join(faults) or "none"
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
