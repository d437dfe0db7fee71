"""Tiny models of most classes of transformers are quantized, checked, and then really loaded."""

import shutil

import pytest
import torch
import transformers

from fp8kit import checkpoint

from support import real_loads, tiny
from support.tiny_classes import CLASSES, SPREAD

# The classes that `quantize` refuses, with the words of its reason. All others must work.
REFUSED = {}
REFUSED_IN_FP8 = REFUSED | {}


def test_nearly_all_classes_work_by_default():
    """The test below holds each class to its place in or out of `REFUSED`."""
    types = {getattr(transformers, name).config_class.model_type for name in SPREAD}
    assert len(types) == 40
    assert len(set(CLASSES)) >= 255
    assert set(SPREAD) | REFUSED_IN_FP8.keys() <= set(CLASSES)
    assert len(REFUSED) <= 0.05 * len(CLASSES)


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=() if n in SPREAD else pytest.mark.slow) for n in CLASSES],
)
def original(request, tmp_path_factory):
    """A class, and the folder of its tiny model."""
    folder, model = tmp_path_factory.mktemp(request.param), tiny.build(request.param)
    model.save_pretrained(folder)
    yield type(model), folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("way", ["default", "skip", "fp8"])
def test_what_is_written_loads(original, way, tmp_path):
    (kind, source), out = original, tmp_path / "out"
    options = {"dialect": "fp8"} if way == "fp8" else {}
    if reason := (REFUSED_IN_FP8 if way == "fp8" else REFUSED).get(kind.__name__):
        with pytest.raises(checkpoint.CheckpointError, match=reason):
            checkpoint.quantize(source, out, **options)
        return
    if way == "skip":
        layers = checkpoint.quantize(source, out, dry_run=True).changed
        options["skip"] = layers[len(layers) // 2]
    summary = checkpoint.quantize(source, out, **options)
    assert options.get("skip") not in summary.changed
    report = checkpoint.check(out, loader="transformers")
    assert report.verdicts == {"transformers": "loads"}, report.findings
    if summary.dialect == "fp8":  # a GPU loads it by other code, which only a rehearsal reaches
        report = checkpoint.check(out, loader="transformers", rehearse=True)
        assert report.verdicts == {"transformers": "loads"}, report.findings

    reference = real_loads.write_reference(source, out, tmp_path / "plain")
    real_loads.assert_loads_like(kind, out, reference, generate=tiny.generates(kind))
    if kind.config_class in transformers.MODEL_MAPPING:
        real_loads.assert_loads_like(transformers.AutoModel, out, reference)
    if way == "default":
        reference = real_loads.write_reference(source, out, tmp_path / "exact", torch.float32)
        real_loads.assert_fp8kit_runs(kind, out, reference)
    shutil.rmtree(tmp_path)
