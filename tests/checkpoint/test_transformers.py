"""What is written loads in transformers with the right values, and what would not is refused."""

import pytest
import torch

from fp8kit import checkpoint

from support import models
from support.checkpoints import edit_config, write_llama
from support.needs import shared

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

CT = "compressed-tensors"
FORMS = [
    *((CT, scheme) for scheme in ("tensor", "channel", "block", "mxfp8")),
    *(("fp8", scheme) for scheme in ("tensor", "block", "mxfp8")),
]


def assert_misloads(folder):
    with pytest.raises((AssertionError, RuntimeError, ValueError)):
        models.assert_loads_exactly(folder)


@pytest.mark.parametrize(("dialect", "scheme"), FORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_scheme_and_dialect(tmp_path, dialect, scheme, dtype):
    source = write_llama(tmp_path / "source", dtype=dtype, shards=3)
    checkpoint.quantize(source, tmp_path / "out", dialect=dialect, scheme=scheme)
    codes = [f.code for f in checkpoint.check(tmp_path / "out", loader="transformers").findings]
    assert codes == []
    models.assert_loads_exactly(tmp_path / "out", dtype)
    if (dialect, scheme) == (CT, "mxfp8") and dtype != torch.bfloat16:
        edit_config(tmp_path / "out", dequantize=False)  # as other tools write it
        found = checkpoint.check(tmp_path / "out", loader="transformers").findings
        assert [finding.code for finding in found] == ["needs-bfloat16"]
        assert checkpoint.check(tmp_path / "out").verdicts["transformers"] == "fails"
        with pytest.raises(RuntimeError, match="same dtype"):
            models.assert_loads_exactly(tmp_path / "out", dtype)
        models.assert_loads_exactly(tmp_path / "out", torch.bfloat16)


@pytest.mark.parametrize("scheme", ["tensor", "channel", "block", "mxfp8"])
def test_weights_only_leaves_activations_alone(tmp_path, scheme):
    out = tmp_path / "out"
    checkpoint.quantize(write_llama(tmp_path / "source"), out, scheme=scheme, weights_only=True)
    models.assert_loads_exactly(out)
    assert torch.equal(models.logits(models.load(out)), models.logits(models.load(out, dense=True)))


@pytest.mark.parametrize(("dialect", "scheme"), FORMS)
def test_experts(tmp_path, dialect, scheme):
    source, options = shared("checkpoints/moe-bf16"), {"dialect": dialect, "scheme": scheme}
    if dialect == CT and scheme in ("block", "mxfp8"):
        with pytest.raises(checkpoint.CheckpointError, match=r"raises on experts(?s:.*)use `sch"):
            checkpoint.quantize(source, tmp_path, **options)
        checkpoint.quantize(source, tmp_path, force=True, **options)
        assert_misloads(tmp_path)
    else:
        assert len(checkpoint.quantize(source, tmp_path, **options).changed) == 4 + 4 * 3
        models.assert_loads_exactly(tmp_path)


@pytest.mark.parametrize("inner", [64, 80, 192, 576])
@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "block"},
        {"scheme": "block", "weights_only": True},
        {"scheme": "block", "dialect": "fp8"},
        {"scheme": "mxfp8"},
    ],
    ids=str,
)
def test_ragged_sizes_are_refused_exactly_where_they_misload(tmp_path, inner, options):
    source, out = write_llama(tmp_path / "source", layers=1, inner=inner), tmp_path / "out"
    try:
        checkpoint.quantize(source, out, **options)
    except checkpoint.CheckpointError as error:
        refusal = str(error)
    else:
        models.assert_loads_exactly(out)
        return
    assert "use `scheme='channel', dialect='compressed-tensors'`" in refusal
    assert not out.exists()
    checkpoint.quantize(source, out, force=True, **options)
    assert not checkpoint.check(out, loader="transformers").ok
    assert_misloads(out)


@pytest.mark.parametrize("dialect", [CT, "fp8"])
@pytest.mark.parametrize("skip", ["k_proj", "experts.2.up_proj", r"re:.*\.o_proj"])
def test_skipped_layers_load(tmp_path, dialect, skip):
    checkpoint.quantize(shared("checkpoints/moe-bf16"), tmp_path, dialect=dialect, skip=skip)
    models.assert_loads_exactly(tmp_path)
    assert checkpoint.check(tmp_path).findings == ()
