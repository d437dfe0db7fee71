"""A backward pass whose gradients show how much each value matters to the model's outputs."""

import tempfile

import torch
from torch import Tensor

from fp8kit.torch._model.build import explained
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.spill import activations_in
from fp8kit.torch._model.text import Progress, Text

_PIECE = 1 << 18  # how many logits are worked on at once, so that they stay in the cache


def run_backward(model: SimulatedModel, text: Text, stage: str, progress: Progress) -> None:
    """Show the observers of the model's layers each batch's gradients, drawn from a fixed seed."""
    generator = torch.Generator().manual_seed(0)
    with tempfile.TemporaryFile() as file:
        for batch in text.with_progress(stage, progress):
            with torch.enable_grad(), activations_in(file), explained(model.source):
                values, are_logits = model.outputs(batch)
                if values.requires_grad:
                    values.backward(_random_gradient(values.detach(), are_logits, generator))


def _random_gradient(outputs: Tensor, are_logits: bool, generator: torch.Generator) -> Tensor:
    """A gradient whose covariance is the measure's curvature.

    For logits that is a drawn token's, `diag(p) - p p'`. A sign is drawn for every token, and not
    one token, so that rare ones add less noise.
    """
    words = torch.empty(-(-outputs.numel() // 8), dtype=torch.int64)  # each gives eight signs
    signs = words.random_(generator=generator).view(torch.int8).bitwise_and_(2).sub_(1)
    signs = signs[: outputs.numel()].view(outputs.shape).to(outputs.device)
    if not are_logits:
        return signs.to(outputs.dtype)
    gradient, width = (
        torch.empty(outputs.shape, dtype=outputs.dtype, device=signs.device),
        outputs.shape[-1],
    )
    rows = (x.reshape(-1, width).split(-(-_PIECE // width)) for x in (outputs, signs, gradient))
    for logits, own_signs, noise in zip(*rows, strict=True):
        p = logits.softmax(-1)
        noise.copy_(own_signs).mul_(p.sqrt())
        noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1)
    return gradient
