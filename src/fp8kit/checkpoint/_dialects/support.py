"""What each loader does with a dialect. A dialect's file states it, and `_checks` applies it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from fp8kit.checkpoint._files import Source

# A finding's code, its cause as it follows the loader's name, and its remedy.
Problem: TypeAlias = tuple[str, str, str]

FP8_KINDS = ("tensor", "channel", "block", "mxfp8")


def _nothing(source: Source) -> tuple[()]:
    return ()


@dataclass(frozen=True)
class InLoader:
    """A dialect in one loader. By default, the loader takes nothing in it.

    Attributes:
        scale_names: Each kind of scheme that loads, with the names that its scale may have.
    """

    scale_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class InTransformers(InLoader):
    """A dialect in transformers.

    Attributes:
        config_problems: The settings under which it raises, or returns wrong values.
        untried_settings: The settings that are not known to load, which a rehearsal can judge.
        has_gpu_path: Whether it dequantizes on loading on a CPU, and builds FP8 modules on a GPU.
        renames_scale_parameters: Whether it takes any tensor named `*.scale` for a weight's scale.
        takes_wide_for_packed: Whether, in an FP4 model, it raises on rearranging a wide weight.
        guesses_blocks: Whether it infers the block from the shapes of a weight and its scale.
        raises_on_experts: The kinds of scheme under which it cannot load experts.
        untried_fp4_experts: Whether its code for FP4 experts was only read, and never run.
    """

    config_problems: Callable[[Source], Iterable[Problem]] = _nothing
    untried_settings: Callable[[Source], Iterable[str]] = _nothing
    has_gpu_path: bool = False
    renames_scale_parameters: bool = False
    takes_wide_for_packed: bool = False
    guesses_blocks: bool = False
    raises_on_experts: tuple[str, ...] = ()
    untried_fp4_experts: bool = False


@dataclass(frozen=True, kw_only=True)
class InVllm(InLoader):
    """A dialect in vLLM. A scale's name counts if any architecture takes it; the survey says which.

    Attributes:
        config_problems: The settings at which it raises before any weight is read.
        skips_like: The dialect whose surveyed skip lists stand for this one's. The default is the
            one in which vLLM matches exact names.
        picks_mx_kernel_by_card: Whether it quantizes MX layers' inputs on a card that can, whatever
            the config says.
    """

    config_problems: Callable[[Source], Iterable[Problem]] = _nothing
    skips_like: str = "fp8"
    picks_mx_kernel_by_card: bool = False


@dataclass(frozen=True, kw_only=True)
class InSglang(InLoader):
    """A dialect in SGLang.

    Attributes:
        config_problems: The settings at which it raises before any weight is read.
        scale_parameters: What a Linear calls its scale, for each kind whose source was read.
        fuses_only_whole_blocks: Whether even the last of fused matrices must end at a block's edge.
    """

    config_problems: Callable[[Source], Iterable[Problem]] = _nothing
    scale_parameters: Mapping[str, str] = field(default_factory=dict)
    fuses_only_whole_blocks: bool = False


@dataclass(frozen=True, kw_only=True)
class InLlamaCpp(InLoader):
    """A dialect in llama.cpp's converter. `scale_names` has only what was run.

    Attributes:
        untried_kinds: The kinds of scheme that are not known either to convert or to fail.
        config_problems: The settings at which it raises.
        untried_settings: The settings that it was not run on.
        refuses_cache_scales: Whether it raises on the cache's scales. Otherwise it drops them.
    """

    untried_kinds: tuple[str, ...] = ()
    config_problems: Callable[[Source], Iterable[Problem]] = _nothing
    untried_settings: Callable[[Source], Iterable[str]] = _nothing
    refuses_cache_scales: bool = False


@dataclass(frozen=True, kw_only=True)
class InDiffusers(InLoader):
    """A dialect in diffusers. `scale_names` has only what was run.

    Attributes:
        untried_kinds: The kinds of scheme that are not known either to load or to fail.
        config_problems: The settings under which it raises, or loses a tensor.
        untried_settings: The settings that it was not run on.
        needs_call: How it must be loaded, if `from_pretrained` with no argument does not do.
    """

    untried_kinds: tuple[str, ...] = ()
    config_problems: Callable[[Source], Iterable[Problem]] = _nothing
    untried_settings: Callable[[Source], Iterable[str]] = _nothing
    needs_call: str = ""


@dataclass(frozen=True, kw_only=True)
class Support:
    """A dialect in every loader. Each field has a loader's name, with an underscore for a dot."""

    transformers: InTransformers = field(default_factory=InTransformers)
    vllm: InVllm = field(default_factory=InVllm)
    sglang: InSglang = field(default_factory=InSglang)
    comfyui: InLoader = field(default_factory=InLoader)
    llama_cpp: InLlamaCpp = field(default_factory=InLlamaCpp)
    diffusers: InDiffusers = field(default_factory=InDiffusers)

    def in_loader(self, name: str) -> InLoader:
        found: InLoader = getattr(self, name.replace(".", "_"))
        return found


UNSUPPORTED = Support()
