"""Has transformers load a model around its linear weights, and then puts those in."""

import contextlib
import copy
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from fp8kit._spec.messages import and_more
from fp8kit.checkpoint import CheckpointError
from fp8kit.checkpoint._files import Source
from fp8kit.checkpoint._model.architecture import is_spare
from fp8kit.checkpoint._model.survey import model_class, model_config
from fp8kit.torch._model import cache
from fp8kit.torch._model.experts import Experts, stored_apart, take_apart
from fp8kit.torch._model.file_linear import FileLinear
from fp8kit.torch._model.linear import FrozenLinear
from fp8kit.torch._model.places import Places, find_places
from fp8kit.torch._model.tensors import Tensors

_MISSHAPEN = "has shapes that its config.json contradicts, in"


class ModelCodeError(CheckpointError):
    """A model's code raised an error. The cause may lie in the machine, and may pass."""


def build(
    source: Source,
    dtype: torch.dtype,
    activations: bool = False,
    device: torch.device | None = None,
    *,
    on_disk: bool = False,
) -> tuple[PreTrainedModel, dict[str, nn.Module]]:
    """The model, and its linear layers by their names in the checkpoint once it is unstacked.

    With `on_disk`, those are `FileLinear`s, except where they are tied to another tensor.
    """
    source.require_no_adapter()
    kind, config = model_class(source), model_config(source.plain_config)
    tensors = Tensors(source)
    with torch.device("meta"):
        skeleton = kind(copy.deepcopy(config))
    apart = stored_apart(skeleton, tensors.stored)
    stacks = {
        n: p.shape for path in apart for n, p in skeleton.get_submodule(path).named_parameters(path)
    }
    take_apart(skeleton, apart)
    places = find_places(skeleton, tensors.stored)
    _require_whole_stacks(source, skeleton, places, tensors)
    # Another module needs the values of a tied weight, unless it has its own.
    tied = {
        mine.removesuffix(".weight")
        for pair in skeleton.all_tied_weights_keys.items()
        for mine, other in (pair, pair[::-1])
        if other not in tensors.stored
    }
    untied = {path: name for path, name in places.linears.items() if path not in tied}
    replaced = {path: name for path, name in untied.items() if on_disk or tensors.is_fp8(name)}
    experts = [name for stack in places.stacks.values() for e in stack.values() for name in e]
    inside = tuple(f"{path}." for path in apart)
    loose = {path: name for path, name in places.linears.items() if path.startswith(inside)}
    _require_all_experts(source, skeleton, inside, loose, tensors)
    stacks |= {name: skeleton.get_parameter(name).shape for name in places.stacks}

    state = {
        name: _stand_in(tensors.stored[name].shape, dtype)
        for p, name in replaced.items()
        if p not in loose
    }
    state |= {name: _stand_in(shape, dtype) for name, shape in stacks.items()}
    rest = tensors.stored.keys() - {*replaced.values(), *experts, *loose.values()}
    state |= {name: tensors.dense(name, dtype) for name in rest}
    loaded: Any = kind.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=dtype,
        generation_config=_generation_config(source) if kind.can_generate() else None,
        ignore_mismatched_sizes=True,  # so as to report them with the other faults
        output_loading_info=True,
    )
    model, report = loaded
    _refuse(source, "lacks", report["missing_keys"])
    strays = (name for name in report["unexpected_keys"] if not is_spare(source, name))
    _refuse(source, f"has tensors with no place in a {kind.__name__}:", strays)
    _refuse(source, _MISSHAPEN, (name for name, *_ in report["mismatched_keys"]))

    layers: dict[str, nn.Module] = {}

    def layer(name: str, bias: nn.Parameter | None = None) -> nn.Module:
        made: nn.Module
        if on_disk:
            read = functools.partial(tensors.dense, name, torch.float32)
            made = FileLinear(read, tensors.stored[name].shape, bias, dtype)
        elif tensors.is_fp8(name):
            inputs = tensors.activations(name) if activations else None
            made = FrozenLinear(tensors.scaled(name), bias, inputs, dtype).to(device)
        else:
            rows, columns = tensors.stored[name].shape
            made = nn.Linear(columns, rows, bias=False, device="meta")
            made.weight = nn.Parameter(tensors.dense(name, dtype).to(dtype))
        return layers.setdefault(tensors.stored[name].module, made)

    take_apart(model, apart)
    for path, name in places.linears.items():
        if path in replaced or path in loose:
            model.set_submodule(path, layer(name, model.get_submodule(path).bias))
        else:
            layers[tensors.stored[name].module] = model.get_submodule(path)
    for path in dict.fromkeys(name.rpartition(".")[0] for name in places.stacks):
        stacked = model.get_submodule(path)
        first = places.stacks[f"{path}.{'gate_up_proj' if stacked.has_gate else 'up_proj'}"]
        last = places.stacks[f"{path}.down_proj"]
        members = [first[number] + last[number] for number in range(len(last))]
        each = [{name.split(".")[-2]: layer(name) for name in names} for names in members]
        model.set_submodule(path, Experts(stacked, each))
    if replaced or experts or loose:
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                module.save_pretrained = _refuse_saving  # type: ignore[method-assign]
    if activations and tensors.cache_scales:
        cache.round_as_stored(cache.attention_modules(model, layers), tensors.cache_scales)
    # peft saves this name with an adapter, and in the adapter's card.
    model.name_or_path = model.config.name_or_path = source.public_name
    if not source.public_name:
        model.resize_token_embeddings = functools.partial(_resize_if_named, model)
    order = {path: at for at, path in enumerate(model.modules())}
    return model.to(device).eval(), dict(sorted(layers.items(), key=lambda item: order[item[1]]))


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    """Raise `MemoryError` when the CPU's memory runs out, where torch raises `RuntimeError`."""
    try:
        yield
    except RuntimeError as error:
        if re.search(r"DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory", str(error)):
            raise MemoryError(str(error)) from error
        raise


@contextlib.contextmanager
def explained(source: Source) -> Iterator[None]:
    """Name the model in an error of its code, which may raise anything at a senseless setting."""
    try:
        with memory_errors():
            yield
    except (CheckpointError, MemoryError, OSError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise ModelCodeError(
            f"transformers cannot run {source.path} as its config.json describes it: {reason}"
        ) from error


def _generation_config(source: Source) -> GenerationConfig:
    """The folder's own, or else what older models keep in config.json."""
    if source.folder and (source.folder / "generation_config.json").exists():
        return GenerationConfig.from_pretrained(source.folder)
    return GenerationConfig.from_model_config(source.plain_config)


def _stand_in(shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    """A weight that takes no memory, and would not go unnoticed if it were used."""
    return torch.full((), torch.nan, dtype=dtype).expand(*shape)


def _require_whole_stacks(
    source: Source, skeleton: PreTrainedModel, places: Places, tensors: Tensors
) -> None:
    """transformers sees only stand-ins for these, so it cannot check them."""
    for target, experts in places.stacks.items():
        path = target.rpartition(".")[0]
        stacks = [name for name, _ in skeleton.get_submodule(path).named_parameters(path)]
        _refuse(source, "lacks each expert's part of", set(stacks) - places.stacks.keys())
        count, rows, columns = skeleton.get_parameter(target).shape
        parts = max(map(len, experts.values()))
        short = (n for n in range(count) if len(experts.get(n, ())) < parts)
        _refuse(source, "lacks", (f"a matrix of {path}.{number}" for number in short))
        extra = (name for number, names in experts.items() if number >= count for name in names)
        _refuse(source, f"has tensors with no place among {count} experts:", extra)
        names = (name for names in experts.values() for name in names)
        shape = rows // parts, columns
        _refuse(source, _MISSHAPEN, (n for n in names if tensors.stored[n].shape != shape))


def _require_all_experts(
    source: Source,
    skeleton: nn.Module,
    inside: tuple[str, ...],
    found: dict[str, str],
    tensors: Tensors,
) -> None:
    """The same for experts that are taken apart. `found` has each Linear's stored name."""
    weights = {
        n.removesuffix(".weight"): p for n, p in skeleton.named_parameters() if n.startswith(inside)
    }
    _refuse(source, "lacks", weights.keys() - found.keys())
    _refuse(
        source,
        _MISSHAPEN,
        (n for p, n in found.items() if tensors.stored[n].shape != weights[p].shape),
    )


def _refuse(source: Source, fault: str, names: Iterable[str]) -> None:
    if found := sorted(names):
        raise CheckpointError(f"{source.path} {fault} {and_more(found, 3)}")


def _resize_if_named(model: PreTrainedModel, *arguments: Any, **options: Any) -> nn.Embedding:
    """peft saves resized embeddings only if it can find the checkpoint, to compare their sizes."""
    if not model.name_or_path:
        raise ValueError(
            "peft would not save resized embeddings, as this model has no name by which to find "
            "its checkpoint. Load it by a relative path, or set `model.name_or_path` to its "
            "folder, which is then saved with any adapter"
        )
    return type(model).resize_token_embeddings(model, *arguments, **options)


def _refuse_saving(*arguments: object, **options: object) -> NoReturn:
    raise TypeError(
        "transformers cannot save a model from fp8kit.torch.load: copy its checkpoint, or "
        "rewrite that with `fp8kit convert` or `fp8kit dequantize`"
    )
