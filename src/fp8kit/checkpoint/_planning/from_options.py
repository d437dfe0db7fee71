"""The plan that a user's options give: which layers are quantized, and under which scheme."""

from collections import Counter
from typing import NamedTuple

from fp8kit._spec.scheme import Scheme, scheme_of, unpacked_scheme
from fp8kit.checkpoint._dialects.declaration import FP4_KINDS, Activations, kind_of
from fp8kit.checkpoint._dialects.registry import WRITERS
from fp8kit.checkpoint._dialects.writer import Writer
from fp8kit.checkpoint._files import FileTensor, Source
from fp8kit.checkpoint._model import diffusers, structure, vllm
from fp8kit.checkpoint._model.dtype import stated_dtype
from fp8kit.checkpoint._model.experts import unstack
from fp8kit.checkpoint._model.selection import FUSED_WITH_SKIPPED, Selection, select
from fp8kit.checkpoint._plan import UNMEASURED, InputRule, LayerPlan, Plan
from fp8kit.checkpoint._planning import keeping, mixes
from fp8kit.checkpoint._planning.nearest import RoundToNearest, Scales
from fp8kit.checkpoint._planning.origin import Origin
from fp8kit.checkpoint._results import CheckpointError, Finding

# In place of a scheme's name: each layer stays as the source has it, quantized or wide.
AS_STORED = "as stored"
_WIDE_IN_SOURCE = "wide in the source"
WIDE_IN_BUDGET = "the budget has room for it"
# The roles that stay wide by custom alone. If the source has such a layer quantized, it stays so.
_WIDE_BY_CUSTOM = (
    "output head",
    "vision or audio tower",
    "projector",
    "gate",
    "outside the blocks",
)
_ONLY_DYNAMIC = ("block", "mxfp8", "mxfp4")  # the schemes that have no static input scales

_WIDE_REMEDIES = {
    _WIDE_IN_SOURCE: "Name a `scheme` for them to quantize them too",
    "embedding": "No loader takes a scaled embedding",
    "not a Linear": "Loaders scale only Linear layers",
    "shared between layers": "Loaders tie weights, and not their scales",
    FUSED_WITH_SKIPPED: "Loaders need fused layers all quantized or all wide",
    "fused experts": "transformers drops the scales of this model's experts in this dialect",
}


class Form(NamedTuple):
    """How the quantized layers are stored. `scheme` is for those that `mix` does not match."""

    scheme: str
    dialect: str
    activations: Activations
    mix: mixes.Mix = ()

    @property
    def writer(self) -> Writer:
        return WRITERS[self.dialect]

    @property
    def kinds(self) -> list[str]:
        """The names of its schemes."""
        kinds = dict.fromkeys([self.scheme, *(kind for _, kind in self.mix)])
        return [kind for kind in kinds if kind != AS_STORED]

    @property
    def options(self) -> dict[str, object]:
        """The keywords of `quantize` that ask for this."""
        weights_only = {"weights_only": True} if self.activations == "none" else {}
        if self.scheme == AS_STORED:
            schemes: dict[str, object] = {"scheme": dict(self.mix)} if self.mix else {}
        else:
            schemes = {
                "scheme": dict(self.mix) | {mixes.REST: self.scheme} if self.mix else self.scheme
            }
        return {**schemes, "dialect": self.dialect, **weights_only}

    def inputs_beside(self, preset: Scheme) -> InputRule | None:
        """The input rule of its layers under one scheme: static only where that scheme can be."""
        kind, wanted = kind_of(preset), self.activations
        if wanted == "static" and kind in _ONLY_DYNAMIC:
            wanted = "dynamic"
        if kind in FP4_KINDS:
            wanted = self.writer.activations(wanted, kind)
        usual = InputRule.beside(preset, UNMEASURED if wanted == "static" else None)
        return self.writer.input_rule(preset, None if wanted == "none" else usual)

    def obstacle(self) -> str | None:
        """Why the dialect cannot express this, if it cannot."""
        for kind in (kind for kind in self.kinds if kind not in self.writer.kinds):
            kinds = ", ".join(self.writer.kinds)
            return f"the {self.dialect} dialect has no {kind} scheme, only {kinds}"
        if len(self.kinds) > 1 and not self.writer.mixes:
            return f"the {self.dialect} dialect declares one scheme for all layers"
        if self.activations == "static" and self.kinds and set(self.kinds) <= set(_ONLY_DYNAMIC):
            return f"the {' or '.join(self.kinds)} scheme has no static input scales"
        if self.activations == "none" and not self.writer.weights_only:
            return f"the {self.dialect} dialect cannot say `weights_only`"
        return None


class Request(NamedTuple):
    """What the user asked for. Unlike a `Form`, it may leave the scheme and the dialect open.

    Attributes:
        forms: Those that fit the options, the preferred one first.
        activations: As they were asked for. A form may have to leave them wide.
        is_trained: Whether training has fixed the scheme, and the scales as float32.
        origin: What lies behind the model, if its source is quantized or an adapter is merged.
    """

    forms: tuple[Form, ...]
    selection: Selection = Selection()
    activations: Activations = "dynamic"
    scales: Scales | None = None
    is_trained: bool = False
    origin: Origin = Origin()


def plan_from_options(source: Source, form: Form, request: Request) -> Plan:
    """Decide what becomes of each tensor, with plain rounding. Only headers are read."""
    source, writer = unstack(source, form.dialect), form.writer
    if writer.library == diffusers.LIBRARY:
        source = diffusers.with_current_names(source)
    matched, kinds = mixes.patterns_by_weight(source, form.mix), dict(form.mix)
    origin, stored = request.origin, request.origin.stored
    presets = {k: scheme_of(k) for k in {*form.kinds, *(layer.kind for layer in stored.values())}}
    unusual = {n for n in stored if structure.role_of(source.tensors[n], source) in _WIDE_BY_CUSTOM}

    def named_kind(weight: FileTensor) -> str:
        if weight.name in matched:
            return kinds[matched[weight.name]]
        return AS_STORED if weight.name in unusual else form.scheme

    def kind_for(weight: FileTensor) -> str:
        kind = named_kind(weight)
        return stored[weight.name].kind if kind == AS_STORED and weight.name in stored else kind

    def misfit(weight: FileTensor) -> str | None:
        kind = kind_for(weight)
        return _WIDE_IN_SOURCE if kind == AS_STORED else writer.misfit(weight, presets[kind])

    chosen, skipped = select(
        source, request.selection, lambda s, w: writer.keeps(s, w) or misfit(w), unusual
    )
    for weight in (w for w in chosen.values() if named_kind(w) == AS_STORED) if stored else ():
        layer = stored.get(weight.name)
        if cause := keeping.obstacle(layer, writer) if layer else f"it is {_WIDE_IN_SOURCE}":
            raise CheckpointError(f"{weight.name} needs a `scheme` to be named for it: {cause}")
    for weight in chosen.values():  # `include` overrides the other reasons
        if cause := misfit(weight):
            raise CheckpointError(f"{weight.name} has the shape {list(weight.shape)}, and {cause}")
    if not request.is_trained:  # there, a warning names each trained layer that stays wide
        mixes.require_all_used(form.mix, matched, skipped, request.selection)
    if form.mix and writer.fuses:
        mixes.require_whole_units(source, {m: kind_for(w) for m, w in chosen.items()})
    if not chosen:
        reasons = ", ".join(dict.fromkeys(skipped.values()))
        why = f"every matrix is skipped ({reasons})" if skipped else "no 2-D tensor is a *.weight"
        raise CheckpointError(f"there is nothing to quantize in {source.path}: {why}")
    declared = stated_dtype(source.config) or source.setting("dtype", "torch_dtype")
    inputs = {kind: form.inputs_beside(preset) for kind, preset in presets.items()}
    unpacked = {kind: unpacked_scheme(preset) for kind, preset in presets.items()}
    values = RoundToNearest(request.scales)

    def layer_for(weight: FileTensor) -> LayerPlan:
        kind, module = kind_for(weight), weight.module
        preset, scheme = presets[kind], unpacked[kind]
        if preset.scale_format == "float32" and not request.is_trained:
            own = "float32" if weight.element == "float64" else weight.element
            model_type = declared if declared in ("bfloat16", "float16") else own
            scheme = Scheme(preset.format, preset.block, scale_format=writer.scale_type(model_type))
        group = vllm.fused_group(source, module) if writer.fuses else (module,)
        peers = tuple(chosen[member] for member in group if member in chosen)
        layer = LayerPlan(weight, scheme, inputs[kind], values, peers, preset.packed)
        if not origin.before:
            return layer
        from fp8kit.checkpoint._planning.from_origin import from_origin  # plain runs start sooner

        is_named = named_kind(weight) != AS_STORED
        # Under nvfp4, a form leaves inputs wide for want of a scale, which the source may have.
        weights_only = form.activations == request.activations == "none"
        return from_origin(layer, origin, writer, is_named, weights_only)

    cache = keeping.cache_scales(origin.parsed, writer) if origin.parsed else {}
    return Plan(source, {w.name: layer_for(w) for w in chosen.values()}, skipped, cache)


def mostly_wide(plan: Plan, writer: Writer) -> list[Finding]:
    """A warning if so much stays wide that the result is larger than one would expect."""
    tensors, skipped = plan.source.tensors, plan.skipped
    reasons: Counter[str] = Counter()
    for name, reason in skipped.items():
        reasons[reason] += tensors[name].nbytes
    total = reasons.total() + sum(tensors[name].nbytes for name in plan.layers)
    del reasons[WIDE_IN_BUDGET]
    if reasons.total() <= total / 4:
        return []
    large = [(why, count) for why, count in reasons.most_common() if count >= total / 100]
    shares = ", ".join(f"{count / total:.0%} {why}" for why, count in large)
    cause = f"{reasons.total() / total:.0%} of the matrices' bytes stay wide ({shares})"
    main = reasons.most_common()[0][0]
    example = next(tensors[name] for name, why in skipped.items() if why == main)
    remedy = _WIDE_REMEDIES.get(main, "`include` overrides a default skip")
    if main.startswith("--skip"):
        remedy = "Skip less for a smaller result"
    elif writer.keeps(plan.source, example) == main:
        remedy = "In this dialect, they must stay wide"
    largest = max(
        (n for n, why in skipped.items() if why in reasons), key=lambda name: tensors[name].nbytes
    )
    return [Finding("mostly-wide", largest, cause, remedy, "warning")]
