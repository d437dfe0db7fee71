"""`convert`: turns a model's linear layers into FP8 ones."""

import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Literal, TypeVar, get_args

from torch import distributed, nn
from torch.nn.parameter import is_lazy

from fp8kit._spec import patterns
from fp8kit._spec.messages import and_more
from fp8kit._spec.options import require_choice
from fp8kit._spec.recipe import RecipeLike, recipe_of
from fp8kit.torch._training import experts, gathering, staleness, tensor_scales
from fp8kit.torch._training.history import HistoryGroup
from fp8kit.torch._training.linear import Linear
from fp8kit.torch._training.restoring import restore
from fp8kit.torch._training.state import set_persistent

Gather = Literal["wide", "fp8"]
_Model = TypeVar("_Model", bound=nn.Module)


def convert(
    model: _Model,
    recipe: RecipeLike | None = "current",
    *,
    skip: str | Iterable[str] = (),
    group: "distributed.ProcessGroup | None" = None,
    persistent: bool = False,
    gather: Gather = "wide",
) -> _Model:
    """Make each `nn.Linear` an FP8 `Linear`, in place, and return the model.

    A layer stays the same object, so its parameters, ties, hooks and `state_dict` keys are kept.
    One that is FP8 already takes the new recipe, with an empty history.
    The stacked experts of transformers are converted too. A warning names the layers that cannot
    be, and another gives the share if much of the model stays wide.

    Args:
        model: Call this before `torch.compile`, DDP or `fully_shard`.
        recipe: A `Recipe`, or `"current"`, `"delayed"`, `"rowwise"`, `"blockwise"`, `"mxfp8"` or
            `"nvfp4"`. None makes converted layers wide again, even in the middle of a run.
        skip: Modules to leave as they are. A glob matches whole parts of a dotted name, as in
            `"lm_head"` and `"layers.*.mlp"`, and `re:` starts a regular expression.
        group: The ranks whose delayed amax values agree. By default, all of them.
        persistent: Put delayed scaling's histories in `state_dict`, so that a run resumes exactly.
        gather: With `"fp8"`, FSDP2 gathers a byte for each weight, with the same results.

    >>> convert(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)), "rowwise", skip="1")
    Sequential(
      (0): Linear(in_features=4, out_features=8, bias=True, recipe='rowwise')
      (1): Linear(in_features=8, out_features=2, bias=True)
    )
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module; got {type(model).__name__}")
    if group is not None and not isinstance(group, distributed.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank is in; got {group!r}")
    skipped = _skipped(model, [skip] if isinstance(skip, str) else skip)
    modules = {name: module for name, module in model.named_modules() if module not in skipped}
    if recipe is None:
        restore(modules)
        return model
    known, layers = recipe_of(recipe), [module for module in modules.values() if _is_plain(module)]
    stacks = [module for module in modules.values() if experts.is_convertible(module)]
    require_choice("gather", gather, get_args(Gather))
    if gather == "fp8":
        gathering.require_gatherable(known)
    left = ", ".join(_left_out(modules))
    if not (layers or stacks):
        reason = f"; these cannot be: {left}" if left else ""
        raise ValueError(f"the model has no nn.Linear left to convert{reason}")
    if left:
        warnings.warn(
            f"these layers are no plain nn.Linear, and stay as they are: {left}. Convert before "
            "you parametrize or shard a layer, and after a lazy one has run; or name them in skip",
            stacklevel=2,
        )
    if share := _wide_share(modules, {*layers, *stacks}):
        warnings.warn(share, stacklevel=2)
    for stack in stacks:
        experts.convert(stack, known)
    uses: Counter[object] = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    histories = HistoryGroup(None if group is None else group.group_name)
    replaced = {layer._history for layer in layers if isinstance(layer, Linear)}
    for layer in layers:
        if not isinstance(layer, Linear):
            layer.__class__ = Linear
        assert isinstance(layer, Linear)
        layer._set_recipe(known, histories)
        set_persistent(layer, bool(persistent))
        if uses[layer.weight] == 1:  # another module needs the values of a tied weight
            gathering.set_gathering(layer, gather == "fp8")
    # These include the layers that an earlier call converted.
    scaled = {n: x for n, x in model.named_modules() if isinstance(x, Linear) and x._tensor_scales}
    if tensor_scales.has_scaled_weights(known):
        tensor_scales.share(model, scaled)
    records = [layer._tensor_scales for layer in scaled.values() if layer._tensor_scales]
    records += [each for stack in stacks for each in experts.scales_in(stack).values()]
    staleness.follow_loads(model, histories, replaced, staleness.InputRecords(records))
    # In inference, these two would read their layers' weights and never call the layers.
    for module in modules.values():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return model


def _skipped(model: nn.Module, skip: Iterable[str]) -> set[nn.Module]:
    """The modules that match, and all within them. Any name of a shared module may match."""
    named = list(model.named_modules(remove_duplicate=False))
    skipped: set[nn.Module] = set()
    for pattern in skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip takes the names of modules; got {type(pattern).__name__}")
        matches = patterns.matcher(pattern)
        if not (found := [module for name, module in named if matches(name)]):
            raise ValueError(f"skip {pattern!r} matches no module: {patterns.advice(pattern)}")
        skipped.update(inner for module in found for inner in module.modules())
    return skipped


def _is_plain(module: nn.Module) -> bool:
    return isinstance(module, Linear) or (
        type(module) is nn.Linear and "forward" not in vars(module)
    )


def _wide_share(modules: dict[str, nn.Module], converted: set[nn.Module]) -> str | None:
    """A warning if over a quarter of the weights stay wide. Embeddings enter no product."""
    sizes: Counter[str | None] = Counter()
    for module in modules.values():
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            weights = (
                p for p in module.parameters(recurse=False) if not is_lazy(p) and p.dim() > 1
            )
            kind = None if module in converted else type(module).__name__
            sizes[kind] += sum(weight.numel() for weight in weights)
    total, _ = sizes.total(), sizes.pop(None, 0)
    if sizes.total() <= total / 4:
        return None
    kinds = ", ".join(f"{n / total:.0%} in {kind}" for kind, n in sizes.most_common(3) if n)
    return (
        f"{sizes.total() / total:.0%} of the model's weights stay wide ({kinds}). "
        "If that is intended, name those modules in skip"
    )


def _left_out(modules: dict[str, nn.Module]) -> list[str]:
    """The linear layers that cannot be converted, by class. GPT-2's are called `Conv1D`."""
    by_class: dict[str, list[str]] = {}
    for name, module in modules.items():
        kind = type(module).__name__
        if (isinstance(module, nn.Linear) or kind == "Conv1D") and not _is_plain(module):
            by_class.setdefault(kind, []).append(repr(name))
    return [f"{and_more(names)} ({kind})" for kind, names in by_class.items()]
