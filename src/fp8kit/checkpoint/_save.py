"""`save`: arrays and `ScaledArray`s to one safetensors file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fp8kit._backends.libraries import adopt
from fp8kit._backends.packing import unpack
from fp8kit._backends.protocol import Operand
from fp8kit._ops.scaled_array import ScaledArray, array_names, require_scaled
from fp8kit._spec.format import Format
from fp8kit._spec.geometry import packed_axis
from fp8kit._spec.scheme import scale_type
from fp8kit.checkpoint._dialects import own
from fp8kit.checkpoint._files import FileTensor, PathLike, RawArray, expanded, planned, tiles
from fp8kit.checkpoint._files.durable import replacing, write_at
from fp8kit.checkpoint._files.safetensors import lay_out


def save(path: PathLike, tensors: Mapping[str, Any]) -> None:
    """Write arrays and `ScaledArray`s of any format and scheme, so that `open` gives them back.

    The file is ordinary safetensors, and replaces `path` in one step. The scale of `name` is stored
    as `name_scale`, a format that safetensors lacks as `U8` codes, and the schemes as versioned
    metadata. Only fp8kit reads that: `convert` turns such a file into a loader's dialect.

    Args:
        path: The file to write.
        tensors: NumPy, torch or JAX arrays on the CPU, in any layout, and `ScaledArray`s of them.

    >>> import tempfile, fp8kit, fp8kit.checkpoint as checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/a.safetensors", {"w": fp8kit.quantize([[1.0, 2.0]], "mxfp8"), "b": [3]})
    ...     list(checkpoint.open(f"{folder}/a.safetensors"))
    ['b', 'w']
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to arrays; got {type(tensors).__name__}")
    stored: dict[str, FileTensor] = {}
    formats, schemes, tensor_scales = {}, {}, {}

    def unused(name: str) -> str:
        while name in tensors or name in stored:
            name += "_"
        return name

    # Each value is looked up twice and never kept, so that a lazy mapping is not loaded whole.
    for name in tensors:
        if not isinstance(name, str) or name == "__metadata__":
            raise TypeError(f"a tensor's name must be a string other than __metadata__: {name!r}")
        value = tensors[name]
        (array, element, _), *scale = _parts(name, value)
        if isinstance(value, ScaledArray):
            element, scale_name = value.scheme.format, unused(f"{name}_scale")
            schemes[name] = value.scheme, scale_name
            shape = tuple(scale[0].array.shape)
            stored[scale_name] = planned(scale_name, scale_type(value.scheme).element, shape)
            if value.scheme.tensor_scale:
                whole = tensor_scales[name] = unused(f"{name}_tensor_scale")
                stored[whole] = planned(whole, "float32", ())
        if isinstance(element, Format):
            formats[name] = element
        stored[name] = planned(name, element, tuple(array.shape))

    metadata = {"format": "pt", own.METADATA_KEY: own.write(formats, schemes, tensor_scales)}
    header, starts = lay_out(stored.values(), metadata)
    target = expanded(path).absolute()
    with replacing(target, target.parent) as descriptor:
        write_at(descriptor, np.frombuffer(header, np.uint8), 0)
        for name in tensors:
            names: tuple[str, ...] = (name, schemes[name][1]) if name in schemes else (name,)
            names += (tensor_scales[name],) if name in tensor_scales else ()
            for part, (array, _, library) in zip(names, _parts(name, tensors[name]), strict=True):
                _write_array(descriptor, library.host(array), starts[part])


def _parts(name: str, value: Any) -> list[Operand]:
    arrays: tuple[Any, ...] = (value,)
    if isinstance(value, ScaledArray):
        require_scaled(value)
        arrays = tuple(getattr(value, each) for each in array_names(value.scheme))
    try:
        parts = [adopt(array) for array in arrays]
    except (TypeError, ValueError) as error:
        raise TypeError(f"cannot save {name}: {error}") from None
    if (device := parts[0].library.device(parts[0].array)) != "cpu":
        raise ValueError(f"cannot save {name} from {device}: move it to the CPU")
    if (
        isinstance(value, ScaledArray)
        and value.scheme.packed
        and (axis := packed_axis(value.scheme)) != -1
    ):
        # Files pack along the last axis alone.
        parts[0] = adopt(unpack(parts[0].library.host(parts[0].array), axis))
    return parts


def _write_array(descriptor: int, array: RawArray, position: int) -> None:
    """Write an array in C order and little-endian, with a bounded copy for any other layout."""
    words = array.view(f"{'>' if array.dtype.byteorder == '>' else '<'}u{array.itemsize}")
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    little = np.dtype(f"<u{array.itemsize}")
    chunks: Any = np.nditer(words, flags, op_dtypes=[little], order="C", buffersize=tiles.USUAL)
    for chunk in chunks:
        write_at(descriptor, np.ascontiguousarray(chunk), position)
        position += chunk.nbytes
