"""Remedies for what vLLM does not load. Each names only a form that the table shows it to load."""

from fp8kit._spec.messages import as_keywords
from fp8kit.checkpoint._checks.loaders.loader import USE_CONVERT
from fp8kit.checkpoint._dialects.declaration import BLOCK, Activations
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._dialects.registry import SUPPORT, writers
from fp8kit.checkpoint._model import vllm
from fp8kit.checkpoint._results import QUANTIZE_AGAIN

# Remedies name the dialect that `quantize` writes by default.
_WRITER = writers(one_file=False)[0]


class Advice:
    """The remedies for one checkpoint. A form must load in every part that is quantized in it."""

    def __init__(self, parsed: ParsedCheckpoint, facts: vllm.Facts) -> None:
        self._facts = facts
        layers = parsed.layers.values()
        parts = {part for layer in layers if (part := self._part_of(layer)) is not None}
        self._loading_forms = {
            form
            for form in vllm.survey().forms
            if parts and all(facts.loads(part, form) for part in parts)
        }
        self._whole_blocks = not any(n % BLOCK[0] for x in layers for n in x.weight.shape[-2:])
        # What `convert` asks of a source: matrices in E4M3 or FP4, all scaled alike.
        self._convertible = len({(x.kind, x.activations) for x in layers}) == 1 and all(
            len(x.weight.shape) == 2
            and (x.scheme.packed or x.scheme.format.name == "float8_e4m3fn")
            and (x.kind != "block" or (x.scheme.block == BLOCK and self._whole_blocks))
            and not x.fp8_inputs
            for x in layers
        )

    def loads(self, kind: str, activations: Activations) -> bool:
        """Whether the table shows that these layers load if fp8kit writes them so."""
        static = _WRITER.packed.input_scale[1:] if kind == "nvfp4" else _WRITER.input_scale_name
        inputs = static if activations == "static" else activations
        form = vllm.form_of(_WRITER.name, kind, _WRITER.scale_name, inputs)
        return form in self._loading_forms

    def another_form(self, layer: Layer) -> str:
        """The remedy for a layer that does not load as stored. `convert` is best: it is exact."""
        if self._convertible and self.loads(layer.kind, layer.activations):
            return f"{USE_CONVERT}, with `force=True` if transformers would not load that"
        return self.another_scheme(layer)

    def another_scheme(self, layer: Layer) -> str:
        """The remedy for a layer that must be quantized again, with the same inputs if possible."""
        kinds = ["channel", "tensor", *["block"] * self._whole_blocks]
        wanted: tuple[Activations, ...] = layer.activations, "dynamic"
        for activations in wanted:
            if kind := next((kind for kind in kinds if self.loads(kind, activations)), None):
                return _quantize_again(kind, activations, layer.activations)
        known = self._facts.known_as(vllm.pattern_of(layer.weight.module))
        if known and self._facts.skip_needs(SUPPORT[_WRITER.name].vllm.skips_like, known) != []:
            return "Leave it unquantized, or use another loader"
        return "Use another loader"

    def wide_inputs(self) -> str:
        """The remedy for a user who wants activations that vLLM never quantizes."""
        if kind := next((k for k in ("channel", "nvfp4") if self.loads(k, "none")), None):
            return _quantize_again(kind, "none", "none")
        return "Serve it on an older card, or use another loader"

    def _part_of(self, layer: Layer) -> str | None:
        """The part of the model that a layer is in once `quantize` has split stacks of experts."""
        known = self._facts.known_as(vllm.pattern_of(layer.weight.module))
        if known is None or known not in self._facts.scaled:
            return None
        if len(layer.weight.shape) != 3:
            return vllm.part_of(known)
        split = f"{known.rpartition('.')[0]}.#."
        return split if split in self._facts.forms else vllm.part_of(known, stacked=True)


def _quantize_again(kind: str, activations: Activations, before: Activations) -> str:
    switches = {"static": "static", "none": "weights_only"}
    options: dict[str, object] = {"scheme": kind, "dialect": _WRITER.name}
    if activations in switches:
        options[switches[activations]] = True
    remedy = f"{QUANTIZE_AGAIN} with {as_keywords(options)}"
    if before != activations and before in switches:
        remedy += f", and without `{switches[before]}`"
    return remedy
