"""The plan of a model that was trained in FP8: its layers' own schemes, inputs and codes."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import numpy.typing as npt

from fp8kit._ops.scaled_array import ScaledArray
from fp8kit._ops.scaling import dequantize
from fp8kit._spec import geometry
from fp8kit._spec.messages import and_more
from fp8kit._spec.scheme import Scheme, unpacked_scheme
from fp8kit.checkpoint._dialects.declaration import SchemeName
from fp8kit.checkpoint._dialects.registry import WRITERS, Dialect, writers
from fp8kit.checkpoint._files import FileTensor, PathLike, Source, folders, load
from fp8kit.checkpoint._files.safetensors import lay_out
from fp8kit.checkpoint._model.experts import unstack
from fp8kit.checkpoint._plan import UNMEASURED, InputRule, LayerPlan, Plan, Produced
from fp8kit.checkpoint._planning.mixes import REST
from fp8kit.checkpoint._planning.nearest import HEADROOM, not_finite, tensor_scale_for
from fp8kit.checkpoint._planning.prepared import Prepared, prepare
from fp8kit.checkpoint._results import CheckpointError, Finding
from fp8kit.checkpoint._writing.output import is_one_file


class TrainedLayer(NamedTuple):
    """How a layer, or a stack of experts, quantizes in evaluation.

    Attributes:
        quantize: Takes a matrix of its weight, and the largest magnitude that its scale covers.
        weight_amax: What a layer's tensor scale covers, in its weight and those that share it.
            It is 0 without one, and for experts.
        input_amax: That of its recent inputs, or 0 if none was recorded.
    """

    weights: Scheme
    inputs: Scheme | None
    quantize: Callable[[npt.NDArray[np.float32], float], ScaledArray]
    weight_amax: float
    input_amax: float

    @property
    def has_static_inputs(self) -> bool:
        """Whether loaders need a fixed tensor scale for its inputs."""
        return self.weights.tensor_scale and bool(self.inputs and self.inputs.tensor_scale)


class InMemory(NamedTuple):
    """A model in memory, seen as the checkpoint that saving it would give.

    Attributes:
        origins: For each tensor, even a part of a stack, the name in the model of its parameter.
    """

    source: Source
    origins: Mapping[str, str]


def in_memory(folder: Path, tensors: list[FileTensor], origins: Mapping[str, str]) -> InMemory:
    """`folder` has the model's configuration, if any, and the tensors have their `memory`."""
    (file := folder / folders.WEIGHTS).write_bytes(lay_out([], {})[0])
    named = {tensor.name: tensor._replace(path=file) for tensor in tensors}
    source = dataclasses.replace(load(folder), tensors=named)
    by_memory = {tensor.memory: origins[tensor.name] for tensor in tensors}
    forms = source, unstack(source), unstack(source, "any")  # the writer may split more stacks
    parts = (tensor for form in forms for tensor in form.tensors.values())
    return InMemory(source, {part.name: by_memory[part.memory] for part in parts})


def prepare_trained(
    model: InMemory,
    class_name: str,
    trained: Mapping[str, TrainedLayer],
    out: PathLike,
    dialect: Dialect | None,
    weights_only: bool,
    **options: Any,
) -> Prepared:
    """As `prepare`. The `trained` layers go by their parameters' names."""
    source, origins = model
    kinds = {layer.weights: _kind(layer.weights) for layer in trained.values()}
    to_one_file = is_one_file(Path(out))
    one_file_kinds = [kind for writer in writers(one_file=True) for kind in writer.kinds]
    if source.config is None and not (to_one_file and {*kinds.values()} <= {*one_file_kinds}):
        raise CheckpointError(
            f"a {class_name} is no model of transformers, and has no config.json. So it needs one "
            f".safetensors file, which takes {' or '.join(map(repr, one_file_kinds))} weights"
        )
    # Servers round fused layers again to share a tensor's scale, so each row gets a copy of it.
    likely = WRITERS.get(dialect or "") or writers(one_file=to_one_file)[0]
    if "channel" in likely.kinds:
        kinds = {scheme: "channel" if kind == "tensor" else kind for scheme, kind in kinds.items()}
    rest = kinds[next(iter(trained.values())).weights]
    layers = {name: trained[origin] for name, origin in origins.items() if origin in trained}
    # Where a stack is among the layers, so are its matrices, whose names the plan will have.
    matrices = unstack(unstack(source), likely.name).tensors
    others = {
        matrices[name].module: kinds[layer.weights]
        for name, layer in layers.items()
        if name in matrices and kinds[layer.weights] != rest
    }
    has_inputs = not weights_only and any(layer.inputs for layer in layers.values())
    is_static = all(layer.has_static_inputs for layer in layers.values())
    prepared = prepare(
        source,
        out,
        scheme=others | {REST: rest},
        dialect=dialect,
        wide=dict.fromkeys(sorted(origins.keys() - layers.keys()), "not trained in FP8"),
        is_trained=True,
        activations=("static" if is_static else "dynamic") if has_inputs else "none",
        **options,
    )
    # A matrix that only `include` asks for is quantized as the others are.
    layers = dict.fromkeys(prepared.plan.layers, next(iter(trained.values()))) | layers
    values, writer = _OwnCodes(layers, origins), prepared.draft.form.writer

    def as_trained(layer: LayerPlan) -> LayerPlan:
        own = layers[layer.weight.name]
        scheme, scale = own.inputs if has_inputs else None, None
        if scheme and own.has_static_inputs:
            amax = max(layers.get(peer.name, own).input_amax for peer in layer.peers)
            scale = tensor_scale_for(scheme, HEADROOM * amax) if amax else UNMEASURED
        inputs = InputRule(unpacked_scheme(scheme), scale) if scheme else None
        return layer._replace(inputs=writer.input_rule(layer.scheme, inputs), values=values)

    plan = prepared.plan.with_layers(as_trained)
    scales = {name: layer.inputs.scale for name, layer in plan.layers.items() if layer.inputs}
    if unseen := [name for name, scale in scales.items() if scale is UNMEASURED]:
        raise CheckpointError(
            f"4-bit inputs need a measured scale, and {and_more(unseen)} has had no input since it "
            "was converted or loaded: run the model on some typical batches, or pass "
            "`weights_only=True`"
        )
    prepared = prepared.revised(plan, ["pass `weights_only=True`"])
    findings = [
        x for x in prepared.findings if x.code != "weights-only" or not any(scales.values())
    ]
    findings += _fused_layers(plan, layers, origins, prepared.forced)
    if prepared.draft.form.activations != "none":
        findings += _changed_inputs(plan, layers)
    wide = {name: why for name, why in plan.skipped.items() if name in layers}
    wide |= dict.fromkeys(trained.keys() - origins.values(), "it is saved under another name")
    remedy = "Name it in `convert`'s skip, so that training sees what is served"
    for name, why in sorted(wide.items()):
        cause = f"it was trained in FP8, and is stored wide ({why})"
        findings.append(Finding("stored-wide", name, cause, remedy, "warning"))
    return prepared._replace(findings=findings)


def _kind(scheme: Scheme) -> SchemeName:
    kinds: tuple[SchemeName, ...] = get_args(SchemeName)
    # Blocks of several rows can be stored as blocks of one, each with a copy of the scale.
    flat = dataclasses.replace(scheme, block=scheme.block and scheme.block[-1:], packed=False)
    for wanted, kind in itertools.product((unpacked_scheme(scheme), flat), kinds):
        if unpacked_scheme(Scheme.of(kind)) == wanted:
            return kind
    raise CheckpointError(f"loaders take the weights of {', '.join(kinds)}; got {scheme!r}")


def _changed_inputs(plan: Plan, trained: Mapping[str, TrainedLayer]) -> Iterator[Finding]:
    for name, layer in plan.layers.items():
        used, served = trained[name].inputs, layer.inputs and layer.inputs.scheme
        if (used and unpacked_scheme(used)) != served:
            cause = (
                f"it was trained with inputs in {used!r}, which loaders do not take beside these "
                f"weights, so its inputs {f'are declared as {served!r}' if served else 'stay wide'}"
            )
            remedy = "Measure the result with `fp8kit evaluate --against`"
            yield Finding("activations-changed", name, cause, remedy, "warning")


def _fused_layers(
    plan: Plan, trained: Mapping[str, TrainedLayer], origins: Mapping[str, str], force: bool
) -> list[Finding]:
    """The layers that were trained with a scale of their own, where servers want a shared one."""

    def owner(peer: FileTensor) -> object:
        return trained[peer.name].weight_amax or origins[peer.name]

    fused = [
        name
        for name, layer in plan.layers.items()
        if layer.scheme.block is None or layer.scheme.tensor_scale
        if len(set(map(owner, layer.peers))) > 1
    ]
    apart = [name for name in fused if plan.layers[name].scheme.tensor_scale]
    if apart and not force:
        raise CheckpointError(
            f"vLLM needs one tensor scale for layers that it fuses, and {and_more(apart)} has its "
            "own: call `convert` on the whole model, or pass `force=True` for transformers alone"
        )
    cause = "vLLM and SGLang fuse it with other layers, and then change its values to fit one scale"
    remedy = "Load it in transformers, which keeps them"
    return [Finding("rounded-again", name, cause, remedy, "warning") for name in fused]


class _OwnCodes(NamedTuple):
    """The producer that quantizes each weight as its layer does."""

    layers: Mapping[str, TrainedLayer]
    origins: Mapping[str, str]
    name: str = "trained"

    def produce(self, layer: LayerPlan) -> Iterator[Callable[[], Produced]]:
        yield lambda: self._quantize(layer)

    def _quantize(self, layer: LayerPlan) -> Produced:
        weight, name = layer.read(), layer.weight.name
        if not np.isfinite(weight).all():
            raise not_finite(layer.weight)
        # An expert's gate and up matrices are stored apart, and were trained as one.
        together = [peer for peer in layer.peers if self.origins[peer.name] == self.origins[name]]
        height = geometry.block_at_rank(self.layers[name].weights, 2)[0]
        if len(together) > 1 and len(weight) % height:
            raise CheckpointError(
                f"{name} was trained as part of a larger matrix, whose blocks of {height} rows "
                f"cross its {len(weight)}: train it with blocks of one row"
            )
        amax = max(float(np.abs(layer._replace(weight=each).read()).max()) for each in together)
        scaled = self.layers[name].quantize(weight, amax)
        error, norm = (
            float(np.square(x, dtype=float).sum()) for x in (dequantize(scaled) - weight, weight)
        )
        if layer.scheme != scaled.scheme:  # a scale of several rows is stored for each
            height = geometry.block_shape(scaled.scheme, weight.shape)[0]
            scale = scaled.scale[np.arange(len(weight)) // height]
            scaled = ScaledArray(scaled.data, scale, layer.scheme, tensor_scale=scaled.tensor_scale)
        return Produced(scaled, squares=(error, norm))
