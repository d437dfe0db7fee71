"""`quantize` and `check` on a whole pipeline of diffusers."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from fp8kit import checkpoint
from fp8kit.checkpoint._planning import pipeline as planning
from fp8kit.checkpoint._writing import destination, shards

from support import hub
from support.checkpoints import bytes_in, config_of, files_in, tensors_in
from support.commands import process
from support.pipelines import generate, write_pipeline

VAE = "vae/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = write_pipeline(tmp_path_factory.mktemp("pipeline"))
    (folder / "README.md").write_text("# Model\n")
    return folder


@pytest.fixture(scope="module")
def wanted(original, tmp_path_factory):
    return files_in(checkpoint.quantize(original, tmp_path_factory.mktemp("wanted")).out)


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def parts_changed(summary):
    return {name.partition(".")[0] for name in summary.changed}


def stop_at(patch, owner, name, when=lambda *arguments: True):
    usual = getattr(owner, name)

    def stopping(*arguments):
        if when(*arguments):
            raise KeyboardInterrupt
        return usual(*arguments)

    patch.setattr(owner, name, stopping)


def test_the_result_generates(source, out, monkeypatch):
    monkeypatch.setattr(planning, "LARGE", 14_000)  # between the two text encoders
    summary = checkpoint.quantize(source, out)
    assert parts_changed(summary) == {"transformer", "text_encoder_2"}
    assert summary.errors.keys() == set(summary.changed)
    assert (summary.dialect, summary.warnings) == ("torchao", ())
    assert files_in(out).keys() == files_in(source).keys()
    assert all(bytes_in(out / part) == bytes_in(source / part) for part in ("vae", "text_encoder"))
    assert config_of(out / "text_encoder_2")["quantization_config"]["dequantize"]
    report = checkpoint.check(out)
    assert (report.dialect, report.verdicts) == ("torchao", {"diffusers": "loads"})

    pipeline, found = generate(out, dtype=torch.bfloat16)
    layer = pipeline.transformer.transformer_blocks[0].attn.to_q
    assert layer.weight.qdata.dtype == torch.float8_e4m3fn
    for part in parts_changed(summary):
        checkpoint.dequantize(out, source / part, subfolder=part, overwrite=True)
    same, other = (generate(source, x, dtype=torch.bfloat16)[1] for x in ("a red cat", "blue"))
    assert (found - same).norm() < 0.2 * (other - same).norm()


def test_patterns_name_parts_and_layers(source, out):
    def plan(**options):
        return checkpoint.quantize(source, out, dry_run=True, **options)

    assert parts_changed(plan()) == {"transformer"}
    assert parts_changed(plan(skip="transformer", include="text_encoder")) == {"text_encoder"}
    changed = plan(skip=["to_k", "transformer.single_*"], include="x_embedder").changed
    assert "transformer.x_embedder.weight" in changed
    assert not any("to_k" in name or "single" in name for name in changed)
    mixed = plan(scheme={"transformer.*.attn": "tensor"}, include="transformer.x_embedder").schemes
    assert mixed["transformer.x_embedder.weight"] == "channel"
    assert mixed["transformer.transformer_blocks.0.attn.to_q.weight"] == "tensor"
    for options, message in [
        ({"include": "absent"}, "matches no matrix"),
        ({"skip": "absent"}, "matches no part or tensor"),
        ({"skip": "transformer"}, "nothing to quantize"),
        ({"adapter": source}, "is for one model"),
        ({"scheme": "nvfp4"}, "torchao dialect has no nvfp4"),
    ]:
        with pytest.raises(checkpoint.CheckpointError, match=message):
            plan(**options)
    assert not out.exists()


def test_an_encoder_that_is_not_known_to_load_is_copied(source, out, monkeypatch):
    monkeypatch.setattr(planning, "LARGE", 14_000)
    config = config_of(source / "text_encoder_2") | {"model_type": "new", "architectures": None}
    (source / "text_encoder_2/config.json").write_text(json.dumps(config))
    summary = checkpoint.quantize(source, out)
    assert [(f.code, f.tensor) for f in summary.warnings] == [
        ("part-copied", "text_encoder_2"),
        ("unverified", "text_encoder_2.config.json"),
    ]
    assert checkpoint.check(out).verdicts == {"diffusers": "unverified"}
    assert parts_changed(summary) == {"transformer"}


def test_no_stray_file_or_path_goes_along(source, out, wanted):
    for name in ("notes.txt", "vae/notes.txt", "vae/.env", "runs/a", "flux.safetensors"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("private")
    shutil.copy(source / VAE, source / VAE.replace(".safe", ".fp16.safe"))
    for name in ("model_index.json", "vae/config.json", "scheduler/scheduler_config.json"):
        config = json.loads((source / name).read_text()) | {"_name_or_path": "/home/private/a"}
        (source / name).write_text(json.dumps(config))
    (left_out,) = checkpoint.quantize(source, out).warnings
    assert {left_out.tensor, *left_out.others} == {"flux.safetensors", "notes.txt", "vae/notes.txt"}
    assert files_in(out).keys() == wanted.keys()
    assert not any(b"private" in content for content in files_in(out).values())
    checkpoint.quantize(source, out, copy="vae/*.txt", overwrite=True)
    assert files_in(out).keys() - wanted.keys() == {"vae/notes.txt"}


@pytest.mark.parametrize("name", ["vae", "tokenizer", "tokenizer/tokenizer.json"])
def test_a_link_out_of_the_source_is_followed_only_if_named(source, tmp_path, out, wanted, name):
    (source / name).symlink_to((source / name).rename(tmp_path / "elsewhere"))
    with pytest.raises(checkpoint.CheckpointError, match="link to another place"):
        checkpoint.quantize(source, out)
    checkpoint.quantize(source, out, copy=name)
    assert files_in(out) == wanted


@pytest.mark.parametrize(("part", "message"), [("../vae", "no folder's name"), ("b", "is missing")])
def test_a_bad_index_is_refused(source, out, part, message):
    (source / "model_index.json").write_text(json.dumps({part: ["diffusers", "AutoencoderKL"]}))
    with pytest.raises(checkpoint.CheckpointError, match=message):
        checkpoint.quantize(source, out)


def test_the_source_is_never_the_result(source):
    before = files_in(source)
    for out in (source, source / "transformer", source / "tokenizer"):
        with pytest.raises(checkpoint.CheckpointError, match="would change the source"):
            checkpoint.quantize(source, out, overwrite=True)
    for out, message in (source / "vae", "change the source"), (source, "holds a pipeline"):
        with pytest.raises(checkpoint.CheckpointError, match=message):
            checkpoint.quantize(source, out, subfolder="transformer", overwrite=True)
    assert files_in(source) == before


@pytest.mark.parametrize(
    "lost", ["text_encoder_2/encoder.block.1.", "vae/*", "vae/config.json", "scheduler/*"]
)
def test_an_incomplete_part_fails_and_is_refused(source, out, lost):
    if lost.endswith("."):
        part, _, start = lost.partition("/")
        kept = {n: x.clone() for n, x in tensors_in(source / part).items() if start not in n}
        save_file(kept, source / part / "model.safetensors", {"format": "pt"})
    for path in source.glob(lost):
        path.unlink()
    shutil.copy(source / "text_encoder/model.safetensors", source / "single.safetensors")
    assert checkpoint.check(source).verdicts == {"diffusers": "fails"}
    with pytest.raises(checkpoint.CheckpointError, match=lost.partition("/")[0]):
        checkpoint.quantize(source, out)


def test_an_encoder_with_the_names_of_published_ones_loads(source, out):
    tensors = tensors_in(part := source / "text_encoder")
    old = {f"text_model.{name.removeprefix('text_model.')}": x for name, x in tensors.items()}
    old["text_model.embeddings.position_ids"] = torch.arange(77)[None]
    save_file({n: x.clone() for n, x in old.items()}, part / "model.safetensors", {"format": "pt"})
    assert checkpoint.quantize(source, out).warnings == ()
    assert checkpoint.check(out).verdicts == {"diffusers": "loads"}


def test_one_of_several_variants_is_taken(source, out, wanted):
    part = source / "text_encoder"
    (part / "model.safetensors").rename(part / "model.fp16.safetensors")
    save_file({"other": torch.ones(1)}, part / "model.bf16.safetensors")
    assert checkpoint.check(source).verdicts == {"diffusers": "unverified"}
    assert files_in(checkpoint.quantize(source, out).out) == wanted


def test_every_net_of_a_multi_controlnet_is_kept(source, out):
    index = json.loads((source / "model_index.json").read_text())
    index["controlnet"] = ["diffusers", "MultiControlNetModel"]
    (source / "model_index.json").write_text(json.dumps(index))
    for name in "controlnet", "controlnet_1":
        shutil.copytree(source / "vae", source / name)
    assert checkpoint.quantize(source, out).warnings == ()
    assert bytes_in(out / "controlnet_1") == bytes_in(source / "vae")


def test_a_run_resumes(source, out, wanted, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at(patch, shards, "write", lambda shard, *rest: shard.name == VAE)
        with pytest.raises(KeyboardInterrupt):
            checkpoint.quantize(source, out)
    assert not list(out.rglob("*config.json"))
    assert "unfinished" in checkpoint.check(out).findings[0].cause
    with pytest.raises(checkpoint.CheckpointError, match="other settings"):
        checkpoint.quantize(source, out, scheme="tensor")
    assert 0 < checkpoint.quantize(source, out).resumed < 4
    assert files_in(out) == wanted
    assert checkpoint.quantize(source, out).resumed == 4


@pytest.mark.parametrize("step", ["finish", "_remove_old_model", "_remove_staging"])
def test_overwriting_loses_nothing(source, tmp_path, out, wanted, monkeypatch, step):
    write_pipeline(out, max_shard_size="60KB")
    index = json.loads((out / "model_index.json").read_text())
    (out / "model_index.json").write_text(json.dumps(index | {"unet": ["diffusers", "UNet"]}))
    shutil.copytree(out / "vae", out / "unet")
    (out / "tokenizer").rename(tmp_path / "shared")
    (out / "tokenizer").symlink_to(tmp_path / "shared")
    (out / "vae/mine.txt").write_text("mine")
    old, shared = files_in(out), files_in(tmp_path / "shared")
    with pytest.raises(checkpoint.CheckpointError, match="already holds"):
        checkpoint.quantize(source, out)
    with monkeypatch.context() as patch:
        stop_at(patch, destination.Destination, step)
        with pytest.raises(KeyboardInterrupt):
            checkpoint.quantize(source, out, overwrite=True)
    assert (wanted if step == "_remove_staging" else old).items() <= files_in(out).items()
    checkpoint.quantize(source, out, overwrite=True)
    assert files_in(out) == wanted | {"vae/mine.txt": b"mine"}
    assert files_in(tmp_path / "shared") == shared


def test_nan_in_a_copied_part_leaves_nothing(source, out):
    tensors = {name: x * torch.nan for name, x in tensors_in(source / "vae").items()}
    save_file(tensors, source / VAE)
    with pytest.raises(checkpoint.CheckpointError, match=r"vae\..* holds NaN"):
        checkpoint.quantize(source, out)
    assert not out.exists()
    assert checkpoint.check(source).verdicts == {"diffusers": "fails"}


def test_only_what_is_needed_is_downloaded(original, tmp_path, out, wanted):
    files = files_in(original)
    unused = {
        "flux.safetensors": b"1",
        VAE.replace(".safe", ".fp16.safe"): b"2",
        "vae/a.onnx": b"3",
    }
    with hub.serving({"org/flux": {"main": files | unused}}) as (address, fetched):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        environment |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "cache")}
        assert process("quantize", "org/flux", out, env=environment).returncode == 0
    assert fetched
    assert unused.keys().isdisjoint(fetched)
    assert files_in(out) | {"README.md": b""} == wanted | {"README.md": b""}
    assert 'base_model: "org/flux"' in (out / "README.md").read_text()
