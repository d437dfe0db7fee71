"""Runs transformers' own loading code on a checkpoint's headers. Importing this imports torch."""

import contextlib
import io
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from fp8kit.checkpoint._checks.loaders.loader import Loader
from fp8kit.checkpoint._checks.loaders.transformers_hook import OF_ACTIVATIONS
from fp8kit.checkpoint._dialects.parse import ParsedCheckpoint
from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model import survey
from fp8kit.checkpoint._model.missing import may_be_absent
from fp8kit.checkpoint._results import Finding

_COMPLAINTS = {
    "missing_keys": "finds no tensor for this, and leaves it at random",
    "unexpected_keys": "has no place for this, and drops it",
    "mismatched_keys": "expects another shape of this",
}
# Older versions may load a quantized model without comparing shapes, and raise only when it runs.
_COMPARES_SHAPES = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)


class _Outcome(NamedTuple):
    """What each tensor is faulted for, or the error that ended the loading."""

    complaints: dict[str, str]
    error: str | None = None


def rehearse(parsed: ParsedCheckpoint, loader: Loader) -> Iterator[Finding]:
    """What goes wrong on loading. The unquantized model shows how much is the quantization's."""
    source = parsed.source
    outcomes = {"": _load(source, parsed.stored, source.config or {})}
    if parsed.support.transformers.has_gpu_path:  # each path has faults that the other hides
        with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
            outcomes["on a GPU "] = _load(source, parsed.stored, source.config or {})
    if _COMPARES_SHAPES and not any(map(any, outcomes.values())):
        return
    plain, weights = _load_unquantized(parsed), parsed.layers.keys()
    version = transformers.__version__
    yield from _own_flaws(source, plain, outcomes[""], loader)
    if plain.error or not plain.complaints.keys().isdisjoint(weights):
        why = plain.error or f"it has no place for {min(plain.complaints.keys() & weights)}"
        if all(outcome.error or outcome.complaints for outcome in outcomes.values()):
            cause = f"transformers {version} cannot load this model even unquantized ({why})"
            yield loader.doubt("config.json", cause, "Make sure that the original model loads")
            return
    remedy = "Keep the layer as it is with `skip`, or use another dialect"
    reported = set(plain.complaints)
    for where, (complaints, error) in outcomes.items():
        if error:
            yield loader.fault(
                "config.json", "rehearsal", f"{version} {where}raises {error}", remedy
            )
        for name in sorted(complaints.keys() - reported):
            yield loader.fault(name, "rehearsal", f"{version} {where}{complaints[name]}", remedy)
        reported |= complaints.keys()


def lacks_nothing(parsed: ParsedCheckpoint) -> bool:
    """Whether transformers finds every tensor of the model."""
    complaints, error = _load_unquantized(parsed)
    return not error and _COMPLAINTS["missing_keys"] not in complaints.values()


def _load_unquantized(parsed: ParsedCheckpoint) -> _Outcome:
    weights = {name: x.weight._replace(element="bfloat16") for name, x in parsed.layers.items()}
    return _load(parsed.source, parsed.plain | weights, parsed.source.plain_config)


def _own_flaws(
    source: Source, plain: _Outcome, quantized: _Outcome, loader: Loader
) -> Iterator[Finding]:
    """Where the tensors do not fit config.json, quantized or not. Unused ones do no harm."""
    remedy = "Make sure that config.json and the weights belong together"
    for name, complaint in sorted(plain.complaints.items()):
        is_misshapen = complaint == _COMPLAINTS["mismatched_keys"]
        is_shared = quantized.error or name in quantized.complaints
        if not (is_shared or (is_misshapen and not _COMPARES_SHAPES)):
            continue
        cause = f"{transformers.__version__} {complaint}"
        if is_misshapen:
            yield loader.fault(name, "size-mismatch", f"{cause}, and raises", remedy)
        elif complaint == _COMPLAINTS["missing_keys"] and not may_be_absent(source, name):
            yield loader.fault(name, "missing-weight", cause, remedy)
        elif complaint == _COMPLAINTS["missing_keys"]:
            yield loader.doubt(
                name, f"{loader.name} {cause}", "Make sure that the model does not use it"
            )


def _load(source: Source, tensors: Mapping[str, FileTensor], config: dict[str, Any]) -> _Outcome:
    try:
        # compressed-tensors draws progress bars of its own.
        with survey.quietly(), contextlib.redirect_stderr(io.StringIO()), _StayOnMeta():
            state = {name: _placeholder(tensor) for name, tensor in tensors.items()}
            loaded: Any = survey.model_class(source).from_pretrained(
                None,
                config=survey.model_config(config),
                state_dict=state,
                device_map={"": "meta"},
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                use_kernels=False,
            )
    except Exception as error:  # whatever it raises here, it raises on the real files
        return _Outcome({}, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    return _Outcome(
        {
            key if isinstance(key, str) else key[0]: complaint
            for kind, complaint in _COMPLAINTS.items()
            for key in loaded[1][kind]
            if not (kind == "unexpected_keys" and key.endswith(OF_ACTIVATIONS))
        }
    )


def _placeholder(tensor: FileTensor) -> torch.Tensor:
    dtype = getattr(torch, str(tensor.element), torch.uint8)
    return torch.empty(tensor.shape, dtype=dtype, device="meta")


class _StayOnMeta(TorchFunctionMode):
    """Some of transformers' conversions move tensors to the CPU, where a placeholder cannot go."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.Tensor.to, torch.Tensor.cpu) and args[0].is_meta:
            given = (*args[1:], *kwargs.values())
            dtypes = (getattr(each, "dtype", each) for each in given)
            return args[0].to(
                next((d for d in dtypes if isinstance(d, torch.dtype)), args[0].dtype)
            )
        return func(*args, **kwargs)
