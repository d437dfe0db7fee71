"""What must be at hand before a model is fetched."""

import torch


def usable_device(device: torch.device | str | int | None) -> torch.device | None:
    """The device, once a tensor has been made on it."""
    try:
        return None if device is None else torch.empty(0, device=device).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"device {str(device)!r} cannot be used: {error}") from error


def require_transformers(function: str) -> None:
    """Raise unless it is installed."""
    try:
        import transformers  # noqa: F401
    except ModuleNotFoundError as error:
        remedy = "install fp8kit with the extra [models]"
        message = f"fp8kit.torch.{function} needs transformers: {remedy}"
        raise ModuleNotFoundError(message, name=error.name) from error
