"""What a checkpoint says of itself, in terms that all dialects share."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape, scale_type
from fp8kit.checkpoint._dialects.groups import Groups
from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._results import CheckpointError

# "unscaled" is a cast at scale 1, which ComfyUI's files can imply. It is read and never written.
Activations = Literal["dynamic", "static", "unscaled", "none"]
SchemeName = Literal["tensor", "channel", "block", "mxfp8", "nvfp4", "mxfp4"]
FP4_KINDS = ("nvfp4", "mxfp4")

CHANNEL = (1, -1)
BLOCK = (128, 128)
MX = (1, 32)
NV = (1, 16)

# For `Declaration.untried_loaders`, where each of these has code for a form that was never run.
SERVERS = ("vllm", "sglang", "llama.cpp")


class LayerScaling(NamedTuple):
    """Which of a layer's weights share a scale, and how its input is to be quantized.

    Attributes:
        packed: The preset of its weights, if they are stored in a `PackedForm`, as FP4 always is.
        input_scheme: The scheme of its input, if the config gives one; or a description of inputs
            that no scheme can express. Otherwise loaders go by the weights.
    """

    block: Shape | None
    activations: Activations
    packed: SchemeName | None = None
    input_scheme: Scheme | str | None = None

    @property
    def input_strategy(self) -> str | None:
        """Whether the config gives its input a scale for each "token", or for the "tensor"."""
        if not isinstance(self.input_scheme, Scheme):
            return None
        block = self.input_scheme.block
        return "tensor" if block is None else "token" if block[-1] == -1 else None


class Decoders(NamedTuple):
    """The config groups by which transformers widens weights on loading, whatever their own.

    Attributes:
        groups: How many groups there are to choose from.
        rearranged: That for the weights which it stacks or rearranges, such as experts.
        dense: That for all others.
    """

    groups: int
    rearranged: LayerScaling
    dense: LayerScaling


class PackedForm(NamedTuple):
    """How a dialect stores a weight whose codes or scales are not a plain matrix of their type.

    Each name is what follows the module's.

    Attributes:
        codes: It is empty for a stack of experts, whose own name stands for the module's.
        weight: What the plain model calls it.
        divides: Whether the tensor scale and the input scale are stored as their reciprocals.
        high_first: Whether the even element is in the high half of a byte.
        swizzled: Whether the scales are in the order that Blackwell's tensor cores read.
        byte_axes: How many of the stored codes' axes lie along K.
        transposed: Whether the plain model holds the transpose of each matrix.
        in_words: Whether the codes fill 32-bit words, from the lowest bits up.
        may_lack_tensor_scale: Whether NVFP4 without a tensor scale has one of 1.
        tensor_scale_unit: What is stored for a tensor scale of 1.
        has_stacks: Whether 3-D codes are experts, to be seen as separate matrices.
        expert_names: Given such a stack's module, what the plain model calls its matrices if it
            keeps them separate. A # stands for the expert's number.
    """

    codes: str
    scale: str
    tensor_scale: str = ""
    input_scale: str = ""
    weight: str = ".weight"
    divides: bool = False
    high_first: bool = False
    swizzled: bool = False
    byte_axes: int = 1
    transposed: bool = False
    in_words: bool = False
    may_lack_tensor_scale: bool = False
    tensor_scale_unit: float = 1.0
    has_stacks: bool = False
    expert_names: Callable[[Source, str], str | None] | None = None


def kind_of(scheme: Scheme) -> SchemeName:
    """The family that loaders put a scheme in. Groups of 32 are MXFP8 only with MX's scales."""
    is_fp4 = scheme.format == Format.of("e2m1fn")
    if scheme.block == MX and scale_type(scheme).powers_of_two:
        return "mxfp4" if is_fp4 else "mxfp8"
    if scheme.block == NV and scheme.tensor_scale and is_fp4:
        return "nvfp4"
    return "tensor" if scheme.block is None else "channel" if scheme.block == CHANNEL else "block"


@dataclass(frozen=True)
class Declaration:
    """The meaning of a checkpoint's quantization config, markers or metadata.

    Attributes:
        scaling_of: How a module is scaled, or `None` if it is to stay unquantized.
        scale_names: What the dialect's loaders call a scale.
        input_scale_names: What they call that of static activations, if no other dialect does.
        loaders: Those that the dialect is meant for, the main one first.
        by_exception: Whether every Linear is quantized unless a skip list says otherwise.
        by_class: Whether that holds for any `nn.Linear`, even one that serves as a router.
        skip_list: That list as vLLM reads it, where it takes exact names only.
        skip_parts: The entries for which vLLM skips every module whose name contains one.
        renames_skip_list: Whether transformers renames the list's entries as it does tensors.
        targets: The classes besides Linear that are quantized.
        widens_in_a_hook: Whether transformers keeps the codes until the model is first called.
        decoders: If the config has groups, those by which transformers widens on loading.
        groups: If it has groups, how loaders find that of a module.
        reshapes_scales: Whether row scales may be 1-D, and block scales 4-D.
        stacks_are_transposed: Whether a stack's matrices are [in, out], with a scale a column.
        has_loader_rules: Whether `check` knows what its loaders do with it.
        untried_loaders: Any others, its own or not, of which `check` does not know that.
        config_keys: The keys of config.json that declare it, besides the quantization config.
        is_known: If not, the method is one that fp8kit has no reader for, and shapes say it all.
        likely_block: A block that an unknown method's config names. It holds where shapes agree.
        allows_unscaled: Whether an FP8 weight that is not declared and has no scale has scale 1.
        extras: Fields of the config that loaders may read, and that `Writer.config` does not write.
        markers: Tensors that hold the declaration, or that `views` take in.
        schemes: Each scaled tensor's scheme and scale, if the file names them all outright.
        tensor_scales: The names of those tensors' tensor scales.
        formats: What tensors stored as bytes hold.
        renames: The plain model's name of each weight whose codes are stored under another.
        views: What is to be read in the place of some stored tensors.
        skipped_scaling_of: How a module's packed weight is scaled, although the config skips it.
        stored_types: For some kinds of scheme, the types that loaders need codes and scales in.
        model_doubt: Why the tensors, though each is read rightly, may not make the plain model.
        packed_forms: The ways in which it stores packed weights.
    """

    dialect: str
    scaling_of: Callable[[str], LayerScaling | None] = lambda module: None
    scale_names: tuple[str, ...] = ()
    input_scale_names: tuple[str, ...] = field(default=(), kw_only=True)
    loaders: tuple[str, ...] = ("transformers", "vllm")
    by_exception: bool = False
    by_class: bool = False
    skip_list: frozenset[str] | None = None
    skip_parts: tuple[str, ...] = ()
    renames_skip_list: bool = False
    targets: tuple[str, ...] = ()
    widens_in_a_hook: bool = field(default=False, kw_only=True)
    decoders: Decoders | None = field(default=None, kw_only=True)
    groups: Groups[LayerScaling | None] | None = field(default=None, kw_only=True)
    reshapes_scales: bool = False
    stacks_are_transposed: bool = False
    has_loader_rules: bool = True
    untried_loaders: tuple[str, ...] = field(default=(), kw_only=True)
    config_keys: tuple[str, ...] = field(default=(), kw_only=True)
    is_known: bool = True
    likely_block: Shape | None = field(default=None, kw_only=True)
    allows_unscaled: bool = field(default=False, kw_only=True)
    extras: Mapping[str, Any] = field(default_factory=dict)
    markers: frozenset[str] = frozenset()
    schemes: Mapping[str, tuple[Scheme, str]] | None = None
    tensor_scales: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    formats: Mapping[str, Format] = field(default_factory=dict)
    renames: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    views: Mapping[str, FileTensor] = field(default_factory=dict, kw_only=True)
    skipped_scaling_of: Callable[[str], LayerScaling | None] = field(
        default=lambda module: None, kw_only=True
    )
    stored_types: Mapping[str, tuple[str, str]] = field(default_factory=dict, kw_only=True)
    model_doubt: str = field(default="", kw_only=True)
    packed_forms: tuple[PackedForm, ...] = ()


UNDECLARED = Declaration("none", loaders=(), reshapes_scales=True)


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


def as_pattern(module: str) -> str:
    """A regular expression for just this module, in whose name # stands for any number."""
    return r"\d+".join(map(re.escape, module.split("#"))) + "$"


def any_of(patterns: Iterable[str], then: str = "") -> Callable[[str], object]:
    """A test of whether a name starts with a match of one of these regular expressions."""
    alternatives = "|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)"
    try:
        return re.compile(f"(?:{alternatives}){then}").match
    except (re.error, OverflowError, RecursionError) as error:
        raise CheckpointError(f"the quantization config has an invalid pattern: {error}") from None
