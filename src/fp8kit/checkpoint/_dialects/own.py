"""What `save` writes: any format and scheme, described in the file's metadata."""

import json
from collections.abc import Mapping
from typing import Any

from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, is_plain
from fp8kit.checkpoint._dialects.declaration import Declaration
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._files.folders import parse_object
from fp8kit.checkpoint._results import CheckpointError

METADATA_KEY = "fp8kit"
# A file gets the lowest version that holds it. Version 2 adds FP4's packing and scales, and version
# 3 formats without subnormals.
_VERSIONS = 1, 2, 3


def write(
    formats: Mapping[str, Format],
    schemes: Mapping[str, tuple[Scheme, str]],
    tensor_scales: Mapping[str, str],
) -> str:
    """The metadata for tensors that hold a format, some of them with a scheme and scales."""
    version = 1 if all(format.subnormals for format in formats.values()) else 3
    tensors: dict[str, dict[str, Any]] = {
        name: {"format": format.__getstate__()} for name, format in formats.items()
    }
    for name, (scheme, scale) in schemes.items():
        options = {key: getattr(scheme, key) for key in ("block", "scale_format", "scale_rule")}
        tensors[name] |= {"scheme": options, "scale": scale}
        if not is_plain(scheme) or scheme.scale_rule == "search":
            options |= {"tensor_scale": scheme.tensor_scale, "packed": scheme.packed}
            tensors[name]["tensor_scale"], version = tensor_scales.get(name), max(version, 2)
    return json.dumps({"version": version, "tensors": tensors})


def read(source: Source) -> Declaration | None:
    """What the metadata says, if there is any."""
    described = {
        p: found[METADATA_KEY] for p, found in source.shards.items() if METADATA_KEY in found
    }
    formats, schemes, tensor_scales = {}, {}, {}
    for path, text in described.items():
        stored = parse_object(text, f"the fp8kit metadata of {path}")
        if stored.get("version") not in _VERSIONS:
            raise CheckpointError(
                f"{path} has version {stored.get('version')!r} of fp8kit's metadata, and this "
                f"fp8kit reads up to version {_VERSIONS[-1]}: upgrade fp8kit"
            )
        try:
            for name, entry in stored["tensors"].items():
                formats[name] = format = Format(**entry["format"])
                if source.tensors[name].element not in (format, "uint8"):
                    raise ValueError(f"{name} does not hold {format}")
                if "scheme" in entry:
                    schemes[name] = Scheme(format, **entry["scheme"]), str(entry["scale"])
                    tensor_scales[name] = str(entry.get("tensor_scale") or "")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"the fp8kit metadata of {path} is damaged: {error!r}") from None
    return (
        Declaration(
            "fp8kit", loaders=(), schemes=schemes, formats=formats, tensor_scales=tensor_scales
        )
        if described
        else None
    )
