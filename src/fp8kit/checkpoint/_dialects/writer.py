"""What a dialect must say of itself to be written."""

from collections.abc import Mapping
from typing import Any, NamedTuple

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
from fp8kit.checkpoint._files import FileTensor, Source, planned, views


class LayerParts(NamedTuple):
    """The tensors that a dialect stores for one layer. Markers come with their content."""

    codes: FileTensor
    scale: FileTensor
    extra_scales: dict[str, FileTensor]  # by role; "input" is that of static activations
    markers: tuple[FileTensor, ...] = ()
    packed: PackedForm | None = None  # the layout of FP4, whose tensor scale has the role "tensor"

    @property
    def tensors(self) -> tuple[FileTensor, ...]:
        return self.codes, self.scale, *self.extra_scales.values(), *self.markers


class Writer:
    """A dialect's abilities, and its name and layout for each part. Subclasses override these."""

    name: str
    kinds: tuple[SchemeName, ...]  # the first is the default
    formats: tuple[str, ...] = ("float8_e4m3fn",)
    weights_only = True  # whether it can tell loaders to leave activations alone
    # Whether it is one file in which each tensor, of any rank, declares its own scaling. If not, it
    # is a folder whose config.json declares one scaling for all Linear layers.
    one_file = False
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

    def scale_type(self, model: Element) -> Element:
        """The type of scales that are not powers of two, given the model's."""
        return "float32"

    def parts(self, weight: FileTensor, scheme: Scheme, activations: Activations) -> LayerParts:
        """How a weight is stored under a scheme."""
        if kind_of(scheme) in FP4_KINDS:
            return self._packed_parts(weight, scheme, activations)
        module, stored = weight.module, scale_type(scheme)
        shape = geometry.scale_shape(scheme, weight.shape) if scheme.block else self.scalar_shape
        element = "uint8" if stored.powers_of_two else stored.element
        inputs = planned(f"{module}.{self.input_scale_name}", "float32", self.scalar_shape)
        return LayerParts(
            planned(weight.name, scheme.format, weight.shape),
            planned(f"{module}.{self.scale_name}", element, shape),
            {"input": inputs} if activations == "static" else {},
        )

    def misfit(self, weight: FileTensor, scheme: Scheme) -> str | None:
        """Why a matrix of this shape cannot be stored in FP4, if that is what the scheme is."""
        if kind_of(scheme) not in FP4_KINDS:
            return None
        rows, columns = self.packed_rows, geometry.block_at_rank(scheme, 2)[1]
        fits = len(weight.shape) == 2 and not (weight.shape[0] % rows or weight.shape[1] % columns)
        return None if fits else f"FP4 needs a matrix of whole blocks of {rows}x{columns}"

    def _packed_parts(
        self, weight: FileTensor, scheme: Scheme, activations: Activations
    ) -> LayerParts:
        module, form, stored = weight.module, self.packed, scale_type(scheme)
        (rows, columns), grid = weight.shape, geometry.scale_shape(scheme, weight.shape)
        names = {"tensor": form.tensor_scale} if scheme.tensor_scale else {}
        names |= {"input": form.input_scale} if activations == "static" else {}
        return LayerParts(
            planned(module + form.codes, "uint8", (rows, columns // 2)),
            planned(
                module + form.scale,
                "uint8" if stored.powers_of_two else stored.element,
                views.swizzled_shape(*grid) if form.swizzled else grid,
            ),
            {
                role: planned(module + end, "float32", self.scalar_shape)
                for role, end in names.items()
            },
            packed=form,
        )

    def cache_scale(self, name: str, scale: FileTensor) -> FileTensor | None:
        """How the scale of cached keys or values is stored, if it can be."""
        return None

    def extra_config(
        self, schemes: list[Scheme], cache: list[FileTensor], extras: Mapping[str, Any]
    ) -> dict[str, Any]:
        """What `convert` adds to `config`, given the source's schemes and `Declaration.extras`."""
        return {}

    def config(
        self, scheme: Scheme, activations: Activations, quantized: list[str], kept: list[str]
    ) -> dict[str, Any] | None:
        """`quantization_config`, given all names of the quantized modules, and the skip list."""
        return None
