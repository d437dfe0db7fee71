"""Two gloo ranks on loopback, against one process that plays both."""

import itertools
import os
import subprocess
import sys

import pytest
import torch

from fp8kit.torch import load_scaling_state, scaling_state

from support.needs import ROOT
from support.ranks import GATHERABLE, STEPS
from support.split_ranks import tokens, wide_mlp
from support.training import NEAREST_NVFP4, PRESETS, Gated, assert_same, batch, mlp, step


def expected(recipe):
    models = [mlp(recipe), mlp(recipe)]
    for number in range(STEPS):
        found = [step(model, batch(2 * number + rank))[2:] for rank, model in enumerate(models)]
        state, other = map(scaling_state, models)
        for name, amax in state["amax"].items():
            torch.maximum(amax, other["amax"][name], out=amax)
        for model in models:
            load_scaling_state(model, state)
    return [(a + b) / 2 for a, b in zip(*found, strict=True)], state


def run_ranks(module, count, folder):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    options = {"cwd": ROOT / "tests", "env": os.environ | {"GLOO_SOCKET_IFNAME": loopback}}
    commands = ([sys.executable, "-m", module, str(rank), folder] for rank in range(count))
    processes = [subprocess.Popen(command, **options) for command in commands]
    assert [process.wait() for process in processes] == [0] * count
    return [torch.load(folder / f"{rank}.pt") for rank in range(count)]


@pytest.mark.heavy
def test_tensor_parallelism_alone_and_under_fsdp2(tmp_path):
    for results in run_ranks("support.split_ranks", 4, tmp_path):
        for (gather, ranks), found in results.pop("resharded").items():
            if gather == "fp8" and 2 in ranks:  # 1 means False, and all four True
                assert "reshard_after_forward=True or False" in found
            else:
                torch.testing.assert_close(found, step(wide_mlp("current"), tokens()))
        for (recipe, _), found in results.items():
            model = wide_mlp(recipe)
            wanted = [step(model, tokens()) for _ in range(2)][-1]
            for ours, theirs in zip(found, wanted, strict=True):
                # Only `current` and `rowwise` have other scales on a shard than on the whole.
                limit = 0.12 if recipe in ("current", "rowwise") else 0.01
                assert (ours - theirs).norm() <= limit * theirs.norm(), recipe
        for recipe in GATHERABLE:
            assert_same(results[recipe, "fp8"], results[recipe, "wide"])


@pytest.mark.heavy
def test_ddp_and_fsdp2(tmp_path):
    ranks = run_ranks("support.ranks", 2, tmp_path)

    for found, recipe in zip(ranks[0]["made wide"], (NEAREST_NVFP4, None), strict=True):
        first, second = (step(Gated(recipe), batch(2 * STEPS - 2 + rank))[2:] for rank in (0, 1))
        torch.testing.assert_close(found, [(a + b) / 2 for a, b in zip(first, second, strict=True)])

    for recipe in PRESETS:
        gradients, state = expected(recipe)
        for results in ranks:
            for way in ("ddp", "fsdp"):
                torch.testing.assert_close(results[way, recipe]["gradients"], gradients)
                assert_same(results[way, recipe]["state"], state)
            # No whole copy of a sharded weight waits for the backward pass.
            assert (136, 40) in results["ddp", recipe]["fp8 shapes"]
            assert results["fsdp", recipe]["fp8 shapes"] == [(69, 40), (69, 136)]

    for results, recipe in itertools.product(ranks, GATHERABLE):
        for part in ("gradients", "state"):
            assert_same(results["codes", recipe][part], results["fsdp", recipe][part])
        assert 0 < results["codes", recipe]["gathered"] < 0.27 * results["gathered wide"]

    for results in ranks:
        for case in ("pipelined", "custom ending", "checkpointed"):
            assert_same(results[case, "fp8"], results[case, "wide"])
        torch.testing.assert_close(results["broadcast", "fp8"], results["broadcast", "wide"])
        # A rank that gathers codes sees the rounding of its own half of the weight.
        errors = results["weight's error", "fp8"], results["weight's error", "wide"]
        assert errors[0] == pytest.approx(errors[1], rel=0.1)
        for gather in ("wide", "fp8"):
            assert_same(results["reloaded", gather], scaling_state(mlp("delayed")))

    with pytest.raises(AssertionError):
        assert_same(*(results["alone"]["state"] for results in ranks))
