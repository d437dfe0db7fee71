"""What loaders get wrong in a checkpoint whose layers have different schemes."""

from collections.abc import Iterator

from fp8kit.checkpoint._checks.loaders.loader import (
    REWRITE_CONFIG,
    USE_CONVERT,
    Loader,
    unusual_type,
)
from fp8kit.checkpoint._dialects.declaration import LayerScaling
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._model import structure, vllm
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._model.selection import unit_of
from fp8kit.checkpoint._results import Finding

_FUSED = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj")
_FUSED |= dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")


def in_transformers(loader: Loader, parsed: ParsedCheckpoint) -> Iterator[Finding]:
    """Layers that it widens by a config group that is not theirs."""
    declaration, known = parsed.declaration, architecture_of(parsed.source)
    if not ((decoders := declaration.decoders) and (groups := declaration.groups)):
        return
    for name, layer in parsed.layers.items():
        own = declaration.scaling_of(layer.weight.module)
        place = known.own.place(name) if known else None
        action = place and place.action
        if action == "stack" or (action and not declaration.widens_in_a_hook):
            if own and _decoder(own) != _decoder(decoders.rearranged):
                cause = f"widens all experts by one config group, which is not for {layer.kind}"
                yield loader.fault(name, "mixed-experts", cause, "Give all experts one scheme")
        elif not declaration.widens_in_a_hook:
            if own and _decoder(own) != _decoder(decoders.dense):
                cause = (
                    "widens all layers but experts by one config group under dequantize, and "
                    f"that is not for {layer.kind}"
                )
                yield loader.fault(name, "mixed-widening", cause, "Give those layers one scheme")
        elif own:
            is_placed = known and place
            modules = structure.modules_in(known.own, layer.weight) if known else []
            for module in modules if is_placed else [layer.weight.module]:
                # Where no target matches, the skip list's rules have a finding.
                if groups.matching(module) and groups.in_transformers(module) != own:
                    cause = f"calls it {module}, to which the config gives another scheme"
                    yield loader.fault(name, "wrong-group", cause, REWRITE_CONFIG)


def can_be_widened(parsed: ParsedCheckpoint) -> bool:
    """Whether one config group serves all layers but experts, as it must under `dequantize`."""
    modules = (layer.weight.module for layer in parsed.layers.values())
    dense = (parsed.declaration.scaling_of(m) for m in modules if not structure.experts_of(m))
    return not parsed.is_mixed or len({_decoder(each) for each in dense if each}) <= 1


def _decoder(scaling: LayerScaling) -> object:
    """The same for scalings whose weights one config group can widen."""
    is_broadcast = scaling.block is None or scaling.block == (1, -1)
    return None if is_broadcast else (scaling.packed, scaling.block)


def in_servers(loader: Loader, parsed: ParsedCheckpoint) -> Iterator[Finding]:
    """Layers to which vLLM and SGLang give the wrong scheme, or which they cannot join."""
    yield from _groups_in_servers(loader, parsed)
    firsts: dict[str, Layer] = {}
    for name, layer in parsed.layers.items() if parsed.is_mixed else ():
        if not parsed.declaration.scaling_of(layer.weight.module):
            continue  # the config wrongly skips it, which is a finding of its own
        first = firsts.setdefault(unit_of(parsed.source, layer.weight.module), layer)
        if first.form != layer.form:
            cause = f"joins it with {first.weight.name}, which is quantized differently"
            yield loader.fault(name, "mixed-fusion", cause, "Give them one scheme")


def _groups_in_servers(loader: Loader, parsed: ParsedCheckpoint) -> Iterator[Finding]:
    """They take the first target in the config that names a layer, after they have fused it."""
    if not (groups := parsed.declaration.groups):
        return
    for name, layer in parsed.layers.items():
        module = layer.weight.module
        if unusual := unusual_type(parsed, layer):
            yield loader.doubt(name, f"{loader.name} is not known to take {unusual}", USE_CONVERT)
        if not (own := parsed.declaration.scaling_of(module)):
            continue
        if own not in groups.matching(module):
            cause = (
                f"only transformers' name for it is a target, and {loader.name} may have another"
            )
            yield loader.doubt(name, cause, REWRITE_CONFIG)
        elif groups.first_to_name(module) not in (own, None):
            cause = "takes the first target that matches it, whose group has another scheme"
            yield loader.fault(name, "wrong-group", cause, REWRITE_CONFIG)
        elif (fused := _fused_name(module)) and groups.first_to_name(fused) not in (own, None):
            cause = f"{loader.name} may look it up as {fused}, which has another scheme"
            yield loader.doubt(name, cause, REWRITE_CONFIG)


def _fused_name(module: str) -> str | None:
    parent, _, leaf = module.rpartition(".")
    return (
        f"{parent}.{_FUSED[leaf]}" if leaf in _FUSED and not structure.experts_of(module) else None
    )


def in_vllm(loader: Loader, parsed: ParsedCheckpoint, facts: vllm.Facts) -> Iterator[Finding]:
    """Layers whose config group it does not find. It matches targets as it does a skip list."""
    scaling_of = parsed.declaration.scaling_of
    if not ((groups := parsed.declaration.groups) and parsed.is_mixed):
        return
    unnamed = scaling_of("")  # what a module gets that no target names
    for name, layer in parsed.layers.items():
        module = layer.weight.module
        known = facts.known_as(vllm.pattern_of(module))
        if not known or (own := scaling_of(module)) in (unnamed, None):
            continue
        if own not in groups.matching(module):
            continue  # `in_servers` has doubted it
        needs = facts.skip_needs(parsed.support.vllm.skips_like, known)
        if needs == []:
            cause = "looks it up under a name that no target is known to match, and drops its scale"
            yield loader.fault(name, "cannot-be-named", cause, "Give all layers one scheme")
        elif absent := [n for n in vllm.filled(needs or (), module) if scaling_of(n) != own]:
            cause = f"looks for {absent[0]} among the targets of its config group"
            yield loader.fault(name, "wrong-group", cause, REWRITE_CONFIG)
