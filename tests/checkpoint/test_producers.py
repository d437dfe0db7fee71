"""The writer stores whatever a producer makes, and knows nothing of how that was chosen."""

import dataclasses
import types

import pytest
import torch

import fp8kit as fp8
from fp8kit import checkpoint
from fp8kit.checkpoint._dialects import compressed_tensors, registry
from fp8kit.checkpoint._planning import Produced, load_original, prepare

from support import models
from support.checkpoints import (
    config_of,
    dequantized,
    files_in,
    tensors_in,
    write_llama,
    write_model,
)


class Truncate:
    """Whole layers, rounded toward zero."""

    def __init__(self, name="truncate", last=None):
        self.name, self.last = name, last

    def produce(self, layer):
        if layer.weight.module == self.last:
            raise InterruptedError
        scaled = fp8.quantize(layer.read(), layer.scheme, rounding="toward_zero")
        yield lambda: Produced(scaled)


def write(source, out, producer, scheme="channel", input_scale=None):
    activations = "static" if input_scale else "dynamic"
    prepared = prepare(source, out, scheme=scheme, activations=activations)
    plan = prepared.plan.with_values(producer).with_layers(
        lambda layer: layer._replace(inputs=layer.inputs._replace(scale=input_scale))
    )
    return prepared.revised(plan).write()


@pytest.mark.parametrize("scheme", ["tensor", "channel"])
def test_another_producer_gives_a_checkpoint_that_loads(tmp_path, scheme):
    source, out = write_llama(tmp_path / "source", shards=2), tmp_path / "out"
    summary = write(source, out, Truncate(), scheme, input_scale=0.25)
    original, written = tensors_in(source), tensors_in(out)
    assert len(summary.changed) == 14
    for name in summary.changed:
        values = written[name].double() * written[f"{name}_scale"].double()
        assert (values.abs() <= original[name].double().abs()).all()
        assert torch.allclose(values, original[name].double(), rtol=2**-3, atol=1e-5)
        assert written[name.replace(".weight", ".input_scale")].tolist() == [0.25]
    group = config_of(out)["quantization_config"]["config_groups"]["group_0"]
    assert group["input_activations"]["dynamic"] is False
    models.assert_loads_exactly(out)


def test_a_part_that_is_never_produced_is_not_left_as_zeros(tmp_path):
    source, out = write_llama(tmp_path / "source"), tmp_path / "out"
    nothing = types.SimpleNamespace(name="nothing", produce=lambda layer: iter(()))
    with pytest.raises(RuntimeError, match="were never produced"):
        write(source, out, nothing)
    with pytest.raises(checkpoint.CheckpointError, match="input_scale holds NaN"):
        prepare(source, out, activations="static").write(overwrite=True)
    assert not (out / "model.safetensors").exists()


def test_a_run_resumes_only_with_the_same_producer(tmp_path):
    source, out = write_llama(tmp_path / "source", shards=6), tmp_path / "out"
    last = list(load_original(source, "").tensors)
    last = next(name for name in reversed(last) if "proj" in name).removesuffix(".weight")
    with pytest.raises(InterruptedError):
        write(source, out, Truncate(last=last))
    with pytest.raises(checkpoint.CheckpointError, match="unfinished run with other settings"):
        write(source, out, Truncate(name="other"))
    assert write(source, out, Truncate()).resumed >= 3


class Tiles:
    name = "tiles"

    def __init__(self, height, placed=True):
        self.height, self.placed = height, placed

    def produce(self, layer):
        for top in range(0, rows := layer.weight.shape[0], self.height):
            tile = fp8.quantize(layer.read(range(top, min(top + self.height, rows))), layer.scheme)
            yield lambda tile=tile, top=top: Produced(tile, (top * self.placed, 0))


@pytest.mark.parametrize(
    ("scheme", "producer", "fault"),
    [
        ("channel", Tiles(64), None),
        ("block", Tiles(128), None),
        ("channel", Tiles(64, placed=False), "overlaps another"),
        ("tensor", Tiles(64), "another scale than the rest of its block"),
        ("block", Tiles(64), "another scale than the rest of its block"),
        ("block", Tiles(96), "starts inside one block and ends in another"),
    ],
)
def test_tiles_must_make_up_the_layer(tmp_path, scheme, producer, fault):
    source, out = write_llama(tmp_path / "source", layers=1), tmp_path / "out"
    if fault:
        with pytest.raises(RuntimeError, match=fault):
            write(source, out, producer, scheme)
        assert not (out / "model.safetensors").exists()
    else:
        write(source, out, producer, scheme)
        whole = checkpoint.quantize(source, tmp_path / "whole", scheme=scheme).out
        assert files_in(out) == files_in(whole)


def test_a_new_dialect_may_name_its_own_scales(tmp_path, monkeypatch):
    source = write_llama(tmp_path / "source", layers=1)
    out = checkpoint.quantize(source, tmp_path / "usual").out
    renamed = {n.replace("weight_scale", "gain"): t for n, t in tensors_in(out).items()}

    def read(source):
        usual = compressed_tensors.read(source)
        return usual and dataclasses.replace(usual, scale_names=("gain",))

    monkeypatch.setattr(registry, "_DIALECTS", (types.SimpleNamespace(read=read),))
    new = write_model(tmp_path / "new", renamed, config_of(out))
    checkpoint.dequantize(new, tmp_path / "plain.safetensors")
    found, wanted = tensors_in(tmp_path / "plain.safetensors"), dequantized(out)
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)
