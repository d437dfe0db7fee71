"""Which weights to quantize, and what to tell loaders of the others."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fp8kit._spec import patterns
from fp8kit._spec.elements import FLOATS
from fp8kit._spec.messages import as_keywords
from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model import diffusers, structure, vllm
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._results import CheckpointError

# The roles of matrices whose scales loaders drop.
_UNSCALABLE = ("embedding", "norm", "router", "Conv1D", "not a Linear")
FUSED_WITH_SKIPPED = "fused with a skipped layer"


class Selection(NamedTuple):
    """The user's patterns for modules to keep wide, and for ones to quantize against custom.

    `wide` names further tensors to keep, each with the reason. `include` overrides it.
    """

    skip: Sequence[str] = ()
    include: Sequence[str] = ()
    wide: Mapping[str, str] = {}


def select(
    source: Source,
    selection: Selection,
    keeps: Callable[[Source, FileTensor], str | None],
    also: Iterable[str] = (),
) -> tuple[dict[str, FileTensor], dict[str, str]]:
    """The weights to quantize, by module; and the other matrices, by name, with the reason.

    `keeps` gives a dialect's own reasons to leave a Linear wide. The weights in `also` are
    taken as if `include` had matched them.
    """
    matrices = {n: t for n, t in source.tensors.items() if structure.role_of(t, source)}
    skips = _matcher(
        "skip", selection.skip, source, [*source.tensors, *structure.absent_heads(source)]
    )
    included = included_by(selection, source).union(also)
    chosen: dict[str, FileTensor] = {}
    skipped: dict[str, str] = {}
    held_back: set[str] = set()
    for name, tensor in matrices.items():
        role = structure.role_of(tensor, source)
        reason = keeps(source, tensor) if role == "linear" else role
        if reason and name not in included:
            skipped[name] = reason
            if role not in ("linear", "rearranged on loading"):
                continue
        elif pattern := skips(name):
            skipped[name] = f"--skip {pattern}"
        elif name in selection.wide and name not in included:
            skipped[name] = selection.wide[name]
        elif tensor.element not in FLOATS or not tensor.size:
            skipped[name] = f"of type {tensor.element}" if tensor.size else "empty"
        else:
            chosen[tensor.module] = tensor
            continue
        held_back.add(unit_of(source, tensor.module))
    for module in [module for module in chosen if unit_of(source, module) in held_back]:
        skipped[chosen.pop(module).name] = FUSED_WITH_SKIPPED
    # In a model of Conv1D layers, the rules say why none can be scaled, and `force` overrides them.
    for name in [] if chosen else [n for n, why in skipped.items() if why == "Conv1D"]:
        if not skips(name):
            chosen[matrices[name].module] = matrices[name]
            del skipped[name]
    return chosen, skipped


def included_by(selection: Selection, source: Source) -> set[str]:
    """The matrices that `include` asks for."""
    if not selection.include:
        return set()
    matrices = {n: t for n, t in source.tensors.items() if structure.role_of(t, source)}
    return {name for each in selection.include for name in _included(each, source, matrices)}


def _included(pattern: str, source: Source, matrices: dict[str, FileTensor]) -> list[str]:
    """The matrices that an `include` pattern asks for.

    The pattern for a tower means its Linear layers, and not its position embedding. One that
    matches no Linear that can be scaled is taken at its word, so that the rules can say why not.
    """
    matched = list(filter(_matcher("include", [pattern], source, list(matrices)), matrices))
    if not (flat := [name for name in matched if len(matrices[name].shape) == 2]):
        raise CheckpointError(
            f"{as_keywords({'include': pattern})} matches only stacks of experts, such as "
            f"{matched[0]}, and transformers drops the scales of this model's in this dialect"
        )
    known = diffusers.class_of(source)
    linears = (n for n in flat if structure.role_of(matrices[n], source) not in _UNSCALABLE)
    return [n for n in linears if not (known and known.need_to_be_wide(matrices[n].module))] or flat


def _matcher(
    option: str, given: Sequence[str], source: Source, names: Sequence[str]
) -> Callable[[str], str | None]:
    """Gives the first pattern that matches a tensor. Each must match one of `names`."""

    def checked(pattern: str) -> Callable[[str], object]:
        try:
            test = patterns.matcher(pattern)
        except ValueError as error:
            raise CheckpointError(f"`{option}` {error}") from None

        def matches(name: str) -> object:
            return test(name.removesuffix(".weight")) or test(name)

        if not any(map(matches, names)):
            what = "tensor" if option == "skip" else "matrix"
            raise CheckpointError(
                f"{as_keywords({option: pattern})} matches no {what} of {source.path}: "
                + patterns.advice(pattern)
            )
        return matches

    tests = {pattern: checked(pattern) for pattern in given}
    return lambda name: next((pattern for pattern, test in tests.items() if test(name)), None)


def skip_list(source: Source, plain: Iterable[FileTensor]) -> list[str]:
    """Every module that a loader might take for a quantized one, under each name that it has.

    A # in a name stands for any number.
    """
    modules = [name for tensor in plain for name in loader_names(source, tensor)]
    experts = filter(None, map(structure.experts_of, modules))
    return list(dict.fromkeys([*modules, *experts, *structure.absent_heads(source)]))


def loader_names(source: Source, tensor: FileTensor) -> list[str]:
    """Each name that files and loaders have for a tensor's module, if that could be quantized."""
    known, role, modules = architecture_of(source), structure.role_of(tensor, source), []
    if role and tensor.name != tensor.module and not structure.is_token_table(tensor, source):
        modules += [tensor.module, *vllm.skip_names(source, tensor.module)]
    if role == "fused experts":
        modules.append(tensor.module.rpartition(".")[0])
    for layout in known.layouts if known else ():
        modules += structure.modules_in(layout, tensor)
    if role and not (known and known.own.place(tensor.name)):
        modules += _without_base_prefix(tensor, source)
    return modules


def _without_base_prefix(tensor: FileTensor, source: Source) -> list[str]:
    """What `AutoModel` most likely calls a Linear of a model whose classes are not known."""
    is_linear = len(tensor.shape) == 2 and not structure.is_token_table(tensor, source)
    prefix, _, rest = tensor.module.partition(".")
    return [rest] if is_linear and prefix in ("model", "transformer") and "." in rest else []


def unit_of(source: Source, module: str) -> str:
    """The same name for all modules that loaders need to be quantized together or not at all."""
    return structure.experts_of(module) or vllm.fused_group(source, module)[0]
