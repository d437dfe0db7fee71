"""What calibration is asked for, beyond the plan."""

from pathlib import Path
from typing import NamedTuple

import torch

from fp8kit.checkpoint._planning import (
    Budget,
    Scales,
)


class Options(NamedTuple):
    """Options of calibration."""

    text: Path | None
    tokens: int | None
    scales: Scales | None
    static: bool
    kv_cache: bool
    budget: Budget | None
    rescale: bool
    device: torch.device
