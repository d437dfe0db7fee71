"""What a GPU, with the installed libraries, can do."""

import functools
from typing import NamedTuple

import torch

_OCP, _FNUZ = ("float8_e4m3fn", "float8_e5m2"), ("float8_e4m3fnuz", "float8_e5m2fnuz")


class Card(NamedTuple):
    """A GPU's abilities. The defaults describe one with no FP8, and Triton's interpreter."""

    # Whether our kernels round by the e4m3fn and e5m2 instructions: on Hopper and later. Triton
    # rounds twice on Ada, and AMD's conversions have not been checked.
    has_fp8: bool = False
    # Whether our kernels widen and multiply those two formats by instructions: Ada can do that.
    multiplies_fp8: bool = False
    # The 4-bit and the 5-bit exponent format of the vendor's scaled product, if there is one.
    library_formats: tuple[str, ...] = ()
    # Whether that product takes blocks of 128, and gives any type under scales by rows.
    library_blocks: bool = False
    # Whether it takes MXFP8.
    library_mx: bool = False
    has_bfloat16: bool = False
    # How many steps of a product fit in shared memory.
    stages: int = 2
    # A program's part of a product. Two of this size fit a multiprocessor of Hopper, so one can
    # promote its sums while the other multiplies.
    tile: tuple[int, int] = (64, 128)
    processors: int = 8


def nvidia(capability: tuple[int, int], cuda: tuple[int, ...], processors: int = 132) -> Card:
    """An NVIDIA card, under a version of CUDA's libraries."""
    return Card(
        has_fp8=capability >= (9, 0),
        multiplies_fp8=capability >= (8, 9),
        library_formats=_OCP if capability >= (8, 9) else (),
        library_blocks=capability[0] == 9 and cuda >= (12, 9),
        library_mx=capability >= (10, 0),
        has_bfloat16=capability >= (8, 0),
        stages=3,
        processors=processors,
    )


def amd(architecture: str, processors: int = 304) -> Card:
    formats = {"gfx942": _FNUZ, "gfx950": _OCP}.get(architecture, ())
    return Card(library_formats=formats, has_bfloat16=True, processors=processors)


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card()
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return amd(card.gcnArchName.partition(":")[0], card.multi_processor_count)
    cuda = tuple(map(int, str(torch.version.cuda).split(".")))
    return nvidia((card.major, card.minor), cuda, card.multi_processor_count)
