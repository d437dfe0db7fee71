"""A backward pass whose gradients show how much each value matters to the model's outputs."""

import torch
from torch import Tensor

from fp8kit.torch._model.build import explained
from fp8kit.torch._model.simulated import SimulatedModel
from fp8kit.torch._model.spill import activations_on_disk
from fp8kit.torch._model.text import Progress, Text


def run_backward(model: SimulatedModel, text: Text, stage: str, progress: Progress) -> None:
    """Show the observers of the model's layers each batch's gradients, drawn from a fixed seed."""
    generator = torch.Generator().manual_seed(0)
    for batch in text.with_progress(stage, progress):
        with torch.enable_grad(), activations_on_disk(), explained(model.source):
            values, are_logits = model.outputs(batch)
            if values.requires_grad:
                values.backward(_random_gradient(values.detach(), are_logits, generator))


def _random_gradient(outputs: Tensor, are_logits: bool, generator: torch.Generator) -> Tensor:
    """A gradient whose covariance is the measure's curvature.

    For logits that is a drawn token's, `diag(p) - p p'`. A sign is drawn for every token, and not
    one token, so that rare ones add less noise.
    """
    signs = torch.randint(2, outputs.shape, generator=generator, dtype=torch.int8).mul_(2).sub_(1)
    signs = signs.to(outputs.device)
    if not are_logits:
        return signs.to(outputs.dtype)
    p = outputs.softmax(-1)
    noise = p.sqrt().mul_(signs)
    return noise.sub_(p.mul_(noise.sum(-1, keepdim=True)))
