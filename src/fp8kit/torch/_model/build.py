"""Builds a plan's model. transformers loads all but its linear weights, which are then put in."""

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
from fp8kit.checkpoint._planning import FileTensor, Plan, Source
from fp8kit.checkpoint._planning.in_transformers import is_spare, model_class, model_config
from fp8kit.torch._model import adapters, cache, tensors
from fp8kit.torch._model.experts import Experts, stored_apart, take_apart
from fp8kit.torch._model.file_linear import FileLinear, leave_on_disk
from fp8kit.torch._model.inputs import round_input
from fp8kit.torch._model.linear import FrozenLinear
from fp8kit.torch._model.parts import Part, put_parts
from fp8kit.torch._model.places import Places, find_places, is_linear

_MISSHAPEN = "has shapes that its config.json contradicts, in"

# On import, so that it also happens when a model is unpickled: each names `_refuse_saving`.
adapters.hook_into_peft()


class ModelCodeError(CheckpointError):
    """A model's code raised an error. The cause may lie in the machine, and may pass."""


def build(
    plan: Plan,
    dtype: torch.dtype,
    device: torch.device | None = None,
    on_disk: bool = False,
    shared: dict[FileTensor, Tensor] | None = None,
) -> tuple[PreTrainedModel, dict[str, nn.Module]]:
    """The model that computes a plan, and its linear layers by their names in the checkpoint.

    With `on_disk`, those layers and the embeddings read their weights whenever they are called.
    Other wide tensors are taken from `shared` if they are there, and are added to it if not.
    """
    source, stored = plan.source, plan.source.tensors
    source.require_no_adapter()
    kind, config = model_class(source), model_config(source.plain_config)
    with torch.device("meta"):
        skeleton = kind(copy.deepcopy(config))
    apart = stored_apart(skeleton, stored)
    shapes = {  # of the parameters that get stand-ins under their names in the model
        n: p.shape for path in apart for n, p in skeleton.get_submodule(path).named_parameters(path)
    }
    take_apart(skeleton, apart)
    places = find_places(skeleton, stored)
    _require_whole_stacks(source, skeleton, places)
    replaced = _replaced_modules(plan, skeleton, places, on_disk)
    experts = [name for stack in places.stacks.values() for e in stack.values() for name in e]
    inside = tuple(f"{path}." for path in apart)
    loose = {path: name for path, name in places.linears.items() if path.startswith(inside)}
    _require_all_experts(source, skeleton, inside, loose)
    fused = _fitting_fused(source, skeleton, places) if on_disk else {}
    parts = (f"{path}.weight" for paths in fused.values() for path in paths)
    shapes |= {name: skeleton.get_parameter(name).shape for name in (*places.stacks, *parts)}

    def dense(name: str) -> Tensor:
        if shared is None or name in plan.layers:
            return tensors.dense(plan, name, dtype)
        if stored[name] not in shared:
            shared[stored[name]] = tensors.dense(plan, name, dtype)
        return shared[stored[name]]

    state = {
        name: _stand_in(stored[name].shape, dtype) for p, name in replaced.items() if p not in loose
    }
    state |= {name: _stand_in(shape, dtype) for name, shape in shapes.items()}
    withheld = {*replaced.values(), *experts, *loose.values(), *fused}
    state |= {name: dense(name) for name in stored.keys() - withheld}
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

    def layer(name: str, bias: nn.Parameter | None = None) -> nn.Module:
        made: nn.Module
        if on_disk:
            made = FileLinear(stored[name], plan.layers.get(name), bias, dtype)
        elif planned := plan.layers.get(name):
            made = FrozenLinear(tensors.scaled(planned), bias, planned.inputs, dtype).to(device)
        else:
            rows, columns = stored[name].shape
            made = nn.Linear(columns, rows, bias=False, device="meta")
            made.weight = nn.Parameter(dense(name).to(dtype))
        return made

    take_apart(model, apart)
    for path, name in (replaced | loose).items():
        if isinstance(module := model.get_submodule(path), nn.Embedding):
            leave_on_disk(module, stored[name], torch.empty(0, dtype=dtype, device=device))
        else:
            model.set_submodule(path, layer(name, module.bias))
    layers = {stored[n].module: model.get_submodule(path) for path, n in places.linears.items()}
    for name, paths in fused.items():
        whole = FileLinear(stored[name], plan.layers.get(name), None, dtype)
        put_parts(model, paths, whole)
        layers[stored[name].module] = whole
    _round_other_inputs(plan, model, places)
    for path in dict.fromkeys(name.rpartition(".")[0] for name in places.stacks):
        stacked = model.get_submodule(path)
        first = places.stacks[f"{path}.{'gate_up_proj' if stacked.has_gate else 'up_proj'}"]
        last = places.stacks[f"{path}.down_proj"]
        members = [first[number] + last[number] for number in range(len(last))]
        layers |= {stored[name].module: layer(name) for names in members for name in names}
        each = [{n.split(".")[-2]: layers[stored[n].module] for n in names} for names in members]
        model.set_submodule(path, Experts(stacked, each))
    if replaced or experts or loose:
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                module.save_pretrained = _refuse_saving  # type: ignore[method-assign]
    if scales := {name: tensors.read(scale).float() for name, scale in plan.cache.items()}:
        cache.round_as_stored(cache.attention_modules(model, layers), scales)
    # peft saves this name with an adapter, and in the adapter's card.
    model.name_or_path = model.config.name_or_path = source.public_name
    if not source.public_name:
        model.resize_token_embeddings = functools.partial(_resize_if_named, model)
    order = {path: at for at, path in enumerate(model.modules())}
    return model.to(device).eval(), dict(sorted(layers.items(), key=lambda item: order[item[1]]))


def _fitting_fused(source: Source, skeleton: nn.Module, places: Places) -> dict[str, list[str]]:
    """The fused weights that have their layers' shapes. transformers reports any others."""

    def fits(name: str, paths: list[str]) -> bool:
        shapes = [skeleton.get_parameter(f"{path}.weight").shape for path in paths]
        rows = sum(height for height, _ in shapes)
        return all(source.tensors[name].shape == (rows, width) for _, width in shapes)

    return {name: paths for name, paths in places.fused.items() if fits(name, paths)}


def _round_other_inputs(plan: Plan, model: PreTrainedModel, places: Places) -> None:
    """Apply the input rules that replacing a layer does not put into effect."""
    rules = {name: layer.inputs for name, layer in plan.layers.items() if layer.inputs}
    for path, name in (places.linears | places.converted).items():
        layer = model.get_submodule(path)
        if name in rules and not isinstance(layer, FileLinear | FrozenLinear | Part):
            round_input(layer, rules[name])
    for module in model.modules() if rules else ():
        if isinstance(module, PreTrainedModel):
            # Without transformers' own mark, Jamba reads a layer's weight instead of calling it.
            vars(module.config)["_is_quantized"] = True


def _replaced_modules(
    plan: Plan, skeleton: PreTrainedModel, places: Places, on_disk: bool
) -> dict[str, str]:
    """The modules whose weights transformers is not given, each with its weight's stored name."""
    found = places.linears | places.embeddings
    groups: dict[str, set[str]] = {}  # each parameter that is tied, with all that it is tied to
    for pair in skeleton.all_tied_weights_keys.items():
        group = {each for name in pair for each in groups.get(name, [name])}
        groups |= dict.fromkeys(group, group)
    replaced: dict[str, str] = {}
    for path, name in found.items():
        tied = groups.get(f"{path}.weight", set()) - plan.source.tensors.keys()
        # These modules have no tensor of their own, and need this one's values.
        others = {each.rpartition(".")[0] for each in tied} - found.keys()
        if name in plan.layers:
            is_replaced = path in places.linears and not others
        else:
            modules = map(skeleton.get_submodule, others)
            is_replaced = on_disk and all(
                is_linear(module) or isinstance(module, nn.Embedding) for module in modules
            )
        replaced |= dict.fromkeys([path, *others], name) if is_replaced else {}
    return replaced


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


def _require_whole_stacks(source: Source, skeleton: PreTrainedModel, places: Places) -> None:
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
        _refuse(source, _MISSHAPEN, (n for n in names if source.tensors[n].shape != shape))


def _require_all_experts(
    source: Source,
    skeleton: nn.Module,
    inside: tuple[str, ...],
    found: dict[str, str],
) -> None:
    """The same for experts that are taken apart. `found` has each Linear's stored name."""
    weights = {
        n.removesuffix(".weight"): p for n, p in skeleton.named_parameters() if n.startswith(inside)
    }
    _refuse(source, "lacks", weights.keys() - found.keys())
    _refuse(
        source,
        _MISSHAPEN,
        (n for p, n in found.items() if source.tensors[n].shape != weights[p].shape),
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
