"""The config group of compressed-tensors by which each module of a checkpoint was stored."""

import functools
from collections.abc import Callable, Iterable, Iterator

from fp8kit._spec import geometry
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme
from fp8kit.checkpoint._dialects.declaration import LayerScaling, PackedForm
from fp8kit.checkpoint._dialects.groups import EMBEDDING, Groups
from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._model.architecture import architecture_of


def scalings(
    source: Source, groups: Groups[LayerScaling | None], form: PackedForm
) -> Callable[[str], LayerScaling | None]:
    """For `Declaration.scaling_of`.

    Targets name modules as the writer's transformers did, which may or may not be as they are
    stored. So a quantized weight is read by the first group, under any of its names, that its
    tensors bear out. Whether a loader finds that same group is for the checks to say.
    """

    @functools.cache
    def scaling_of(module: str) -> LayerScaling | None:
        as_named = groups.in_transformers(module)
        if (as_named and groups.are_alike) or not (codes := _codes(source, module, form)):
            return as_named
        weight = codes._replace(name=f"{module}.weight")
        found = [group for group in _candidates(source, groups, weight) if group]
        if len(set(found)) > 1:
            found.sort(key=lambda group: not _bears_out(source, module, codes, group, form))
        return next(iter(found), None)

    return scaling_of


def packed_by(
    source: Source, groups: Iterable[LayerScaling], form: PackedForm, module: str
) -> LayerScaling | None:
    """The first group that a module's packed tensors bear out, whatever its targets."""
    if not (codes := source.tensors.get(module + form.codes)):
        return None
    return next((each for each in groups if _bears_out(source, module, codes, each, form)), None)


def _codes(source: Source, module: str, form: PackedForm) -> FileTensor | None:
    weight = source.tensors.get(f"{module}.weight")
    is_fp8 = weight is not None and isinstance(weight.element, Format)
    return weight if is_fp8 else source.tensors.get(module + form.codes)


def _candidates(
    source: Source, groups: Groups[LayerScaling | None], weight: FileTensor
) -> Iterator[LayerScaling | None]:
    known = architecture_of(source)
    place = known.own.place(weight.name) if known else None
    names = [*place.modules, weight.module] if place else [weight.module]
    if known and place and place.kind == "stack":
        # The writer's model had a Linear for each expert, or else one module for all of them.
        linear = known.own.renamed(weight.name).removesuffix(".weight")
        names = [linear, weight.module, place.modules[0].rpartition(".")[0]]
    names = list(dict.fromkeys(names))
    for name in names if structure.is_token_table(weight, source) else ():
        yield from groups.matching(name, EMBEDDING)
    for name in names:
        yield from groups.matching(name)


def _bears_out(
    source: Source, module: str, codes: FileTensor, group: LayerScaling, form: PackedForm
) -> bool:
    """Whether the module has the tensors, and the number of scales, that a group gives it."""
    is_packed = codes.name.endswith(form.codes)
    if is_packed != bool(group.packed) or len(codes.shape) != 2:
        return False
    shape = codes.shape[0], codes.shape[1] * (2 if is_packed else 1)
    rows, columns = geometry.scale_shape(Scheme(block=group.block), shape)
    scale = source.tensors.get(module + form.scale)
    return scale is not None and scale.size == rows * columns
