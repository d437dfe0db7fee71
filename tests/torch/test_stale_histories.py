"""Other weights train as in a model that was converted with them, and a resumed run as before."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from fp8kit.torch import Linear, convert, load_scaling_state, scaling_state

from support.training import assert_same, batch, mlp, step


def plain(size=1):
    model = nn.Sequential(nn.LayerNorm(40), *mlp())
    for parameter in model.parameters():
        parameter.data *= size
    return model


def trained(size=1, **options):
    model = convert(plain(size), "delayed", **options)
    step(model, batch(2))
    return model


def assert_trains_as_if_new(model):
    new = plain()
    new.load_state_dict({name: each.detach() for name, each in model.named_parameters()})
    assert_same(step(model, batch(0)), step(convert(new, "delayed"), batch(0)))


def only(state, *prefixes):
    return {name: x for name, x in state.items() if name.startswith(prefixes)}


LOADS = {
    "model": lambda model, other: model.load_state_dict(other.state_dict()),
    "assigned": lambda model, other: model.load_state_dict(other.state_dict(), assign=True),
    "one layer": lambda model, other: model[1].load_state_dict(other[1].state_dict()),
    "a norm": lambda model, other: model[0].load_state_dict(other[0].state_dict()),
    "a bias": lambda model, other: model.load_state_dict(only(other.state_dict(), "1.b"), False),
    "distributed": lambda model, other: set_model_state_dict(model, other.state_dict()),
    "its own state, updated": lambda model, other: model.load_state_dict(
        model.state_dict() | other.state_dict()
    ),
}


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
def test_other_weights_empty_every_history(load, persistent):
    load(model := trained(persistent=persistent), plain(3))
    assert_trains_as_if_new(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_empties_its_own(duplicate):
    model = trained()
    LOADS["a norm"](twin := duplicate(model), plain(3))
    assert_trains_as_if_new(twin)
    assert_same(scaling_state(model), scaling_state(trained()))


def test_an_adapter_that_was_added_after_convert():
    def adapted(size):
        config = peft.LoraConfig(target_modules=["1"], init_lora_weights=False)
        return peft.get_peft_model(convert(plain(size), "delayed"), config)

    other = {name: 9 * x for name, x in peft.get_peft_model_state_dict(adapted(1)).items()}
    step(model := adapted(1), batch(0))
    for each in (model, new := adapted(1)):
        peft.set_peft_model_state_dict(each, other)
    assert_same(step(model, batch(0)), step(new, batch(0)))


def test_a_module_that_was_replaced_after_convert():
    (model := trained())[0] = nn.LayerNorm(40)
    model.load_state_dict(only(plain(3).state_dict(), "0"), strict=False)
    assert_trains_as_if_new(model)


def test_a_model_that_was_converted_in_two_parts():
    model = convert(convert(plain(), "delayed", skip="1"), "delayed", skip="3")
    step(model, batch(2))
    LOADS["one layer"](model, plain(3))
    assert_trains_as_if_new(model)


@pytest.mark.parametrize("recipe", ["delayed", "current"])
def test_converting_again_frees_the_old_histories(recipe):
    old = weakref.ref((model := trained())[1].amax_history)
    convert(model, recipe)
    gc.collect()
    assert old() is None


def test_a_layer_that_was_never_converted():
    layer = Linear(40, 8, recipe="delayed")
    step(layer, batch(0))
    layer.load_state_dict(nn.Linear(40, 8).state_dict())
    assert not layer.amax_history.any()


def test_loading_nothing_empties_nothing():
    (model := trained()).load_state_dict({}, strict=False)
    assert_same(scaling_state(model), scaling_state(trained()))


PARTS = {
    "weights": lambda model, run: model.load_state_dict(run.state_dict()),
    "scaling": lambda model, run: load_scaling_state(model, scaling_state(run)),
    "shard 1": lambda model, run: model.load_state_dict(only(run.state_dict(), "0", "1"), False),
    "shard 2": lambda model, run: model.load_state_dict(only(run.state_dict(), "3"), False),
    "other head": lambda model, run: model[3].load_state_dict(plain(2)[3].state_dict()),
}


@pytest.mark.parametrize("has_trained", [False, True])
@pytest.mark.parametrize(
    ("persistent", "order"),
    [
        (False, ["weights", "scaling"]),
        (False, ["scaling", "weights"]),
        (False, ["shard 1", "scaling", "shard 2"]),
        (False, ["scaling", "weights", "scaling", "weights"]),
        (False, ["other head", "weights", "scaling"]),
        (True, ["weights"]),
        (True, ["shard 2", "shard 1"]),
        (True, ["scaling", "weights"]),
        (True, ["other head", "weights"]),
    ],
    ids=str,
)
def test_resuming_keeps_the_saved_history(persistent, order, has_trained):
    run, options = trained(3, persistent=persistent), {"persistent": persistent}
    model = trained(**options) if has_trained else convert(plain(), "delayed", **options)
    for part in order:
        PARTS[part](model, run)
    assert_same(scaling_state(model), scaling_state(run))
    twin = copy.deepcopy(run)
    assert_same(step(copy.deepcopy(model), batch(0)), step(twin, batch(0)))
    model.load_state_dict(plain(5).state_dict())  # even before a step has used that history
    assert_trains_as_if_new(model)


def test_a_restored_history_is_stale_once_it_has_been_trained_on():
    load_scaling_state(model := trained(), scaling_state(trained()))
    step(model, batch(0))
    model.load_state_dict(plain(3).state_dict())
    assert_trains_as_if_new(model)


def test_a_layer_with_two_names_is_loaded_once():
    def shared():
        first, second = mlp()[::2]
        return convert(nn.Sequential(first, second, first), "delayed")

    step(run := shared(), batch(0))
    load_scaling_state(model := shared(), scaling_state(run))
    model.load_state_dict(run.state_dict())
    assert_same(scaling_state(model), scaling_state(run))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("persistent", [False, True])
def test_a_distributed_checkpoint(persistent, tmp_path):
    run, model = trained(3, persistent=persistent), trained(persistent=persistent)
    dcp.save(get_model_state_dict(run), checkpoint_id=tmp_path)
    dcp.load(state := get_model_state_dict(model), checkpoint_id=tmp_path)
    set_model_state_dict(model, state)
    if persistent:
        assert_same(step(model, batch(0)), step(run, batch(0)))
    else:
        assert_trains_as_if_new(model)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_without_histories(tmp_path):
    dcp.save(plain(3).state_dict(), checkpoint_id=tmp_path)
    state = get_model_state_dict(model := trained(persistent=True))
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_model_state_dict(model, state)
    assert_trains_as_if_new(model)


def test_a_copy_of_its_own_state_rolls_a_run_back():
    saved = copy.deepcopy((model := trained(persistent=True)).state_dict())
    step(model, 9 * batch(0))
    model.load_state_dict(saved)
    assert_same(step(model, batch(0)), step(trained(), batch(0)))
