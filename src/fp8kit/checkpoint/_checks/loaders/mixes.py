"""What loaders get wrong in a checkpoint whose layers have different schemes."""

from collections.abc import Iterator

from fp8kit.checkpoint._checks.loaders.loader import Loader
from fp8kit.checkpoint._dialects.declaration import LayerScaling
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._model import structure, vllm
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._model.selection import unit_of
from fp8kit.checkpoint._results import Finding

_CONVERT = "Run `fp8kit convert`, which writes the configuration afresh"


def in_transformers(loader: Loader, parsed: ParsedCheckpoint) -> Iterator[Finding]:
    """Layers that it widens as it loads, by a config group that is not theirs."""
    declaration, known = parsed.declaration, architecture_of(parsed.source)
    if not (decoders := declaration.decoders) or decoders.groups < 2:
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
        elif known and place:
            for module in structure.modules_in(known.own, layer.weight):
                if own and declaration.scaling_of(module) not in (own, None):
                    cause = f"calls it {module}, to which the config gives another scheme"
                    yield loader.fault(name, "wrong-group", cause, _CONVERT)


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
    """Layers that become one module in vLLM and SGLang, and have different schemes."""
    firsts: dict[str, Layer] = {}
    for name, layer in parsed.layers.items() if parsed.is_mixed else ():
        if not parsed.declaration.scaling_of(layer.weight.module):
            continue  # the config wrongly skips it, which is a finding of its own
        first = firsts.setdefault(unit_of(parsed.source, layer.weight.module), layer)
        if first.form != layer.form:
            cause = f"joins it with {first.weight.name}, which is quantized differently"
            yield loader.fault(name, "mixed-fusion", cause, "Give them one scheme")


def in_vllm(loader: Loader, parsed: ParsedCheckpoint, facts: vllm.Facts) -> Iterator[Finding]:
    """Layers whose config group it does not find. It matches targets as it does a skip list."""
    scaling_of = parsed.declaration.scaling_of
    if not (parsed.declaration.decoders and parsed.is_mixed):
        return
    unnamed = scaling_of("")  # what a module gets that no target names
    for name, layer in parsed.layers.items():
        module = layer.weight.module
        known = facts.known_as(vllm.pattern_of(module))
        if not known or (own := scaling_of(module)) in (unnamed, None):
            continue
        needs = facts.skip_needs(parsed.support.vllm.skips_like, known)
        if needs == []:
            cause = "looks it up under a name that no target is known to match, and drops its scale"
            yield loader.fault(name, "cannot-be-named", cause, "Give all layers one scheme")
        elif absent := [n for n in vllm.filled(needs or (), module) if scaling_of(n) != own]:
            cause = f"looks for {absent[0]} among the targets of its config group"
            yield loader.fault(name, "wrong-group", cause, _CONVERT)
