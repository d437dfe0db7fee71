"""The plan that a user's options give: which layers are quantized, and under which scheme."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from fp8kit._spec.scheme import Scheme, scheme_of, unpacked_scheme
from fp8kit.checkpoint._dialects.declaration import FP4_KINDS, Activations, kind_of
from fp8kit.checkpoint._dialects.parse import parse
from fp8kit.checkpoint._dialects.registry import WRITERS
from fp8kit.checkpoint._dialects.writer import Writer
from fp8kit.checkpoint._files import FileTensor, Location, PathLike, Source, load
from fp8kit.checkpoint._model import vllm
from fp8kit.checkpoint._model.dtype import stated_dtype
from fp8kit.checkpoint._model.experts import unstack
from fp8kit.checkpoint._model.selection import FUSED_WITH_SKIPPED, Selection, select
from fp8kit.checkpoint._plan import UNMEASURED, InputRule, LayerPlan, Plan
from fp8kit.checkpoint._planning import mixes
from fp8kit.checkpoint._planning.nearest import RoundToNearest, Scales
from fp8kit.checkpoint._results import CheckpointError, Finding
from fp8kit.checkpoint._writing import gate

# The state of delayed scaling, in a model that was saved in training. No loader has a use for it.
_AMAX_HISTORY = ".amax_history"

_ONLY_DYNAMIC = ("block", "mxfp8", "mxfp4")  # the schemes that have no static input scales

_WIDE_REMEDIES = {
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
        return list(dict.fromkeys([self.scheme, *(kind for _, kind in self.mix)]))

    @property
    def options(self) -> dict[str, object]:
        """The keywords of `quantize` that ask for this."""
        weights_only = {"weights_only": True} if self.activations == "none" else {}
        scheme = dict(self.mix) | {mixes.REST: self.scheme} if self.mix else self.scheme
        return {"scheme": scheme, "dialect": self.dialect, **weights_only}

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
        if self.activations == "static" and set(self.kinds) <= set(_ONLY_DYNAMIC):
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
    """

    forms: tuple[Form, ...]
    selection: Selection = Selection()
    activations: Activations = "dynamic"
    scales: Scales | None = None
    is_trained: bool = False


def load_original(
    location: PathLike | Location | Source, remedy: str, rehearse: bool = False
) -> Source:
    """A model that is not quantized yet, with one matrix for each expert."""
    model = location if isinstance(location, Source) else load(location)
    if (parsed := parse(model)).is_quantized:
        raise CheckpointError(f"{model.path} is already quantized ({parsed.dialect}): {remedy}")
    gate.inspect_source(parsed, rehearse)
    weights = {name: t for name, t in model.tensors.items() if not name.endswith(_AMAX_HISTORY)}
    return unstack(replace(model, tensors=weights))


def plan_from_options(source: Source, form: Form, request: Request) -> Plan:
    """Decide what becomes of each tensor, with plain rounding. Only headers are read."""
    source, writer = unstack(source, form.dialect), form.writer
    matched, kinds = mixes.patterns_by_weight(source, form.mix), dict(form.mix)
    presets = {kind: scheme_of(kind) for kind in form.kinds}

    def kind_for(weight: FileTensor) -> str:
        return kinds[matched[weight.name]] if weight.name in matched else form.scheme

    def misfit(weight: FileTensor) -> str | None:
        return writer.misfit(weight, presets[kind_for(weight)])

    chosen, skipped = select(
        source, request.selection, lambda s, w: writer.keeps(s, w) or misfit(w)
    )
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
        return LayerPlan(weight, scheme, inputs[kind], values, peers, preset.packed)

    return Plan(source, {weight.name: layer_for(weight) for weight in chosen.values()}, skipped)


def mostly_wide(plan: Plan, writer: Writer) -> list[Finding]:
    """A warning if so much stays wide that the result is larger than one would expect."""
    tensors, skipped = plan.source.tensors, plan.skipped
    reasons: Counter[str] = Counter()
    for name, reason in skipped.items():
        reasons[reason] += tensors[name].nbytes
    total = reasons.total() + sum(layer.weight.nbytes for layer in plan.layers.values())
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
    largest = max(skipped, key=lambda name: tensors[name].nbytes)
    return [Finding("mostly-wide", largest, cause, remedy, "warning")]
