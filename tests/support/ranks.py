"""One of two ranks: `python -m support.ranks RANK FOLDER` saves what each way of training gave."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from fp8kit.torch import convert, scaling_state, watch

from support.training import NEAREST_NVFP4, PRESETS, Gated, Square, batch, mlp, step

STEPS = 3
GATHERABLE = ("current", "delayed", "blockwise")


class Traffic(TorchDispatchMode):
    """Counts the bytes that this rank gives to FSDP's gathers."""

    bytes = 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if "allgather_base" in str(op):
            self.bytes += arguments[1].nbytes
        return op(*arguments, **options or {})


def sharded(model):
    for module in (model[0], model[2], model):
        fully_shard(module)
    return model


def train(model, rank):
    for number in range(STEPS):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, saved=saved: saved.append(t) or t, lambda t: t
        ):
            results = step(model, batch(2 * number + rank))
    return {
        "gradients": [g.full_tensor() if hasattr(g, "full_tensor") else g for g in results[2:]],
        "state": scaling_state(model),
        "fp8 shapes": [tuple(t.shape) for t in saved if t.dtype == torch.float8_e4m3fn],
    }


def pipelined(model, rank):
    """The gradients when other backward passes advance the history between a batch's two passes."""
    losses, found = [], []
    step(model, batch(rank))
    for parameter in model.parameters():
        parameter.data *= 1.1  # so that the next backward pass raises the weights' peaks
    for number in range(2):
        losses.append(model(batch(2 * number + rank).requires_grad_()).square().sum())
    for loss in losses:
        model.zero_grad()
        loss.backward()
        found += [parameter.grad.full_tensor() for parameter in model.parameters()]
        model(batch(rank))  # a later batch, whose scales are the new ones
    return found


def with_custom_ending(model):
    """FSDP then gathers for the backward pass at an `autograd.Function`, as at a fused loss."""
    model.register_forward_hook(lambda module, inputs, y: Square.apply(y))
    for module in (model[0], model):
        fully_shard(module, reshard_after_forward=True)
    return model


def checkpointed(model):
    """FSDP then gathers at the checkpoint's node, which is older than those of its layers."""
    wrapped = checkpoint_wrapper(model, CheckpointImpl.REENTRANT)
    return fully_shard(wrapped, reshard_after_forward=True)


def resumed_from_rank_0(gather, rank):
    """The output after a broadcast of weights, which leaves the saved history on rank 0 alone."""
    run = mlp("delayed", persistent=True)
    step(run, batch(0))
    for parameter in run.parameters():
        parameter.data /= 2  # exactly, so that the history's scale and their own give equal values
    model = sharded(mlp("delayed", persistent=True, gather=gather))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if rank else run.state_dict(), options=options)
    return model(batch(0)).detach()


def made_wide(rank):
    """Gradients under NVFP4 with each layer sharded alone, and then once the layers are wide."""
    model = Gated(NEAREST_NVFP4)
    for module in (*model.children(), model):
        fully_shard(module)
    narrow = train(model, rank)["gradients"]
    return narrow, train(convert(model, None), rank)["gradients"]


def main(rank, folder):
    store, patience = f"file://{folder}/store", timedelta(seconds=120)
    distributed.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    results = {"made wide": made_wide(rank)}
    for recipe in PRESETS:
        results["ddp", recipe] = train(DistributedDataParallel(mlp(recipe)), rank)
        results["fsdp", recipe] = train(sharded(mlp(recipe)), rank)
    for recipe in GATHERABLE:
        model = mlp(recipe, gather="fp8")
        with Traffic() as traffic:
            results["codes", recipe] = train(sharded(model), rank) | {"gathered": traffic.bytes}
        assert all(type(x.to_local()) is torch.Tensor for x in model.state_dict().values())
    with Traffic() as traffic:
        train(sharded(mlp("current")), rank)
    results["gathered wide"] = traffic.bytes
    for gather in ("wide", "fp8"):
        results["pipelined", gather] = pipelined(
            model := sharded(mlp("delayed", gather=gather)), rank
        )
        with watch(model) as stats:
            step(model, batch(rank))
        results["weight's error", gather] = stats.layers["0"]["weight"].error
        model.load_state_dict(sharded(mlp()).state_dict())
        results["reloaded", gather] = scaling_state(model)
        custom = with_custom_ending(mlp("delayed", gather=gather))
        results["custom ending", gather] = pipelined(custom, rank)
        reentrant = checkpointed(mlp("delayed", gather=gather))
        results["checkpointed", gather] = pipelined(reentrant, rank)
        results["broadcast", gather] = resumed_from_rank_0(gather, rank)
    alone = [distributed.new_group([each]) for each in range(2)][rank]
    results["alone"] = train(mlp("delayed", group=alone), rank)
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
