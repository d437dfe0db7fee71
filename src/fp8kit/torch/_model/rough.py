"""Products that need only bfloat16's precision, which some CPUs give several times as fast."""

import torch

_IS_NATIVE = any(torch.cpu.get_capabilities().get(x) for x in ("avx512_bf16", "amx_bf16"))
_NARROWEST = 128  # below this, rounding the factors costs more than it saves


def rough_type(device: torch.device, *sizes: int) -> torch.dtype:
    """The type for the factors of a product with these sizes. Its sums are float32 in either."""
    is_faster = _IS_NATIVE and device.type == "cpu" and min(sizes) > _NARROWEST
    return torch.bfloat16 if is_faster else torch.float32
