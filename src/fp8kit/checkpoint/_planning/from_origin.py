"""Chooses the producer of a layer whose source is quantized, or has an adapter merged in."""

from fp8kit._spec.scheme import scheme_of
from fp8kit.checkpoint._dialects.declaration import kind_of
from fp8kit.checkpoint._dialects.writer import Writer
from fp8kit.checkpoint._plan import LayerPlan
from fp8kit.checkpoint._planning import keeping
from fp8kit.checkpoint._planning.computed import as_tensor
from fp8kit.checkpoint._planning.from_checkpoint import stored_layer
from fp8kit.checkpoint._planning.merging import Measured, Stochastic
from fp8kit.checkpoint._planning.nearest import PowersOfTwo
from fp8kit.checkpoint._planning.origin import Origin


def from_origin(
    layer: LayerPlan, origin: Origin, writer: Writer, is_named: bool, weights_only: bool
) -> LayerPlan:
    """Revise the plan of a layer, which was made as for a plain wide source.

    Args:
        is_named: Whether the user named its scheme. If not, it may keep a block of any shape.
    """
    name, adapter, kind = layer.weight.name, origin.adapter, kind_of(layer.scheme)
    # Layers that share a scale are treated alike.
    is_shared = layer.scheme.block is None or layer.scheme.tensor_scale
    peers = layer.peers if is_shared else (layer.weight,)
    stored = [origin.stored.get(peer.name) for peer in peers]
    sources = [x for x in stored if x and x.weight.name not in adapter.replacements]
    is_quantized = len(sources) == len(peers)
    base = layer._replace(
        weight=origin.unmerged(layer.weight), peers=tuple(map(origin.unmerged, peers))
    )
    if all(
        x
        and x.kind == kind
        and not keeping.obstacle(x, writer)
        and (not is_named or x.scheme.block == scheme_of(kind).block)
        for x in stored
    ):
        kept = keeping.in_dialect(stored_layer(origin.stored[name]), origin.stored[name], writer)
        if is_quantized and len({x.factor for x in sources}) == 1:
            base = kept
            if kind == "tensor" and len({x.scale.read().tobytes() for x in sources}) > 1:
                peers = (layer.weight,)  # they share no scale in the source, and need none now
        # Its input is the same, even if its weight is rounded again.
        inputs = writer.input_rule(kept.scheme, None) if weights_only else kept.inputs
        if layer.inputs and layer.inputs.scale is not None:  # calibration is to measure it
            inputs, base = layer.inputs, base._replace(peers=layer.peers)
        base = base._replace(scheme=kept.scheme, inputs=inputs)
    elif is_quantized and kind == "nvfp4" and all(x.kind == "mxfp4" for x in sources):
        base = base._replace(values=PowersOfTwo())
    if not any(peer.name in adapter.updates for peer in peers):
        return base

    merged = base._replace(weight=origin.exact(layer.weight), peers=tuple(map(origin.exact, peers)))
    # FP8 values lie all over FP4's coarser steps, so there rounding to nearest keeps an update too.
    if any(x.scheme.format.bits <= layer.scheme.format.bits for x in sources):
        merged = merged._replace(values=Stochastic(base))
    if update := adapter.updates.get(name):
        before, added = (as_tensor(each, layer.weight) for each in (origin.before[name], update))
        merged = merged._replace(values=Measured(merged.values, before, added))
    return merged
