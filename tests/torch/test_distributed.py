"""Two gloo ranks on loopback, against one process that plays both."""

import os
import subprocess
import sys

import pytest
import torch

from fp8kit.torch import load_scaling_state, scaling_state

from support.needs import ROOT
from support.ranks import STEPS
from support.training import PRESETS, assert_same, batch, mlp, step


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


def test_ddp_and_fsdp2(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    options = {"cwd": ROOT / "tests", "env": os.environ | {"GLOO_SOCKET_IFNAME": loopback}}
    commands = ([sys.executable, "-m", "support.ranks", str(rank), tmp_path] for rank in range(2))
    processes = [subprocess.Popen(command, **options) for command in commands]
    assert [process.wait() for process in processes] == [0, 0]
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]

    for recipe in PRESETS:
        gradients, state = expected(recipe)
        for results in ranks:
            for way in ("ddp", "fsdp"):
                torch.testing.assert_close(results[way, recipe]["gradients"], gradients)
                assert_same(results[way, recipe]["state"], state)
            # No whole copy of a sharded weight waits for the backward pass.
            assert (136, 40) in results["ddp", recipe]["fp8 shapes"]
            assert results["fsdp", recipe]["fp8 shapes"] == [(69, 40), (69, 136)]

    with pytest.raises(AssertionError):
        assert_same(*(results["alone"]["state"] for results in ranks))
