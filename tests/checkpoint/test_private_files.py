"""People upload results, so a result has no private file, and no path of its maker's machine."""

import json

import huggingface_hub
import pytest
import safetensors
import torch
from safetensors.torch import save_file

from fp8kit import checkpoint

from support.checkpoints import config_of, files_in, tensors_in, tensors_warned_of, write_llama

MODEL = {"config.json", "model.safetensors"}
PRIVATE = ["hf_token.txt", "credentials.json", "id_rsa", "train.jsonl", "train.py", ".env"]
PRIVATE += ["data/train.json", "data/more/a.txt", "data/.key", "wandb/files/config.json"]
PRIVATE += ["license_key.txt", "LICENSE_KEY", "word2vec.model", "page.jinja", "scan.png"]
PRIVATE += ["train_config.json", "__init__.py", "checkpoint-5/tokenizer.json"]


@pytest.fixture
def source(tmp_path):
    return add(write_llama(tmp_path / "source", layers=1), dict.fromkeys(PRIVATE, "{}"))


def add(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def copied(source, **options):
    out = checkpoint.quantize(source, source.with_name("out"), **options).out
    return files_in(out).keys() - MODEL


def test_only_what_loaders_and_the_card_need_is_copied(source):
    needed = {
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["org/name--words.Words", None]}},
        "words.py": 'VOCAB_FILES_NAMES = {"vocab_file": "ice.model"}\nopen("train.jsonl")',
        "modeling.py": "from .ops.kernel import run\nfrom . import layers",
        "ops/kernel.py": "from ..modeling import Model\nfrom ...outside import secret",
        "modules.json": [{"path": "1_Pooling", "type": "pooling.Pooling"}],
        "README.md": '![a](./assets/a%20b.png) <img src="logo.svg"> ![](https://x.org/scan.png)',
    }
    plain = ["ice.model", "layers.py", "ops/__init__.py", "pooling.py", "1_Pooling/config.json"]
    plain += ["assets/a b.png", "logo.svg", "LICENSE-MODEL", "Notice.txt", "USE_POLICY.md"]
    plain += ["qformer_tokenizer/vocab.txt", "sentencepiece.bpe.model", "qwen.tiktoken"]
    needed |= dict.fromkeys([*plain, "custom_generate/generate.py", "chat_template.jinja"], "{}")
    config = config_of(source) | {"auto_map": {"AutoModel": "modeling.Model"}}
    add(source, needed | {"config.json": config, "1_Pooling/notes.txt": "", "../outside.py": ""})
    assert copied(source) == needed.keys()


@pytest.mark.parametrize(
    ("copy", "wanted"),
    [
        ("*.jsonl", {"train.jsonl"}),
        (["./data/", ".env"], {"data/train.json", "data/more/a.txt", ".env"}),
        ("**/train.json", {"data/train.json"}),
        ("*env", None),
        ("model.safetensors", None),
    ],
)
def test_copy_takes_globs(source, copy, wanted):
    if wanted:
        assert copied(source, copy=copy) == wanted
    else:
        with pytest.raises(checkpoint.CheckpointError, match="matches no file"):
            copied(source, copy=copy)


def test_convert_and_dequantize_take_copy(source, tmp_path):
    first = checkpoint.quantize(source, tmp_path / "a", copy="train.*").out
    second = checkpoint.convert(first, tmp_path / "b", dialect="compressed-tensors", copy="*.py")
    third = checkpoint.dequantize(first, tmp_path / "c", copy="*.jsonl")
    assert [files_in(x.out).keys() - MODEL for x in (second, third)] == [
        {"train.py"},
        {"train.jsonl"},
    ]
    with pytest.raises(ValueError, match="relative to the model's folder"):
        copied(source, copy="../a/*")
    with pytest.raises(checkpoint.CheckpointError, match="both a model's folder"):
        checkpoint.quantize(source, tmp_path / "one.safetensors", copy="*.py")


def test_a_link_that_leaves_the_folder_is_followed_only_by_name(source, tmp_path):
    far = add(tmp_path / "far", {"secret.json": "{}", "words.json": "{}"})
    (source / "linked").symlink_to(far)
    (source / "loop").symlink_to(".")
    (source / "LICENSE").symlink_to(far / "secret.json")
    (source / "vocab.json").symlink_to("data/train.json")
    summary = checkpoint.quantize(source, tmp_path / "a", copy="**/*.json")
    assert {"linked/", "LICENSE"} <= tensors_warned_of(summary, "left-out")
    assert not {"linked/secret.json", "LICENSE"} & files_in(summary.out).keys()

    (source / "tokenizer.json").symlink_to(far / "words.json")
    with pytest.raises(checkpoint.CheckpointError, match=r"pass `copy='tokenizer\.json'`"):
        copied(source)
    wanted = {"tokenizer.json", "linked/words.json"}
    assert copied(source, copy=list(wanted)) == wanted | {"vocab.json"}


def test_no_path_of_the_machine_is_saved(source, tmp_path):
    run = "/scratch/ada/runs/7"
    own = {"id2label": {"0": "/music/genre"}, "stop": "/think", "url": "https://x.org/a/b"}
    config = config_of(source) | own
    paths = {
        "_name_or_path": run,
        "tower": "/scratch/ada/clip-large",
        "audio": {"_name_or_path": "/scratch/ada/hub/models--org--ears/snapshots/abc123"},
        "teacher": {"_name_or_path": "runs/ada/3", "sizes": [1]},
    }
    tokenizer = {"name_or_path": run, "vocab_file": "C:\\ada\\v.txt", "eos_token": "/a/b"}
    card = f"---\nbase_model: {run}\nmodel-index:\n- name: /scratch/ada/out\n---\n"
    card += f"Tuned from [{run}](https://huggingface.co/{run}) on /home/ada/a.csv. GET /v1/models\n"
    add(source, {"config.json": config | paths, "tokenizer_config.json": tokenizer})
    add(source, {"README.md": card, "config_sentence_transformers.json": {"cache_dir": "~/ada"}})
    metadata = {"base": run, "sets": json.dumps({run: 1}), "thumbnail": "data:x;base64,/9j/4A"}
    save_file(tensors_in(source), source / "model.safetensors", metadata)

    summary = checkpoint.quantize(source, out := tmp_path / "out")
    with safetensors.safe_open(out / "model.safetensors", "pt") as file:
        assert file.metadata() == metadata | {"format": "pt", "base": "7", "sets": '{"7": 1}'}
    small = {n: x for n, x in files_in(out).items() if n != "model.safetensors"}
    assert not [name for name, content in small.items() if b"ada" in content]
    kept = {"tower": "clip-large", "audio": {"_name_or_path": "org/ears"}}
    assert config_of(out).items() > (config | kept | {"teacher": {"sizes": [1]}}).items()
    assert json.loads(small["tokenizer_config.json"]) == {"eos_token": "/a/b"}
    assert b"GET /v1/models" in small["README.md"]
    assert b"base_model" not in small["README.md"]
    shortened = sorted(tensors_warned_of(summary, "path-shortened"))
    assert shortened == ["tower in config.json"]


@pytest.mark.parametrize("tags", [" [chat, onnx, 'TF', fp8]", "\n  - chat\n  - onnx\n  - fp8 # a"])
def test_a_card_has_one_note_and_only_true_tags(source, tmp_path, tags):
    add(source, {"README.md": f"---\ntags:{tags}\nlicense: mit\n---\n# Model\n"})
    first = checkpoint.quantize(source, tmp_path / "a").out
    second = checkpoint.dequantize(first, tmp_path / "b").out
    third = checkpoint.quantize(second, tmp_path / "c", scheme="nvfp4").out
    cards = [huggingface_hub.ModelCard.load(out / "README.md") for out in (first, second, third)]
    assert [card.data.tags for card in cards] == [["chat", "fp8"], ["chat"], ["chat"]]
    assert [card.text.count("> This is") for card in cards] == [1, 1, 1]
    assert "quantized to FP4" in cards[2].text
    assert cards[2].text.endswith("again.\n\n# Model\n")
    assert cards[2].data.license == "mit"


def test_paths_outside_a_home_folder_and_inside_text_are_shortened(tmp_path):
    source = write_llama(tmp_path / "in", layers=1)
    settings = {"cmd": "train --data /mnt/ada/a.json", "labels": "/home/ada/labels.txt"}
    (source / "config.json").write_text(json.dumps(config_of(source) | settings))
    (source / "README.md").write_text("path: /workspace/ada/b.jsonl\nSee /path/to/model\n")
    out = checkpoint.quantize(source, tmp_path / "out").out
    assert config_of(out).items() >= {"cmd": "train --data a.json", "labels": "labels.txt"}.items()
    assert (out / "README.md").read_text().endswith("path: b.jsonl\nSee /path/to/model\n")


def test_overwriting_leaves_no_false_card_and_names_an_earlier_copy(tmp_path):
    source, out = write_llama(tmp_path / "in", layers=1), tmp_path / "out"
    add(source, {"README.md": "# Old", "notes.txt": "private"})
    checkpoint.quantize(source, out, scheme="nvfp4", copy="notes.txt")
    (source / "README.md").unlink()
    summary = checkpoint.quantize(source, out, overwrite=True)
    assert not (out / "README.md").exists()
    assert tensors_warned_of(summary, "left-over") == {"notes.txt"}


@pytest.mark.parametrize(
    "path",
    [r"\\my-nas\bob\a.ckpt", r"\\?\C:\Users\bob\a.ckpt", r"C:\Users\Bob Smith\my work\a.ckpt"],
)
def test_paths_of_windows_leave_the_metadata(tmp_path, path):
    source, out = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    save_file({"fc.weight": torch.ones(4, 8)}, source, {"note": f"merged from {path} today"})
    checkpoint.quantize(source, out)
    assert b'"merged from a.ckpt today"' in out.read_bytes()
