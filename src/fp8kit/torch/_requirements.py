"""What must be at hand before a model is fetched."""

import torch

from fp8kit._spec.extras import models_lack


def usable_device(device: torch.device | str | int | None) -> torch.device | None:
    """The device, once a tensor has been made on it."""
    try:
        return None if device is None else torch.empty(0, device=device).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"device {str(device)!r} cannot be used: {error}") from error


def require_transformers(function: str) -> None:
    """Raise unless a version that works is installed."""
    if lack := models_lack():
        raise ModuleNotFoundError(f"fp8kit.torch.{function} needs {lack}", name="transformers")
