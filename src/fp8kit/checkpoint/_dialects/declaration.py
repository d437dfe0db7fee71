"""What every dialect says, in common terms."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from fp8kit._spec.elements import Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape
from fp8kit.checkpoint._results import CheckpointError
from fp8kit.checkpoint._safetensors import Stored

Activations = Literal["dynamic", "static", "none"]

CHANNEL = (1, -1)
BLOCK = (128, 128)
MX = (1, 32)
_KINDS: dict[Shape | None, str] = {None: "tensor", CHANNEL: "channel", MX: "mxfp8"}


class Form(NamedTuple):
    """Which weights share a scale, and how the layer's input is to be quantized."""

    block: Shape | None
    activations: Activations

    @property
    def kind(self) -> str:
        """The name of the `--scheme` that it is, or is most like."""
        return _KINDS.get(self.block, "block")


@dataclass(frozen=True)
class Declaration:
    """What a checkpoint says of itself.

    Attributes:
        form_of: A module's form, or `None` if it is to stay unquantized.
        scale_names: What the dialect's loaders call a scale.
        by_exception: Whether every Linear is quantized unless a skip list says otherwise.
        skip_list: That list as vLLM reads it, where it takes exact names only.
        targets: The classes besides Linear that are quantized.
        markers: Tensors that hold the declaration.
        schemes: Tensors' schemes and scales, where the file names them outright.
        formats: What tensors stored as bytes hold.
    """

    dialect: str
    form_of: Callable[[str], Form | None] = lambda module: None
    scale_names: tuple[str, ...] = ()
    by_exception: bool = False
    skip_list: frozenset[str] | None = None
    targets: tuple[str, ...] = ()
    markers: frozenset[str] = frozenset()
    schemes: Mapping[str, tuple[Scheme, str]] = field(default_factory=dict)
    formats: Mapping[str, Format] = field(default_factory=dict)


class Writer(Protocol):
    """A dialect that can be written."""

    name: str
    kinds: tuple[str, ...]  # the first is the default
    input_scale_name: str
    scalar_shape: Shape

    def scale_name(self, form: Form) -> str:
        """What follows the module's name."""

    def scale_type(self, model: Element) -> Element:
        """The type of scales that are not powers of two, given the model's."""

    def markers(self, module: str, format: Format, form: Form) -> list[Stored]:
        """Further tensors that a layer needs."""

    def config(self, form: Form, quantized: list[str], kept: list[str]) -> dict[str, Any] | None:
        """`quantization_config`, given the modules that are quantized and those that are not."""


def names_in(settings: Mapping[str, Any], key: str) -> list[str]:
    """A list of strings in a configuration, which may be absent."""
    names = settings.get(key) or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise CheckpointError(f"the quantization config's {key} must be a list of names: {names!r}")
    return names


def object_in(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    """An object in a configuration, which may be absent."""
    found = settings.get(key) or {}
    if not isinstance(found, dict):
        raise CheckpointError(f"the configuration's {key} must be a JSON object: {found!r}")
    return found


def block_of(sizes: object) -> Shape:
    """A configuration's block size."""
    if not (
        isinstance(sizes, list) and len(sizes) == 2 and all(type(n) is int and n > 0 for n in sizes)
    ):
        raise CheckpointError(f"the quantization config's block size is not valid: {sizes!r}")
    return tuple(sizes)


def any_of(patterns: Iterable[str], then: str = "") -> Callable[[str], object]:
    """A test of whether a name starts with a match of one of these regular expressions."""
    alternatives = "|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)"
    try:
        return re.compile(f"(?:{alternatives}){then}").match
    except re.error as error:
        raise CheckpointError(f"the quantization config has an invalid pattern: {error}") from None
