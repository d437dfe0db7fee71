"""The writer stores whatever a producer makes, and knows nothing of how that was chosen."""

import pytest
import torch

import fp8kit as fp8
from fp8kit import checkpoint
from fp8kit.checkpoint._writing.assignment import Choice, assign, load_original
from fp8kit.checkpoint._writing.plan import plan_quantization
from fp8kit.checkpoint._writing.producer import Produced
from fp8kit.checkpoint._writing.run import run

from support import models
from support.checkpoints import config_of, tensors_in, write_llama


class Truncate:
    """Whole layers, rounded toward zero, with static activations."""

    def __init__(self, source, name="truncate", extra_scales=(("input", 0.25),), last=None):
        self.source, self.name, self.extra_scales, self.last = source, name, extra_scales, last

    def produce(self, layer):
        if layer.weight.module == self.last:
            raise InterruptedError
        weight = checkpoint.open(self.source)[layer.weight.name]
        scaled = fp8.quantize(weight, layer.scheme, rounding="toward_zero")
        yield lambda: Produced(scaled, extra_scales=dict(self.extra_scales))


def write(source, out, producer, scheme="channel"):
    assignment = assign(load_original(source, ""), Choice(scheme, "compressed-tensors", "static"))
    plan = plan_quantization(assignment, producer, out)
    return run(plan, plan.review(), dry_run=False, overwrite=False, scheduler=None, progress=None)


@pytest.mark.parametrize("scheme", ["tensor", "channel"])
def test_another_producer_gives_a_checkpoint_that_loads(tmp_path, scheme):
    source, out = write_llama(tmp_path / "source", shards=2), tmp_path / "out"
    summary = write(source, out, Truncate(source), scheme)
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
    with pytest.raises(AssertionError, match="input_scale were never produced"):
        write(source, out, Truncate(source, extra_scales=()))
    assert not (out / "model.safetensors").exists()


def test_a_run_resumes_only_with_the_same_producer(tmp_path):
    source, out = write_llama(tmp_path / "source", shards=6), tmp_path / "out"
    last = list(load_original(source, "").tensors)
    last = next(name for name in reversed(last) if "proj" in name).removesuffix(".weight")
    with pytest.raises(InterruptedError):
        write(source, out, Truncate(source, last=last))
    with pytest.raises(checkpoint.CheckpointError, match="unfinished run with other settings"):
        write(source, out, Truncate(source, name="other"))
    assert write(source, out, Truncate(source)).resumed >= 3
