"""What a dialect must say of itself to be written."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fp8kit._backends import packing
from fp8kit._spec import geometry
from fp8kit._spec.elements import Element
from fp8kit._spec.scheme import Scheme, Shape, scale_type
from fp8kit.checkpoint._dialects.declaration import (
    FP4_KINDS,
    Activations,
    PackedForm,
    SchemeName,
    kind_of,
)
from fp8kit.checkpoint._files import FileTensor, RawArray, Source, planned
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._model.selection import skip_list
from fp8kit.checkpoint._plan import InputRule, LayerPlan, Plan
from fp8kit.checkpoint._results import CheckpointError


class LayerParts(NamedTuple):
    """The tensors that a dialect stores for one layer.

    The scale of static activations and the markers come with their content.
    """

    codes: FileTensor
    scale: FileTensor
    tensor_scale: FileTensor | None = None
    input_scale: FileTensor | None = None
    markers: tuple[FileTensor, ...] = ()
    packed: PackedForm | None = None  # the layout of FP4

    @property
    def tensors(self) -> tuple[FileTensor, ...]:
        scales = filter(None, (self.scale, self.tensor_scale, self.input_scale))
        return self.codes, *scales, *self.markers

    def as_stored(self, multiplier: float) -> RawArray:
        """The content of the tensor scale or of the input scale."""
        divides = self.packed and self.packed.divides
        return np.array([1 / multiplier if divides else multiplier], np.float32)


class Writer:
    """A dialect's abilities, and its name and layout for each part. Subclasses override these."""

    name: str
    kinds: tuple[SchemeName, ...]  # the first is the default
    formats: tuple[str, ...] = ("float8_e4m3fn",)
    weights_only = True  # whether it can tell loaders to leave activations alone
    # Whether it is one file in which each tensor, of any rank, declares its own scaling. If not, it
    # is a folder whose config.json declares the scaling of all Linear layers.
    one_file = False
    library = "transformers"  # whose models it is the default for, if it is a folder
    mixes = True  # whether its layers may have different schemes
    fuses = True  # whether its loaders join q/k/v and gate/up, which then share a tensor scale
    # Settings by which transformers multiplies the scales in as it loads. Servers ignore them.
    widening: Mapping[str, Any] | None = None

    scale_name = "weight_scale"
    input_scale_name = "input_scale"
    scalar_shape: Shape = ()
    packed: PackedForm  # if it has a kind of FP4
    packed_rows = 1  # what the rows of such a weight must be a multiple of

    def keeps(self, source: Source, weight: FileTensor) -> str | None:
        """Why this dialect's loaders need a Linear's weight left wide, if they do."""
        return None

    def activations(self, wanted: Activations, kind: str) -> Activations:
        """What it declares when it is asked for these, under a kind of scheme."""
        return "dynamic" if wanted == "unscaled" else wanted

    def input_rule(self, weights: Scheme, wanted: InputRule | None) -> InputRule | None:
        """The rule that it declares when it is asked for one. It never narrows inputs further."""
        if wanted is None:
            return None if self.weights_only else InputRule.beside(weights)
        mode: Activations = "dynamic" if wanted.scale is None else "static"
        if self.activations(mode, kind_of(weights)) == "none":
            return None
        usual = InputRule.beside(weights, wanted.scale)
        is_narrower = usual.scheme.format.bits < wanted.scheme.format.bits
        return None if is_narrower and self.weights_only else usual

    def scale_type(self, model: Element) -> Element:
        """The type of scales that are not powers of two, given the model's."""
        return "float32"

    def tensors(self, plan: Plan) -> Iterator[FileTensor]:
        """All that a plan's checkpoint holds."""
        for name, tensor in plan.source.tensors.items():
            yield from self.parts(plan.layers[name]).tensors if name in plan.layers else (tensor,)
        yield from self.cache_tensors(plan)

    def parts(self, layer: LayerPlan) -> LayerParts:
        """How a layer is stored."""
        weight, scheme, stored = layer.weight, layer.scheme, scale_type(layer.scheme)
        element = "uint8" if stored.powers_of_two else stored.element
        grid = geometry.scale_shape(scheme, weight.shape) if scheme.block else self.scalar_shape
        if kind_of(scheme) in FP4_KINDS:
            (rows, columns), form = weight.shape, self.packed
            grid = packing.swizzled_shape(grid) if form.swizzled else grid
            whole = planned(weight.module + form.tensor_scale, "float32", self.scalar_shape)
            parts = LayerParts(
                planned(weight.module + form.codes, "uint8", (rows, columns // 2)),
                planned(weight.module + form.scale, element, grid),
                whole if scheme.tensor_scale else None,
                packed=form,
            )
        else:
            codes = planned(weight.name, scheme.format, weight.shape)
            parts = LayerParts(codes, planned(f"{weight.module}.{self.scale_name}", element, grid))
        if layer.inputs is None or layer.inputs.scale is None:
            return parts
        end = parts.packed.input_scale if parts.packed else f".{self.input_scale_name}"
        content = parts.as_stored(layer.inputs.scale).tobytes()
        inputs = planned(weight.module + end, "float32", self.scalar_shape, content)
        return parts._replace(input_scale=inputs)

    def misfit(self, weight: FileTensor, scheme: Scheme) -> str | None:
        """Why a matrix of this shape cannot be stored in FP4, if that is what the scheme is."""
        if kind_of(scheme) not in FP4_KINDS:
            return None
        rows, columns = self.packed_rows, geometry.block_at_rank(scheme, 2)[1]
        fits = len(weight.shape) == 2 and not (weight.shape[0] % rows or weight.shape[1] % columns)
        return None if fits else f"FP4 needs a matrix of whole blocks of {rows}x{columns}"

    def cache_scale(self, name: str, scale: FileTensor) -> FileTensor | None:
        """How the scale of cached keys or values is stored, if it can be."""
        return None

    def cache_tensors(self, plan: Plan) -> Iterator[FileTensor]:
        """The cache's scales, which a plan has measured."""
        for name, scale in plan.cache.items():
            if not (stored := self.cache_scale(name, scale)):
                raise CheckpointError(f"the {self.name} dialect has no scales for `kv_cache`")
            yield stored._replace(content=scale.content, path=scale.path)

    def extra_config(self, schemes: list[Scheme], extras: Mapping[str, Any]) -> dict[str, Any]:
        """What `convert` adds to `config`, given the source's schemes and `Declaration.extras`."""
        return {}

    def metadata(self, tensors: Sequence[FileTensor]) -> dict[str, str]:
        """What it adds to the header of every shard, given the tensors of all of them."""
        return {}

    def config(self, plan: Plan) -> dict[str, Any] | None:
        """The `quantization_config` that declares a plan."""
        return None


def module_names(plan: Plan, layers: Iterable[LayerPlan]) -> list[str]:
    """Every name that files and loaders have for the modules of these layers."""
    names = (name for layer in layers for name in structure.aliases(layer.weight, plan.source))
    return list(dict.fromkeys(names))


def kept_names(plan: Plan) -> list[str]:
    """The skip list of a plan. A # in a name stands for any number."""
    tensors = plan.source.tensors
    return skip_list(plan.source, (t for name, t in tensors.items() if name not in plan.layers))
