"""Whole models that the first release saved with `torch.save` open, and compute as they did."""

import pickle
import re
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fp8kit as fp8


@pytest.fixture
def saved():
    return torch.load(Path(__file__).parent / "released/models.pt", weights_only=False)


def test_a_converted_model_goes_on_training(saved):
    model, x, expected, advanced = saved["converted"]
    assert_close(y := model(x), expected)
    y.square().sum().backward()
    assert_close(fp8.torch.scaling_state(model)["amax"], advanced)


def test_loaded_layers_run(saved):
    experts, arguments, expected = saved["loaded"]
    with torch.no_grad():
        assert_close(experts(*arguments), expected)


def test_the_method_that_load_puts_on_a_model_opens():
    refuse = pickle.loads(b"cfp8kit.torch._loading.build\n_refuse_saving\n.")
    assert callable(refuse)


def test_verbs_open(saved):
    assert saved["verb"]([0.3], "e4m3fn").tolist() == [0.3125]
    assert pickle.loads(pickle.dumps(fp8.round)) is fp8.round


def test_new_pickles_name_no_further_private_module(saved):
    named = re.findall(rb"fp8kit[\w.]*", pickle.dumps(saved["converted"][0], protocol=2))
    assert set(named) == {b"fp8kit", b"fp8kit.torch", b"fp8kit.torch._history"}
