"""Which scheme does each layer get? `quantize` writes the answer, and `evaluate` simulates it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, scheme_of, unpacked_scheme
from fp8kit.checkpoint._dialects.declaration import Activations
from fp8kit.checkpoint._dialects.declaration import SchemeName as SchemeName
from fp8kit.checkpoint._dialects.parse import parse
from fp8kit.checkpoint._dialects.registry import WRITERS
from fp8kit.checkpoint._dialects.writer import LayerParts
from fp8kit.checkpoint._files import FileTensor, Location, PathLike, Source, load, numbers, planned
from fp8kit.checkpoint._model import structure, vllm
from fp8kit.checkpoint._model.dtype import stated_dtype
from fp8kit.checkpoint._model.experts import unstack
from fp8kit.checkpoint._model.selection import Wishes as Wishes
from fp8kit.checkpoint._model.selection import select, skip_list, unit_of
from fp8kit.checkpoint._results import CheckpointError, Finding
from fp8kit.checkpoint._writing import gate

# No dialect but ComfyUI's can name another format, and loaders assume this one.
FORMAT = Format.of("e4m3fn")

# The state of delayed scaling, in a model that was saved in training. No loader has a use for it.
AMAX_HISTORY = ".amax_history"

_WIDE_REMEDIES = {
    "embedding": "No loader takes a scaled embedding",
    "not a Linear": "Loaders scale only Linear layers",
    "shared between layers": "Loaders tie weights, and not their scales",
    "fused with a skipped layer": "Loaders need fused layers all quantized or all wide",
    "fused experts": "transformers drops the scales of this model's experts in this dialect",
}


class Choice(NamedTuple):
    """What to write."""

    scheme: str
    dialect: str
    activations: Activations

    @property
    def options(self) -> dict[str, object]:
        """The keywords of `quantize` that ask for this."""
        weights_only = {"weights_only": True} if self.activations == "none" else {}
        return {"scheme": self.scheme, "dialect": self.dialect, **weights_only}

    def obstacle(self) -> str | None:
        """Why the dialect cannot express this, if it cannot."""
        writer = WRITERS[self.dialect]
        if self.scheme not in writer.kinds:
            kinds = ", ".join(writer.kinds)
            return f"the {self.dialect} dialect has no {self.scheme} scheme, only {kinds}"
        if self.activations == "static" and self.scheme in ("block", "mxfp8", "mxfp4"):
            return f"the {self.scheme} scheme has no static input scales"
        if self.activations == "none" and not writer.weights_only:
            return f"the {self.dialect} dialect cannot say `weights_only`"
        return None


class AssignedLayer(NamedTuple):
    """One weight that is to be quantized.

    Attributes:
        weight: The original.
        scheme: What a producer makes of it, with a byte for each code. The writer packs them.
        peers: The weights, this one included, that a per-tensor scale must cover.
        unit: A name shared by all layers that must be quantized together or not at all.
        parts: The tensors that replace it.
    """

    weight: FileTensor
    scheme: Scheme
    peers: tuple[FileTensor, ...]
    unit: str
    parts: LayerParts

    def read(self, rows: range | None = None) -> npt.NDArray[np.float32]:
        """The original's values, or those of a run of its rows."""
        height, width = self.weight.shape
        rows = range(height) if rows is None else rows
        words = self.weight.read(rows.start * width, len(rows) * width)
        return numbers.floats(words, self.weight.element).reshape(-1, width).copy()


@dataclass(frozen=True)
class Assignment:
    """`layers` and `skipped` go by tensor name, and `config` is the result's config.json."""

    source: Source
    choice: Choice
    wishes: Wishes
    layers: dict[str, AssignedLayer]
    skipped: dict[str, str]
    config: dict[str, Any] | None
    is_trained: bool

    @property
    def tensors(self) -> Iterator[FileTensor]:
        """All that the result holds."""
        for name, tensor in self.source.tensors.items():
            yield from self.layers[name].parts.tensors if name in self.layers else (tensor,)

    def with_cache_scales(self, scales: Mapping[str, float]) -> "Assignment":
        """The same with scales for cached keys and values, by names such as `attn.k_scale`."""
        writer, added = WRITERS[self.choice.dialect], {}
        last = list(self.source.shards)[-1]
        for name, value in scales.items():
            if not (stored := writer.cache_scale(name, planned(name, "float32", ()))):
                raise CheckpointError(f"the {writer.name} dialect has no scales for `kv_cache`")
            added[name] = stored._replace(path=last, content=np.float32(value).tobytes())
        schemes = [layer.scheme for layer in self.layers.values()]
        declared = replace(self.source, config=self.config).quantization
        extra = writer.extra_config(schemes, list(added.values()), {})
        return replace(
            self,
            source=replace(self.source, tensors=self.source.tensors | added),
            config=self.source.config_with(declared | extra),
        )

    def wide_share(self) -> list[Finding]:
        """A warning if so much stays wide that the result is larger than one would expect."""
        reasons: Counter[str] = Counter()
        for name, reason in self.skipped.items():
            reasons[reason] += self.source.tensors[name].nbytes
        total = reasons.total() + sum(layer.weight.nbytes for layer in self.layers.values())
        if reasons.total() <= total / 4:
            return []
        large = [(why, count) for why, count in reasons.most_common() if count >= total / 100]
        shares = ", ".join(f"{count / total:.0%} {why}" for why, count in large)
        cause = f"{reasons.total() / total:.0%} of the matrices' bytes stay wide ({shares})"
        main = reasons.most_common()[0][0]
        example = next(self.source.tensors[n] for n, why in self.skipped.items() if why == main)
        remedy = _WIDE_REMEDIES.get(main, "`include` overrides a default skip")
        if main.startswith("--skip"):
            remedy = "Skip less for a smaller result"
        elif WRITERS[self.choice.dialect].keeps(self.source, example) == main:
            remedy = "In this dialect, they must stay wide"
        largest = max(self.skipped, key=lambda name: self.source.tensors[name].nbytes)
        return [Finding("mostly-wide", largest, cause, remedy, "warning")]


def load_original(
    location: PathLike | Location | Source, remedy: str, rehearse: bool = False
) -> Source:
    """A model that is not quantized yet, with one matrix for each expert."""
    model = location if isinstance(location, Source) else load(location)
    if (parsed := parse(model)).is_quantized:
        raise CheckpointError(f"{model.path} is already quantized ({parsed.dialect}): {remedy}")
    gate.inspect_source(parsed, rehearse)
    weights = {name: t for name, t in model.tensors.items() if not name.endswith(AMAX_HISTORY)}
    return unstack(replace(model, tensors=weights))


def assign(source: Source, choice: Choice, wishes: Wishes, is_trained: bool = False) -> Assignment:
    """Decide what becomes of each tensor. Only headers are read.

    The scales of a model that `is_trained` keep their float32, and do not take the model's type.
    """
    source = unstack(source, choice.dialect)
    writer, preset = WRITERS[choice.dialect], unpacked_scheme(scheme_of(choice.scheme))
    chosen, skipped = select(
        source, wishes, lambda s, w: writer.keeps(s, w) or writer.misfit(w, preset)
    )
    for weight in chosen.values():  # `include` overrides the other reasons
        if misfit := writer.misfit(weight, preset):
            raise CheckpointError(f"{weight.name} has the shape {list(weight.shape)}, and {misfit}")
    if not chosen:
        reasons = ", ".join(dict.fromkeys(skipped.values()))
        why = f"every matrix is skipped ({reasons})" if skipped else "no 2-D tensor is a *.weight"
        raise CheckpointError(f"there is nothing to quantize in {source.path}: {why}")
    declared = stated_dtype(source.config) or source.setting("dtype", "torch_dtype")

    def assigned(weight: FileTensor) -> AssignedLayer:
        scheme, module = preset, weight.module
        if preset.scale_format == "float32" and not is_trained:
            own = "float32" if weight.element == "float64" else weight.element
            model_type = declared if declared in ("bfloat16", "float16") else own
            scheme = Scheme(FORMAT, preset.block, scale_format=writer.scale_type(model_type))
        group = vllm.fused_group(source, module) if writer.fuses else (module,)
        peers = tuple(chosen[member] for member in group if member in chosen)
        parts = writer.parts(weight, scheme, choice.activations)
        return AssignedLayer(weight, scheme, peers, unit_of(source, module), parts)

    kept = skip_list(source, (t for t in source.tensors.values() if chosen.get(t.module) is not t))
    quantized = [name for weight in chosen.values() for name in structure.aliases(weight, source)]
    quantization = writer.config(preset, choice.activations, list(dict.fromkeys(quantized)), kept)
    layers = {weight.name: assigned(weight) for weight in chosen.values()}
    config = quantization and source.config_with(quantization)
    return Assignment(source, choice, wishes, layers, skipped, config, is_trained)
