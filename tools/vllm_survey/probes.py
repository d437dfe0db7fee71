"""Finds one architecture's facts, by loading variants of a tiny checkpoint in vLLM."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fp8kit.checkpoint._files import FileTensor, Source, planned
from fp8kit.checkpoint._model.architecture import is_matrix
from fp8kit.checkpoint._model.vllm import filled, part_of, pattern_of

from vllm_survey.forms import BLOCK, CHANNEL, FORMS, Form
from vllm_survey.rehearsal import Outcome, Parameter, Vllm

# The forms in which the model is built to see what each layer becomes.
_MAIN_FORMS = CHANNEL, BLOCK
_EXPERT_MATRICES = "gate_proj", "up_proj", "down_proj"

Unit = list[FileTensor]  # stored tensors that become one matrix, in order


class NotRehearsedError(Exception):
    """Nothing can be learnt of an architecture."""


class Probes:
    """The experiments on one sample. `log` is told why each failed load failed."""

    def __init__(self, vllm: Vllm, sample: Source, log: Callable[[str], None]) -> None:
        self.vllm, self.sample, self.log = vllm, sample, log
        self.original = vllm.load(sample.config, sample.tensors.values())
        if self.original.error:
            raise NotRehearsedError(self.original.error)
        for name in sorted(self.original.unfilled):
            if (
                (found := self.original.parameters[name]).ndim > 1
                and found.prefix
                and not found.is_table
            ):
                raise NotRehearsedError(f"the sample does not fill {name}")
        self.matrices = [tensor for tensor in sample.tensors.values() if self._is_matrix(tensor)]
        if not self.matrices:
            raise NotRehearsedError("it loads no matrix")
        self.built = {form: self._build(form, []) for form in _MAIN_FORMS}
        if all(errors := [outcome.error for outcome in self.built.values()]):
            raise NotRehearsedError(f"quantized: {errors[0]}")
        self.built = {form: outcome for form, outcome in self.built.items() if not outcome.error}
        self.scaled = [
            tensor
            for tensor in self.matrices
            if all(self._is_fp8(tensor, outcome) for outcome in self.built.values())
        ]
        self.wide = [tensor for tensor in self.matrices if tensor not in self.scaled]
        self._controls: dict[str, bool] = {}
        self.skip = {form.dialect: self._skip_names(form) for form in self.built}

    def facts(self) -> dict[str, Any]:
        """What `fp8kit.checkpoint._model.vllm.Facts` describes."""
        scaled = self._units(self.scaled)
        stacks = [tensor for tensor in self.scaled if len(tensor.shape) == 3]
        experts = self._per_expert(stacks)
        merged = [
            pattern_of(first.module)
            for first, *others in scaled
            if not others and self._parameter(first).outputs > 1
        ]
        facts = {
            "scaled": _packed(scaled + experts),
            "wide": _packed(self._units(t for t in self.wide if len(t.shape) == 2)),
            "dropped": self._dropped(),
            "merged": sorted(set(merged)),
            "skip": {dialect: names for dialect, names in self.skip.items() if names},
            "widened": {str(form): found for form in self.built if (found := self._widened(form))},
            "forms": self._forms(scaled, stacks, experts),
        }
        return {key: value for key, value in facts.items() if value}

    def _is_matrix(self, tensor: FileTensor) -> bool:
        if tensor.name not in self.original.places or self._parameter(tensor).is_table:
            return False
        if len(tensor.shape) == 3:
            return "w13_" in (name := self._parameter_name(tensor)) or "w2_" in name
        return is_matrix(tensor)

    def _parameter_name(self, tensor: FileTensor) -> str:
        return self.original.places[tensor.name][0].parameter

    def _parameter(self, tensor: FileTensor) -> Parameter:
        return self.original.parameters[self._parameter_name(tensor)]

    def _is_fp8(self, tensor: FileTensor, outcome: Outcome) -> bool:
        return any(map(outcome.is_fp8, self.original.places[tensor.name]))

    def _build(self, form: Form, kept: list[str]) -> Outcome:
        return self.vllm.load(self.sample.config_with(form.settings(kept)))

    def _units(self, tensors: Iterable[FileTensor]) -> list[Unit]:
        units: dict[tuple[str, str], Unit] = defaultdict(list)
        for tensor in sorted(tensors, key=lambda t: self.original.places[t.name][0].offset):
            # Experts share a parameter, and only those with the same numbers share a matrix.
            numbered = re.match(r"(.*\.\d+\.)?", tensor.name)
            units[self._parameter_name(tensor), numbered[0] if numbered else ""].append(tensor)
        return list(units.values())

    def _per_expert(self, stacks: list[FileTensor]) -> list[Unit]:
        """Stacks of gated experts as one matrix each, which is how most FP8 files have them."""
        hidden = self.sample.count("hidden_size") or 1
        units = []
        for stack in stacks:
            parent, _, leaf = stack.name.rpartition(".")
            if leaf == "down_proj" and f"{parent}.gate_up_proj" in self.sample.tensors:
                inner = stack.size // stack.shape[0] // hidden
                shapes = (inner, hidden), (inner, hidden), (hidden, inner)
                for expert in range(stack.shape[0]):
                    gate, up, down = (
                        planned(f"{parent}.{expert}.{name}.weight", stack.element, shape)
                        for name, shape in zip(_EXPERT_MATRICES, shapes, strict=True)
                    )
                    units += [[gate, up], [down]]
        return units

    def _skip_names(self, form: Form) -> dict[str, list[str]]:
        """Skip every layer by its own name, and try other names for those that stay quantized."""
        own = [tensor.module for tensor in self.matrices]

        def still_quantized(tensors: list[FileTensor], more: list[str]) -> list[FileTensor]:
            outcome = self._build(form, own + more)
            return [t for t in tensors if outcome.error or self._is_fp8(t, outcome)]

        left = still_quantized([t for t in self.matrices if self._is_fp8(t, self.built[form])], [])
        needs: dict[str, list[str]] = {pattern_of(tensor.module): [] for tensor in left}
        for dropped in range(3):  # vLLM may put a prefix before each name on the list
            for experts in (False, True):
                if not left:
                    return dict(sorted(needs.items()))
                tried = {t: self._names_in_vllm(t, form, dropped, experts) for t in left}
                more = [name for t in left for name in filled(tried[t], t.module)]
                left = still_quantized(left, more)
                needs |= {
                    pattern_of(t.module): names for t, names in tried.items() if t not in left
                }
        return dict(sorted(needs.items()))

    def _names_in_vllm(
        self, tensor: FileTensor, form: Form, dropped: int, experts: bool
    ) -> list[str]:
        """Patterns for what a layer calls itself, if that name is not another layer's too."""
        parameters = self.built[form].parameters
        if (parameter := parameters.get(self._parameter_name(tensor))) is None:
            return []
        layers = {
            n.rpartition(".")[0] for n, p in parameters.items() if p.prefix == parameter.prefix
        }
        name = ".".join(parameter.prefix.split(".")[dropped:])
        pattern = pattern_of(name)
        if not name or len(layers) > 1 or pattern.count("#") > pattern_of(tensor.module).count("#"):
            return []
        if filled([pattern], tensor.module) != [name]:
            return []
        return [f"{pattern}.0.{matrix}" for matrix in parameter.matrices] if experts else [pattern]

    def _mark(
        self, form: Form, chosen: list[FileTensor], replaced: Iterable[FileTensor] = ()
    ) -> str:
        """Quantize only some tensors: "y" if that loads, "n" if not, and "?" if it is unclear."""
        gone = {tensor.name for tensor in (*chosen, *replaced)}
        needs = self.skip.get(form.dialect, self.skip.get(BLOCK.dialect, {}))
        others = [tensor for tensor in self.matrices if tensor.name not in gone]
        # A layer that cannot be skipped would fail every trial but its own.
        stuck = [t for t in others if needs.get(pattern_of(t.module)) == [] and len(t.shape) == 2]
        gone |= {tensor.name for tensor in stuck}
        kept = [
            name
            for t in self.sample.tensors.values()
            if t.name not in gone and (t in others or _is_head(t))
            for name in (t.module, *filled(needs.get(pattern_of(t.module), ()), t.module))
        ]
        outcome = self.vllm.load(
            self.sample.config_with(form.settings(list(dict.fromkeys([*kept, "lm_head"])))),
            [
                *(tensor for name, tensor in self.sample.tensors.items() if name not in gone),
                *(part for tensor in chosen + stuck for part in form.tensors(tensor)),
            ],
        )
        if not (wrong := outcome.wrong(self.original)):
            return "y"
        first = chosen[0].name if chosen else "nothing"
        self.log(f"{form}, {first}: {' '.join(next(iter(wrong.items())))}")
        telling = chosen and not outcome.inconclusive
        return "n" if telling and self._loads_unchanged(form.dialect) else "?"

    def _loads_unchanged(self, dialect: str) -> bool:
        """If it does not with every layer skipped, a failure says nothing of the layers tried."""
        if dialect not in self._controls:
            form = next(form for form in FORMS if form.dialect == dialect)
            self._controls[dialect] = self._mark(form, []) == "y"
        return self._controls[dialect]

    def _forms(
        self, scaled: list[Unit], stacks: list[FileTensor], experts: list[Unit]
    ) -> dict[str, str]:
        marks: dict[str, str] = defaultdict(str)
        flat = [unit for unit in scaled if len(unit[0].shape) == 2]
        for form in FORMS:
            parts = {part: list(self._fitting(form, units)) for part, units in _parts(flat).items()}
            everything = [tensor for tensors in parts.values() for tensor in tensors]
            whole = self._mark(form, everything) if everything else "?"
            for part, tensors in parts.items():
                settled = whole == "y" or tensors == everything
                marks[part] += (
                    "?" if not tensors else whole if settled else self._mark(form, tensors)
                )
            if stacks:
                mark = self._mark(form, stacks) if form.has_stacks else "?"
                for part in {part_of(pattern_of(stack.module), stacked=True) for stack in stacks}:
                    marks[part] += mark
            if experts:
                mark = self._mark(form, [tensor for unit in experts for tensor in unit], stacks)
                for part in _parts(experts):
                    marks[part] += mark
        return dict(sorted(marks.items()))

    def _fitting(self, form: Form, units: list[Unit]) -> Iterator[FileTensor]:
        """Without the layers whose tiny size is what a form would fail on."""
        for unit in units:
            split = unit[:-1] or unit[: self._parameter(unit[0]).outputs - 1]
            ragged = {
                "block": any(t.shape[0] % 128 for t in split) or unit[0].shape[1] % 128,
                "mxfp8": unit[0].shape[1] % 32,
                "mxfp4": unit[0].shape[1] % 32,
                "nvfp4": unit[0].shape[1] % 16,
            }
            if not ragged.get(form.kind):
                yield from unit

    def _dropped(self) -> list[str]:
        """The layers that vLLM has no use for, if it has none for their scales either.

        Numbered ones do not count: it may drop the last of a tower's layers, and use the others.
        """
        unused = [
            tensor
            for name, tensor in self.sample.tensors.items()
            if is_matrix(tensor)
            and name not in self.original.places
            and "#" not in pattern_of(name)
        ]
        harmless = unused and all(self._mark(form, unused) == "y" for form in self.built)
        return sorted({pattern_of(tensor.module) for tensor in unused}) if harmless else []

    def _widened(self, form: Form) -> list[str]:
        """The wide layers, among scaled ones, that load from FP8 nevertheless."""
        parts = _parts([[tensor] for tensor in self.scaled]).keys() - {""}
        by_pattern: dict[str, list[FileTensor]] = defaultdict(list)
        for tensor in self.wide:
            if part_of(pattern := pattern_of(tensor.module)) in parts and len(tensor.shape) == 2:
                by_pattern[pattern].append(tensor)
        return sorted(p for p, tensors in by_pattern.items() if self._mark(form, tensors) == "y")


def _is_head(tensor: FileTensor) -> bool:
    return tensor.module.endswith("head") and len(tensor.shape) == 2


def _parts(units: list[Unit]) -> dict[str, list[Unit]]:
    parts: dict[str, list[Unit]] = defaultdict(list)
    for unit in units:
        parts[part_of(pattern_of(unit[0].module))].append(unit)
    return parts


def _packed(units: list[Unit]) -> dict[str, str]:
    """`{stem: "a+b c"}`. Where layers differ in what they fuse, the largest group stands."""
    stems: dict[str, list[str]] = defaultdict(list)
    groups = {tuple(pattern_of(tensor.module) for tensor in unit) for unit in units}
    for group in sorted(groups):
        if not any(set(group) < set(other) for other in groups):
            stem = group[0][: group[0].rfind("#.") + 2] if "#." in group[0] else ""
            stems[stem].append("+".join(member.removeprefix(stem) for member in group))
    return {stem: " ".join(members) for stem, members in stems.items()}
