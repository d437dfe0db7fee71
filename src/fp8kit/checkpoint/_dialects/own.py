"""What `save` writes: any format and scheme, described in the file's metadata."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint._dialects.declaration import Declaration
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._files.folders import parse_object
from fp8kit.checkpoint._results import CheckpointError

METADATA_KEY = "fp8kit"
_VERSION = 1


def write(formats: Mapping[str, Format], schemes: Mapping[str, tuple[Scheme, str]]) -> str:
    """The metadata for tensors that hold a format, some of them with a scheme and a scale."""
    tensors: dict[str, dict[str, Any]] = {
        name: {"format": dataclasses.asdict(format)} for name, format in formats.items()
    }
    for name, (scheme, scale) in schemes.items():
        options = {key: getattr(scheme, key) for key in ("block", "scale_format", "scale_rule")}
        tensors[name] |= {"scheme": options, "scale": scale}
    return json.dumps({"version": _VERSION, "tensors": tensors})


def read(source: Source) -> Declaration | None:
    """What the metadata says, if there is any."""
    described = {
        p: found[METADATA_KEY] for p, found in source.shards.items() if METADATA_KEY in found
    }
    formats, schemes = {}, {}
    for path, text in described.items():
        stored = parse_object(text, f"the fp8kit metadata of {path}")
        if stored.get("version") != _VERSION:
            raise CheckpointError(
                f"{path} has version {stored.get('version')!r} of fp8kit's metadata, and this "
                f"fp8kit reads version {_VERSION}: upgrade fp8kit"
            )
        try:
            for name, entry in stored["tensors"].items():
                formats[name] = format = Format(**entry["format"])
                if source.tensors[name].element not in (format, "uint8"):
                    raise ValueError(f"{name} does not hold {format}")
                if "scheme" in entry:
                    schemes[name] = Scheme(format, **entry["scheme"]), str(entry["scale"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"the fp8kit metadata of {path} is damaged: {error!r}") from None
    return (
        Declaration("fp8kit", loaders=(), schemes=schemes, formats=formats) if described else None
    )
