"""Packed stacks of experts, seen as one matrix each, since each may have its own tensor scale."""

import re
from typing import NamedTuple

from fp8kit._spec import geometry
from fp8kit._spec.elements import FLOATS
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint._dialects.declaration import PackedForm
from fp8kit.checkpoint._dialects.layer import Layer, StoredLayer
from fp8kit.checkpoint._dialects.strays import not_understood
from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._model.experts import STACK_MEMBERS, Stack, methods_apart
from fp8kit.checkpoint._model.layout import template
from fp8kit.checkpoint._results import QUANTIZE_AGAIN, Finding


class Apart(NamedTuple):
    """The matrices of a stack, expert by expert.

    Attributes:
        name: The stack's name in the plain model, or None if that has separate matrices.
    """

    matrices: list[StoredLayer]
    name: str | None
    experts: int
    transposed: bool

    def stack_of(self, layers: list[Layer]) -> Stack | None:
        """What the plain model makes of the layers that these matrices hold."""
        weights, each = [layer.weight for layer in layers], len(layers) // self.experts
        experts = [weights[start : start + each] for start in range(0, len(weights), each)]
        return Stack(self.name, experts, self.transposed) if self.name else None


def is_stack(tensor: FileTensor) -> bool:
    """Whether a tensor has the rank and the name of a parameter that holds a layer's experts."""
    return len(tensor.shape) == 3 and bool(re.search(r"\bexperts\.\w+_proj$", tensor.name))


def take_apart(
    source: Source, stored: StoredLayer, scheme: Scheme, form: PackedForm
) -> Apart | Finding | None:
    """A stack's matrices, why they are not known, or None for a weight that is to stay whole.

    Its codes and block scales must be seen as bytes.
    """
    codes, scale = stored.codes, stored.scale
    if not (form.has_stacks and len(codes.shape) == 3 and codes.size and scale):
        return None
    count, height, width = codes.shape
    block_bytes = geometry.block_at_rank(scheme, 2)[1] * scheme.format.bits // 8
    transposed = scale.shape == (count, height / block_bytes, width)
    if not (transposed or scale.shape == (count, height, width / block_bytes)):
        shapes = f"{list(scale.shape)} for codes of {list(codes.shape)}"
        if len(scale.shape) == 3 and 1 < scale.shape[0] < count:
            cause = f"some experts have no scales, as their shape is {shapes}"
            return Finding("misshapen-scale", scale.name, cause, QUANTIZE_AGAIN)
        return not_understood(scale, f"fp8kit knows no stack of experts with scales of {shapes}")
    if not (members := _members(source, stored.module, transposed)):
        return not_understood(codes, "its blocks do not run along the inputs of the model's stack")
    if (width if transposed else height) % len(members):
        return not_understood(codes, f"it does not divide into {' and '.join(members)}")
    for numbers in filter(None, (stored.tensor_scale, stored.input_scale)):
        is_by_expert = numbers.shape[:1] == (count,) and numbers.size // count in (1, len(members))
        if numbers.element not in FLOATS or not (numbers.size == 1 or is_by_expert):
            cause = f"it is not known which rows each of these {list(numbers.shape)} scales covers"
            return not_understood(numbers, cause)

    renamed = form.expert_names(source, stored.module) if form.expert_names else None
    modules = (
        [renamed] if renamed else [f"{stored.module.rpartition('.')[0]}.#.{m}" for m in members]
    )
    names = [module.replace("#", str(expert)) for expert in range(count) for module in modules]
    matrices = []
    for number, name in enumerate(names):
        inputs = _number(stored.input_scale, number, len(names))
        matrices.append(
            StoredLayer(
                name,
                _matrix(codes, number, len(modules), transposed),
                _matrix(scale, number, len(modules), transposed),
                _number(stored.tensor_scale, number, len(names)),
                inputs and inputs._replace(name=f"{name}.input_scale"),
            )
        )
    return Apart(matrices, None if renamed else stored.module + form.weight, count, transposed)


def _members(source: Source, module: str, transposed: bool) -> tuple[str, ...]:
    """The names of each expert's matrices. There are none if the model's stack lies the other way.

    Gate and up are parted only where they are known to be halves: some models interleave them.
    """
    known, leaf = architecture_of(source), module.rpartition(".")[2]
    place = known and known.own.place(module)
    if not (known and place and place.kind == "stack"):
        return (leaf,)
    is_plain = template(place.modules[0]).rpartition(".")[0] in known.own.plain_stacks
    if is_plain == transposed:
        return ()
    has_halves = is_plain or methods_apart(known.own, place.modules[0])
    return STACK_MEMBERS.get(leaf, (leaf,)) if has_halves else (leaf,)


def _matrix(stack: FileTensor, number: int, members: int, transposed: bool) -> FileTensor:
    """One of the matrices of a stack in which each expert has `members`, as [out, in]."""
    count, height, width = stack.shape
    if not transposed:
        return stack._replace(shape=(count * members, height // members, width)).matrix(number)
    expert, member = divmod(number, members)
    return stack.matrix(expert).transposed(member * width // members, width // members)


def _number(scales: FileTensor | None, number: int, matrices: int) -> FileTensor | None:
    """A matrix's scale, where there is one for the stack, for each expert or for each matrix."""
    return scales and scales._replace(shape=(scales.size,)).matrix(number * scales.size // matrices)
