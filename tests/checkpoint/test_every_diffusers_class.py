"""Every transformer and UNet of diffusers: none passes `check` and then goes wrong."""

import contextlib
from pathlib import Path

import diffusers
import pytest
import torch

from fp8kit import checkpoint
from fp8kit.checkpoint._files import Source, planned
from fp8kit.checkpoint._model.diffusers import table
from fp8kit.checkpoint._planning import prepare

from diffusers_survey import structure, tiny, trial

pytestmark = pytest.mark.slow

DENOISERS = [name for name, kind in tiny.classes().items() if tiny.is_denoiser(kind)]
RUNNING = [name for name in DENOISERS if table()["classes"].get(name, {}).get("runs")]


def test_nine_in_ten_work():
    assert len(RUNNING) >= 0.9 * len(DENOISERS)


@pytest.mark.parametrize("name", DENOISERS)
def test_the_verdict_on_a_tiny_model_is_true(name, tmp_path):
    kind = getattr(diffusers.models, name)
    assert structure.describe(kind).items() <= table()["classes"][name].items()
    if name in RUNNING:
        trial.run(kind, tmp_path)
        assert checkpoint.check(tmp_path / "out").verdicts == {"diffusers": "loads"}
        return
    tiny.model_of(kind).save_pretrained(tmp_path / "source")
    with contextlib.suppress(checkpoint.CheckpointError):
        checkpoint.quantize(tmp_path / "source", tmp_path / "out")
        assert checkpoint.check(tmp_path / "out").verdicts == {"diffusers": "unverified"}


@pytest.mark.parametrize("name", RUNNING)
def test_a_model_of_full_depth_is_planned_without_a_doubt(name, tmp_path):
    kind = getattr(diffusers.models, name)
    with torch.device("meta"):
        try:
            model = kind()
        except (TypeError, ValueError):  # it needs settings that have no default
            model = kind(**tiny.config_of(kind))
    tensors = {n: planned(n, "bfloat16", tuple(x.shape)) for n, x in model.state_dict().items()}
    source = Source(Path(name), tensors, {**model.config, "_class_name": name})
    prepared = prepare(source, tmp_path / "out")
    assert prepared.draft.review.findings == []
    assert "not known to be a Linear" not in prepared.plan.skipped.values()
