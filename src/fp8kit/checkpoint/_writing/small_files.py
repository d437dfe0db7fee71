"""The files of a result besides its weights: copied, rewritten, or named in a warning."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from fp8kit._version import __version__
from fp8kit.checkpoint._dialects.declaration import FP4_KINDS
from fp8kit.checkpoint._files import Source, companions, folders
from fp8kit.checkpoint._files.source import unquantized
from fp8kit.checkpoint._results import Finding


class SmallFiles(NamedTuple):
    """Each file is its content, or the path to copy."""

    files: dict[str, bytes | Path]
    warnings: list[Finding]


def json_text(content: dict[str, Any]) -> bytes:
    """A config or an index, as it is stored."""
    return f"{json.dumps(content, indent=2)}\n".encode()


def small_files(source: Source, settings: dict[str, Any], one_file: bool) -> SmallFiles:
    """What goes along from the source's folder, apart from its own config."""
    if not (folder := source.folder):
        return SmallFiles({}, [])
    names, weights = [*companions.names_in(folder), *source.on_hub], [p.name for p in source.shards]
    carried, left_out = companions.sort(folder, names, [*weights, source.config_name])
    files: dict[str, bytes | Path] = {}
    for name in carried:
        path, holds_weights = folder / name, name.endswith(folders.ANY_WEIGHTS)
        needed = holds_weights or companions.is_setting(name) or name.endswith(".py")
        if one_file:
            left_out |= {name: "weights that one file cannot hold"} if holds_weights else {}
        elif not (needed or path.is_file()):
            left_out[name] = "a broken link, or no regular file"
        elif name == companions.CARD:
            files[name] = _card(path, source, settings)
        elif name in (folders.CONFIG, folders.MISTRAL_CONFIG):  # that of the model's other form
            config = folders.read_object(path) or {}
            files[name] = (
                path if (plain := unquantized(config, name)) == config else json_text(plain)
            )
        else:
            files[name] = folders.require_file(path)
    remedy = "Copy it into the result if the model needs it"
    warnings = [
        Finding("left-out", name, f"it is not in the result: {what}", remedy, "warning")
        for name, what in left_out.items()
    ]
    if source.hub_name and not source.on_hub:
        cause = "the Hub could not be reached, so only the files in its cache are in the result"
        remedy = "See that the tokenizer is among them, or run again online"
        warnings.append(Finding("left-out", source.hub_name, cause, remedy, "warning"))
    return SmallFiles(files, warnings)


def _card(path: Path, source: Source, settings: dict[str, Any]) -> bytes | Path:
    """The model card, with a note on what was done, and the source as its `base_model`."""
    text = path.read_text("utf-8-sig", "surrogateescape")
    if "\0" in text:  # as in UTF-16, which a note in UTF-8 would garble
        return path
    found = re.match(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(\n|$)", text, re.DOTALL)
    front, body = (found[1] or "", text[found.end() :]) if found else ("", text)
    is_fp8 = settings["command"] != "dequantize"
    fields = {"base_model": source.hub_name} if source.hub_name else {}
    fields |= {"base_model_relation": "quantized"} if source.hub_name and is_fp8 else {}
    # The other fields keep their text. A field's value is the indented or listed lines after it.
    stale = "|".join(fields.keys() | (() if is_fp8 else {"base_model_relation"})) or "(?!)"
    front = re.sub(rf"(?m)^({stale}) *:.*\n([ \t#-].*\n|\n)*", "", front)
    front += "".join(f"{key}: {json.dumps(value)}\n" for key, value in fields.items())

    done = {
        "quantize": "quantized to {format}, with {scheme} scales, in the {dialect} dialect",
        "convert": "converted to the {dialect} dialect, with the same values",
        "dequantize": "dequantized to {dtype}",
    }[settings["command"]].format(
        **settings, format="FP4 (e2m1fn)" if settings.get("scheme") in FP4_KINDS else "FP8 (e4m3fn)"
    )
    origin = f"`{source.hub_name}`" if source.hub_name else "the model described below"
    note = (
        f"> This is {origin}, {done}, by fp8kit {__version__}.\n"
        "> The rest of this card is the source's, and its results were not measured again.\n\n"
    )
    card = (f"---\n{front}---\n\n" if front else "") + note + body.lstrip("\n")
    return card.encode("utf-8", "surrogateescape")
