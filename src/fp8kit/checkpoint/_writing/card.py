"""The model card of a result: the source's, with a note on what was done."""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from fp8kit._version import __version__
from fp8kit.checkpoint._dialects.declaration import FP4_KINDS
from fp8kit.checkpoint._dialects.registry import CARD_TAGS, WRITERS
from fp8kit.checkpoint._files import Source, machine_paths
from fp8kit.checkpoint._writing.evidence import Evidence

_CAVEAT = "> The rest of this card is the source's, and its results were not measured again.\n"
_MERGED = "merged with an adapter"
_RESCALED = (
    "> Its tensors are **rescaled**: factors have moved between them. An adapter that was trained "
    "for the original model does not fit this one.\n"
)
_EARLIER_NOTE = re.compile(rf"(?m)^> This is .*, by fp8kit \S+\.\n(>.*\n)*?{re.escape(_CAVEAT)}\n*")
# Paths in a card that say nothing of its maker's machine: of examples, servers and the system.
_PUBLIC = re.compile(r"/(path/to|v\d+|api|dev|usr|etc|bin)/|\.\./")

# The tags that promise files for another runtime, and how the names of those files end.
_RUNTIMES = {
    **dict.fromkeys(("onnx", "onnxruntime", "transformers.js"), ".onnx"),
    **dict.fromkeys(("tf", "tensorflow", "keras"), ".h5"),
    **dict.fromkeys(("jax", "flax"), ".msgpack"),
    **dict.fromkeys(("gguf", "ggml"), ".gguf"),
    **dict.fromkeys(("tflite", "litert"), ".tflite"),
    "openvino": ".xml",
    "rust": ".ot",
    "coreml": ".mlmodel",
    "nemo": ".nemo",
    "tensorboard": ".tfevents",
}
_FORMAT_TAGS = re.compile(r"(mx|nv)?fp[48]([-_].*)?|float[48].*|e[2-5]m[1-3]\w*|w\d+a\d+|[48]-?bit")


def card_for(
    path: Path,
    source: Source,
    settings: dict[str, Any],
    carried: Collection[str],
    evidence: Evidence,
) -> bytes | Path:
    """The new card, or the path of one to copy. `carried` names the result's small files."""
    text = path.read_text("utf-8-sig", "surrogateescape")
    if "\0" in text:  # as in UTF-16, which a note in UTF-8 would garble
        return path
    found = re.match(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(\n|$)", text, re.DOTALL)
    front, body = (found[1] or "", text[found.end() :]) if found else ("", text)
    earlier = _EARLIER_NOTE.search(body)
    # A name on the Hub stands for all that was done to that model. "Described below" does not.
    past = earlier[0].partition("\n")[0] if earlier and not source.hub_name else ""
    body = _EARLIER_NOTE.sub("", body)
    paths = _local_paths(front, body, source)

    def is_true(tag: str) -> bool:
        return not any(path in tag for path in paths) and _holds(tag.lower(), settings, carried)

    front = _filtered(front, "tags", is_true)
    front = _filtered(front, "base_model", machine_paths.is_hub_name)
    is_quantized = settings["command"] != "dequantize"
    fields = {"base_model": source.hub_name} if source.hub_name else {}
    if "adapter" in settings or _MERGED in past:  # the Hub must not list it as the same model
        if source.hub_name or _items(front, "base_model"):
            fields["base_model_relation"] = "finetune"
    elif source.hub_name and is_quantized:
        fields["base_model_relation"] = "quantized"
    for key in [*fields, *(() if is_quantized else ("base_model_relation", "quantized_by"))]:
        front = _field(key).sub("", front)
    front += "".join(f"{key}: {json.dumps(value)}\n" for key, value in fields.items())

    is_rescaled = "rescaled" in settings or (earlier and _RESCALED in earlier[0])
    warning = f">\n{_RESCALED}" if is_rescaled else ""
    note = _headline(source, settings, past) + warning + evidence.quoted(source, settings)
    note += f"{_CAVEAT}\n"
    card = (f"---\n{front}---\n\n" if front else "") + note + body.lstrip("\n")
    for local in sorted(paths, key=len, reverse=True):
        card = card.replace(local, machine_paths.shortened(local))
    return card.encode("utf-8", "surrogateescape")


def has_note(path: Path) -> bool:
    """Whether a card says that it describes a result of fp8kit."""
    return path.is_file() and bool(_EARLIER_NOTE.search(path.read_text("utf-8", "replace")))


def _headline(source: Source, settings: dict[str, Any], past: str) -> str:
    """`past` is the headline that this one replaces, if what it says must not be lost."""
    kinds = settings.get("scheme", "").split("+")  # a mix has several
    done = {
        "quantize": "quantized to {format}, with {scheme} scales, in the {dialect} dialect",
        "convert": "converted to the {dialect} dialect, with the same values",
        "dequantize": "dequantized to {dtype}",
    }[settings["command"]].format(
        **settings | {"scheme": " and ".join(filter(None, [", ".join(kinds[:-1]), kinds[-1]]))},
        format=" and ".join(
            sorted({"FP4 (e2m1fn)" if k in FP4_KINDS else "FP8 (e4m3fn)" for k in kinds})
        ),
    )
    if parts := settings.get("parts"):
        each = (f"`{name}` ({x['scheme']}, {x['dialect']})" for name, x in parts.items())
        done = f"with these parts quantized: {', '.join(each)}"
    if settings.get("requantized"):
        done += ", from weights that were already quantized"
    if past and settings["command"] != "quantize":
        done = f"quantized, and then {done}"
    if "adapter" in settings or _MERGED in past:
        done = f"{_MERGED} and {done}"
    origin = f"`{source.hub_name}`" if source.hub_name else "the model described below"
    return f"> This is {origin}, {done}, by fp8kit {__version__}.\n"


def _local_paths(front: str, body: str, source: Source) -> set[str]:
    """The paths that are known to be a machine's. An example's, such as /v1/models, stay."""
    found = {path for _, path in machine_paths.paths_in(source.config)}
    found |= {*_items(front, "base_model"), str(source.folder)}
    for key in ("model-index", "datasets"):  # where a trainer writes its arguments
        found.update(machine_paths.paths_in_text("".join(_field(key).findall(front))))
    if not source.hub_name:
        found.update(p for p in machine_paths.paths_in_text(front + body) if not _PUBLIC.match(p))
    return set(filter(machine_paths.is_path, found))


def _holds(tag: str, settings: dict[str, Any], carried: Collection[str]) -> bool:
    """Whether a tag of the source is true of the result."""
    command, dialect, scheme = (settings.get(key) for key in ("command", "dialect", "scheme"))
    if tag in _RUNTIMES:
        return any(_RUNTIMES[tag] in name for name in carried)
    if re.fullmatch(CARD_TAGS, tag):
        return tag == dialect
    if _FORMAT_TAGS.fullmatch(tag):
        if command == "convert":  # which keeps the format, unless it expands FP4 to FP8 blocks
            holds_fp4 = any(kind in FP4_KINDS for kind in WRITERS[settings["dialect"]].kinds)
            return holds_fp4 or "4" not in tag
        kinds = str(scheme).split("+")
        widths = ("fp4" if kind in FP4_KINDS else "fp8" for kind in kinds)
        return command == "quantize" and tag in (*kinds, *widths)
    return command != "dequantize" or tag not in ("quantized", "quantization")


def _field(key: str) -> re.Pattern[str]:
    """Matches a field of the front matter, with the indented or listed lines after it."""
    return re.compile(rf"(?m)^{key} *:.*\n(?:[ \t#-].*\n|\n)*")


def _items(front: str, key: str) -> list[str]:
    """The strings in a field that holds one string, or a list of them."""
    value = re.sub(r"(?m)(^|\s)#.*", "", "".join(_field(key).findall(front)).partition(":")[2])
    is_inline = value.lstrip().startswith("[")
    items = re.split(r"[][,]" if is_inline else r"(?m)^\s*-\s", value)
    return [item.strip().strip("'\"") for item in items if item.strip()]


def _filtered(front: str, key: str, keeps: Callable[[str], bool]) -> str:
    """The front matter without some items of a field. The other fields keep their text."""
    items = _items(front, key)
    if (kept := list(filter(keeps, items))) == items:
        return front
    text = f"{key}: {json.dumps(kept, ensure_ascii=False)}\n" if kept else ""
    return _field(key).sub(lambda _: text, front)
