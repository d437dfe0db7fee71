"""Which weights to quantize."""

from collections.abc import Sequence

from fp8kit._spec import patterns
from fp8kit._spec.elements import FLOATS
from fp8kit.checkpoint import _structure
from fp8kit.checkpoint._results import CheckpointError
from fp8kit.checkpoint._safetensors import Stored
from fp8kit.checkpoint._source import Source


def select(source: Source, skip: Sequence[str]) -> tuple[dict[str, Stored], dict[str, str]]:
    """The weights to quantize, by module; and the other matrices, by name, with the reason."""
    try:
        tests = {pattern: patterns.matcher(pattern) for pattern in skip}
    except ValueError as error:
        raise CheckpointError(f"--skip {error}") from None
    modules = [*(t.module for t in source.tensors.values()), *_structure.tied_heads(source)]
    for pattern, test in tests.items():
        if not any(map(test, [*modules, *source.tensors])):
            hint = patterns.advice(pattern)
            raise CheckpointError(f"--skip {pattern} matches no tensor of {source.path}: {hint}")
    chosen: dict[str, Stored] = {}
    skipped: dict[str, str] = {}
    held_back: set[str] = set()
    for name, tensor in source.tensors.items():
        role = _structure.role_of(tensor, source)
        asked = next((p for p, test in tests.items() if test(tensor.module) or test(name)), None)
        if role is None:
            continue
        if role not in ("linear", "Conv1D"):  # the rules then refuse a Conv1D, and say why
            skipped[name] = role
        elif asked is not None or tensor.element not in FLOATS or not tensor.size:
            unfit = f"of type {tensor.element}" if tensor.size else "empty"
            skipped[name] = unfit if asked is None else f"--skip {asked}"
            held_back.add(unit_of(tensor.module))
        else:
            chosen[tensor.module] = tensor
    for module in [module for module in chosen if unit_of(module) in held_back]:
        skipped[chosen.pop(module).name] = "fused with a skipped layer"
    return chosen, skipped


def unit_of(module: str) -> str:
    """The same name for all modules that loaders need to be quantized together or not at all."""
    return _structure.experts_of(module) or _structure.fused_group(module)[0]
