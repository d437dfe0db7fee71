"""Which weights to quantize."""

from collections.abc import Callable, Iterable, Sequence

from fp8kit._spec import patterns
from fp8kit._spec.elements import FLOATS
from fp8kit._spec.messages import as_keywords
from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model import structure, vllm
from fp8kit.checkpoint._results import CheckpointError


def select(
    source: Source, skip: Sequence[str], keeps: Callable[[Source, FileTensor], str | None]
) -> tuple[dict[str, FileTensor], dict[str, str]]:
    """The weights to quantize, by module; and the other matrices, by name, with the reason."""
    try:
        tests = {pattern: patterns.matcher(pattern) for pattern in skip}
    except ValueError as error:
        raise CheckpointError(f"`skip` {error}") from None
    modules = [*(t.module for t in source.tensors.values()), *structure.tied_heads(source)]
    for pattern, test in tests.items():
        if not any(map(test, [*modules, *source.tensors])):
            hint = patterns.advice(pattern)
            option = as_keywords({"skip": pattern})
            raise CheckpointError(f"{option} matches no tensor of {source.path}: {hint}")
    chosen: dict[str, FileTensor] = {}
    skipped: dict[str, str] = {}
    held_back: set[str] = set()
    for name, tensor in source.tensors.items():
        role = structure.role_of(tensor, source)
        asked = next((p for p, test in tests.items() if test(tensor.module) or test(name)), None)
        if role is None:
            continue
        if role not in ("linear", "Conv1D"):  # the rules then refuse a Conv1D, and say why
            skipped[name] = role
        elif reason := keeps(source, tensor):
            skipped[name] = reason
        elif asked is not None or tensor.element not in FLOATS or not tensor.size:
            unfit = f"of type {tensor.element}" if tensor.size else "empty"
            skipped[name] = unfit if asked is None else f"--skip {asked}"
            held_back.add(unit_of(source, tensor.module))
        else:
            chosen[tensor.module] = tensor
    for module in [module for module in chosen if unit_of(source, module) in held_back]:
        skipped[chosen.pop(module).name] = "fused with a skipped layer"
    return chosen, skipped


def skip_list(source: Source, plain: Iterable[FileTensor]) -> list[str]:
    """Every module that a loader might take for a quantized one, though it is not."""
    modules = []
    for tensor in plain:
        role = structure.role_of(tensor, source)
        if role and tensor.name != tensor.module and not structure.is_token_table(tensor):
            modules += [tensor.module, *vllm.skip_names(source, tensor.module)]
        if role == "fused experts":
            modules.append(tensor.module.rpartition(".")[0])
        elif role and (experts := structure.experts_of(tensor.module)):
            modules.append(experts)
    return list(dict.fromkeys(modules + structure.tied_heads(source)))


def unit_of(source: Source, module: str) -> str:
    """The same name for all modules that loaders need to be quantized together or not at all."""
    return structure.experts_of(module) or vllm.fused_group(source, module)[0]
