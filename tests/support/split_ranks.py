"""One of four ranks that split layers: `python -m support.split_ranks RANK FOLDER`."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

from fp8kit.torch import convert

from support.ranks import GATHERABLE
from support.training import PRESETS, normal, step


def wide_mlp(recipe, **options):
    """Half of its hidden layer is whole blocks. One step on the whole fills any history."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(42, 256), nn.Tanh(), nn.Linear(256, 42))
    step(convert(model, recipe, **options), tokens())
    model.zero_grad()
    return model


def tokens():
    return normal(2, 20, 42)


def whole(found):
    """Adding 0 waits for each collective."""
    return [(x.full_tensor() if hasattr(x, "full_tensor") else x) + 0 for x in found]


def resharded(gather, ranks):
    """A step with an integer `reshard_after_forward` for each layer, or the error's text."""
    model = wide_mlp("current", gather=gather)
    everyone = distributed.init_device_mesh("cpu", (4,))
    fully_shard(model[0], mesh=everyone, reshard_after_forward=ranks[0])
    fully_shard(model, mesh=everyone, reshard_after_forward=ranks[1])
    try:
        return whole([step(model, tokens()) for _ in range(2)][-1])
    except ValueError as error:
        return str(error)


def main(rank, folder):
    torch.set_num_threads(1)
    store, patience = f"file://{folder}/store", timedelta(seconds=120)
    distributed.init_process_group("gloo", store, patience, world_size=4, rank=rank)
    mesh = distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan, results = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}, {}
    for recipe in PRESETS:
        for gather in (None, "wide", *["fp8"] * (recipe in GATHERABLE)):
            model = wide_mlp(recipe, gather=gather or "wide")
            parallel.parallelize_module(model, mesh["tensor"], plan)
            if gather:
                fully_shard(model, mesh=mesh["data"])
            results[recipe, gather] = whole([step(model, tokens()) for _ in range(2)][-1])
    ways = ("wide", (2, 2)), ("fp8", (4, 1)), ("fp8", (1, 4)), ("fp8", (2, 4)), ("fp8", (4, 2))
    results["resharded"] = {way: resharded(*way) for way in ways}
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
