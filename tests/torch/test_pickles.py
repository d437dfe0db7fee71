"""What users have stored opens: models that earlier releases pickled, and those of today."""

import io
import pickle
import pickletools
import pkgutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

import fp8kit as fp8
from fp8kit.torch import Recipe, _stored_names, convert
from fp8kit.torch._stored_names import STORED_PATHS

from support import models, tiny
from support.ranks import GATHERABLE
from support.training import PRESETS, STOCHASTIC, assert_same, normal

# Every private path that a release's pickles can name. Each release adds its own.
RELEASED = """
    _activations:Activations _history:History _history:HistoryGroup _history:Ledger
    _loading.build:_refuse_saving _loading.cache:_Hook _loading.cache:_Round
    _loading.experts:Experts _loading.experts:_load_adapters _loading.linear:FrozenLinear
    _training.experts:forward _training.gathering:Gathered _training.gathering:_save_plain
    _training.state:_load_history _training.state:_save_history
"""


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


def test_a_converted_model_empties_its_history_for_other_weights(saved):
    model = saved["converted"][0]
    model[0].load_state_dict(torch.nn.Linear(8, 4).state_dict())
    assert not model[1].amax_history.any()


def test_verbs_open(saved):
    assert saved["verb"]([0.3], "e4m3fn").tolist() == [0.3125]
    assert pickle.loads(pickle.dumps(fp8.round)) is fp8.round


def opened(stored):
    return pickle.loads(f"cfp8kit.torch.{stored.replace(':', chr(10))}\n.".encode())


@pytest.mark.parametrize("stored", sorted({*RELEASED.split(), *STORED_PATHS}))
def test_each_stored_path_opens(stored):
    assert opened(stored) is pkgutil.resolve_name(f"fp8kit.torch.{STORED_PATHS[stored]}")


def test_a_name_may_leave_a_module_that_stays(monkeypatch):
    from fp8kit.torch import _training

    monkeypatch.setitem(STORED_PATHS, "_training.thunder:old", "_training.convert:convert")
    monkeypatch.delitem(sys.modules, "fp8kit.torch._training.thunder")
    monkeypatch.delattr(_training, "thunder")
    assert opened("_training.thunder:old") is convert
    assert _training.thunder.thunder_executor.__doc__ == fp8.torch.thunder_executor.__doc__
    assert not isinstance(_training.thunder.__loader__, _stored_names._Loader)


def test_unpickling_may_come_first_and_leaves_ordinary_modules():
    code = """if True:
        import inspect, pickle, sys
        history = pickle.loads(b"cfp8kit.torch._history\\nLedger\\n.")
        assert "fp8kit.torch._loading" not in sys.modules
        pickle.loads(b"cfp8kit.torch._loading.linear\\nFrozenLinear\\n.")
        for name, module in list(sys.modules.items()):
            if name.startswith("fp8kit.torch"):
                assert module.__spec__.name == name and not hasattr(module, "__wrapped__")
                repr(module), inspect.getmembers(module)
        assert inspect.getmodule(history.advance.__code__).HistoryGroup is history
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_ops_of_stored_programs_keep_their_names():
    scaled = fp8.quantize(x := normal(4, 32), "nvfp4")
    key, ops = scaled.scheme._key, torch.ops.fp8kit

    class Stored(torch.nn.Module):
        def forward(self, x):
            options = "nearest_even", None, 0, None, None, None
            data, scale, whole = ops.quantize_in_full.default(x, key, *options)
            options = "float32", None, None, None, torch.float32, whole, None
            return ops.matmul_in_full.default(data, scale, key, x.T, None, None, *options)

    program = torch.export.export(Stored(), (x,))
    assert "matmul_in_full" in str(program.graph)
    torch.export.save(program, file := io.BytesIO())
    assert_same(torch.export.load(file).module()(x), fp8.matmul(scaled, x.T))


def pickled(model):
    """The model's file, which must name no private path that the table lacks."""
    torch.save(model, file := io.BytesIO())
    program = zipfile.ZipFile(file).read("archive/data.pkl")
    named = {path for op, path, _ in pickletools.genops(program) if op.name == "GLOBAL"}
    private = {
        path.removeprefix("fp8kit.torch.").replace(" ", ":")
        for path in named
        if path.startswith("fp8kit") and ("._" in path or " _" in path)
    }
    assert private <= STORED_PATHS.keys(), "add a row for each to _stored_names.py"
    file.seek(0)
    return file


def mixture():
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 64}
    config = transformers.Qwen3MoeConfig(**sizes, num_experts=2, num_experts_per_tok=2)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("recipe", "gather"),
    [
        *((recipe, "wide") for recipe in (*PRESETS, STOCHASTIC, Recipe(None, "nvfp4", None))),
        *((recipe, "fp8") for recipe in GATHERABLE),
    ],
)
def test_todays_converted_models(recipe, gather):
    model = convert(mixture(), recipe, persistent=True, gather=gather)
    with fp8.torch.watch(model):
        model(models.TOKENS, labels=models.TOKENS).loss.backward()
    twin, found = torch.load(pickled(model), weights_only=False), []
    for each in (model, twin):
        torch.manual_seed(0)
        found.append(models.logits(each))
    assert_same(*found)


@pytest.fixture(scope="module", params=["tensor", "nvfp4"])
def loaded(request, tmp_path_factory):
    """A model with experts, static input scales and cache scales, and its logits."""
    folder = tmp_path_factory.mktemp("loaded")
    mixture().save_pretrained(folder / "wide")
    options = {"scheme": request.param, "static": True, "kv_cache": True, "force": True}
    fp8.torch.calibrate(folder / "wide", folder / "fp8", **options)
    model = fp8.torch.load(folder / "fp8", activations=True)
    return model, models.logits(model)


def test_a_loaded_model_whose_weights_are_split_opens_and_passes_gradients(tmp_path):
    tiny.build("HrmTextForCausalLM").save_pretrained(tmp_path / "wide")
    fp8.checkpoint.quantize(tmp_path / "wide", tmp_path / "fp8")
    model = fp8.torch.load(tmp_path / "fp8", activations=True)
    twin = torch.load(pickled(model), weights_only=False)
    assert_same(models.logits(twin), models.logits(model))
    layer, x = twin.model.L_module.layers[0].mlp.up_proj, normal(2, tiny.WIDTH).requires_grad_()
    layer(x).sum().backward()
    assert_close(x.grad, layer.weight.sum(0).expand_as(x))


def test_todays_loaded_models_open(loaded):
    model, expected = loaded
    assert_same(models.logits(torch.load(pickled(model), weights_only=False)), expected)
