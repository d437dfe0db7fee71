"""What a GPU can do."""

import functools
from typing import NamedTuple

import torch

_OCP, _FNUZ = ("float8_e4m3fn", "float8_e5m2"), ("float8_e4m3fnuz", "float8_e5m2fnuz")


class Card(NamedTuple):
    """A GPU's abilities. The defaults describe one with no FP8, and Triton's interpreter."""

    # Whether our kernels use e4m3fn and e5m2 instructions: on Hopper and later. Triton rounds twice
    # on Ada, and AMD's conversions have not been checked.
    has_fp8: bool = False
    # The 4-bit and the 5-bit exponent format of `torch._scaled_mm`, if it runs.
    library_formats: tuple[str, ...] = ()
    # How many steps of a product fit in shared memory.
    stages: int = 2
    # A program's part of a product. Two of this size fit a multiprocessor of Hopper, so one can
    # promote its sums while the other multiplies.
    tile: tuple[int, int] = (64, 128)


def nvidia(capability: tuple[int, int]) -> Card:
    formats = _OCP if capability >= (8, 9) else ()
    return Card(capability >= (9, 0), formats, stages=3)


def amd(architecture: str) -> Card:
    return Card(library_formats={"gfx942": _FNUZ, "gfx950": _OCP}.get(architecture, ()))


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card()
    if torch.version.hip:
        return amd(torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0])
    return nvidia(torch.cuda.get_device_capability(device))
