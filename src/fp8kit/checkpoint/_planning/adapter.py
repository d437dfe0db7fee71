"""Reads a LoRA adapter that peft saved, and finds the tensors of a model that it changes."""

import functools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fp8kit._spec.elements import FLOATS
from fp8kit.checkpoint._files import FileTensor, PathLike, Source, expanded, folders, usual_names
from fp8kit.checkpoint._files.safetensors import read_header
from fp8kit.checkpoint._files.stamps import Stamp, stamp
from fp8kit.checkpoint._model import structure
from fp8kit.checkpoint._model.architecture import architecture_of
from fp8kit.checkpoint._planning.computed import Floats, Values, Wide
from fp8kit.checkpoint._planning.expert_stacks import ExpertStack, expert_stacks
from fp8kit.checkpoint._results import CheckpointError

_WEIGHTS = "adapter_model.safetensors"
_FACTOR = re.compile(r"(.*)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_USE_PEFT = "merge it with peft, and quantize the result"

# The settings that are followed here, or that have no bearing on what a trained adapter computes.
# Any other that is set may stand for a variant with another formula.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("fan_in_fan_out", "modules_to_save", "bias", "init_lora_weights", "task_type"),
    *("auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
    *("ensure_weight_tying", "target_parameters"),
}
_VARIANTS = {"use_dora": "DoRA"}
# The initializations that leave the base model's weights as they are. PiSSA, for one, does not.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Update:
    """What LoRA adds to a weight: `scaling * up @ down`, or the transpose of that.

    Attributes:
        expert: Which expert's factors to take from a stack's, and how many experts it has.
        offset: The weight's first row, if it shares its factors with weights above it.
    """

    down: FileTensor
    up: FileTensor
    scaling: float
    transposed: bool
    expert: tuple[int, int] = (0, 1)
    offset: int = 0

    def rows(self, first: int, count: int) -> Floats:
        (number, experts), first = self.expert, first + self.offset
        rank = self.down.shape[0] // experts
        # In a stack, `down` goes expert by expert, and `up` rank by rank.
        down = Wide(self.down).rows(number * rank, rank)
        up = Wide(self.up).rows(0, self.up.shape[0])[:, number::experts]
        left, right = (down.T, up.T) if self.transposed else (up, down)
        # In float64, the order in which a BLAS library sums all but never shows in the result.
        with np.errstate(over="ignore", invalid="ignore"):
            product = (left[first : first + count].astype(np.float64) * self.scaling) @ right
            values: Floats = product.astype(np.float32)
        return values


class Adapter(NamedTuple):
    """What an adapter does to a model, by the names of the model's tensors.

    Attributes:
        replacements: The tensors that it holds whole, as for `modules_to_save` and trained biases.
        stamps: The versions of its files.
    """

    updates: Mapping[str, Values] = {}
    replacements: Mapping[str, FileTensor] = {}
    stamps: dict[Path, Stamp | None] = {}  # noqa: RUF012 (it is never changed)

    def changes(self, name: str) -> bool:
        return name in self.updates or name in self.replacements

    @staticmethod
    def read(path: PathLike, model: Source) -> "Adapter":
        """Raise unless all that the adapter holds can be merged into this model."""
        folder = expanded(path).absolute()
        folder = folder.parent if folder.name in (_WEIGHTS, usual_names.ADAPTER) else folder
        files = folder / usual_names.ADAPTER, folder / _WEIGHTS
        for file in (file for file in files if not file.is_file()):
            raise FileNotFoundError(
                f"{file} does not exist: `adapter` names a folder that peft saved, with safetensors"
            )
        stamps = {file: stamp(file) for file in files}
        config = folders.read_object(files[0]) or {}
        _require_plain_lora(config, folder)

        targets, replacements = _Targets(model), {}
        factors: dict[str, dict[str, FileTensor]] = {}
        for tensor in read_header(files[1])[0]:
            name = tensor.name.removeprefix("base_model.model.")
            if tensor.element not in FLOATS:
                raise CheckpointError(f"the adapter's {name} is {tensor.element}, and not a float")
            if found := _FACTOR.fullmatch(name):
                factors.setdefault(found[1], {})[found[2] or found[3]] = tensor
            elif "lora_" in name:
                raise CheckpointError(f"fp8kit cannot merge the adapter's {name}: {_USE_PEFT}")
            else:
                target = targets.find(name.replace(".base_layer.", "."))
                _require_shape(target, tensor.shape)
                replacements[target.name] = tensor
        updates = _stack_updates(factors, config, model)
        for module, pair in factors.items():
            target = targets.find(f"{module}.weight")
            updates[target.name] = _update(module, pair, config, target, model)
        if not (updates or replacements):
            raise CheckpointError(f"{files[1]} holds no tensors")
        return Adapter(updates, replacements, stamps)


def _require_plain_lora(config: Mapping[str, Any], folder: Path) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise CheckpointError(f"{folder} is a {kind} adapter, and fp8kit merges LoRA: {_USE_PEFT}")
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise CheckpointError(
            f"{folder} was initialized by {start}, which may change the base model's weights too: "
            f"save it as a plain LoRA, or {_USE_PEFT}"
        )
    for key in (key for key, value in config.items() if value and key not in _UNDERSTOOD):
        what = f"{_VARIANTS[key]} ({key})" if key in _VARIANTS else key
        raise CheckpointError(f"{folder} uses {what}, which fp8kit cannot merge: {_USE_PEFT}")


def _update(
    module: str,
    pair: Mapping[str, FileTensor],
    config: Mapping[str, Any],
    target: FileTensor,
    model: Source,
) -> Update:
    # peft looks up the settings of a targeted parameter, such as a router's, by its full name.
    name = f"{module}.weight" if _is_targeted(f"{module}.weight", config) else module
    down, up, scaling = _factors(name, pair, config)
    # peft goes by a layer's class, whatever its config says. So does this, where that is known.
    known = architecture_of(model)
    place = known.own.place(target.name) if known else None
    is_conv1d = place.kind == "Conv1D" if place else bool(config.get("fan_in_fan_out"))
    transposed = is_conv1d or ".lora_embedding_" in down.name
    _require_shape(target, (up.shape[0], down.shape[1])[:: -1 if transposed else 1])
    return Update(down, up, scaling, transposed)


def _stack_updates(
    factors: dict[str, dict[str, FileTensor]], config: Mapping[str, Any], model: Source
) -> dict[str, Update]:
    """The updates of experts' matrices from LoRA on stacks, whose factors leave `factors`."""
    parameters = config.get("target_parameters") or []
    if not (isinstance(parameters, list) and all(isinstance(each, str) for each in parameters)):
        raise CheckpointError(f"the adapter's target_parameters is not valid: {parameters!r}")
    stacks = expert_stacks(model) if parameters else {}
    for each in parameters:
        if not (
            f".{each}".endswith(".weight") or any(f".{n}".endswith(f".{each}") for n in stacks)
        ):
            raise CheckpointError(
                f"the adapter is for the parameter {each}, and {model.path} has no such stacked "
                f"experts that fp8kit can take apart: {_USE_PEFT}"
            )
    updates: dict[str, Update] = {}
    for name in (name for name in stacks if _is_targeted(name, config)):
        module, _, leaf = name.rpartition(".")
        # peft wraps a module once for each parameter, and the wrapper of down_proj is outermost.
        is_inner = leaf != "down_proj" and _is_targeted(f"{module}.down_proj", config)
        if pair := factors.pop(f"{module}.base_layer" if is_inner else module, None):
            updates |= _expert_updates(name, stacks[name], pair, config)
    return updates


def _expert_updates(
    name: str, stack: ExpertStack, pair: Mapping[str, FileTensor], config: Mapping[str, Any]
) -> Iterator[tuple[str, Update]]:
    count = len(stack.experts)
    down, up, scaling = _factors(name, pair, config, count)
    rows, columns = (up.shape[0], down.shape[1])[:: -1 if stack.is_transposed else 1]
    for number, matrices in enumerate(stack.experts):
        height = rows // len(matrices)
        for at, matrix in enumerate(matrices):
            _require_shape(matrix, (height, columns))
            place = (number, count), at * height
            yield matrix.name, Update(down, up, scaling, stack.is_transposed, *place)


def _is_targeted(parameter: str, config: Mapping[str, Any]) -> bool:
    return any(f".{parameter}".endswith(f".{end}") for end in config.get("target_parameters") or ())


def _factors(
    name: str, pair: Mapping[str, FileTensor], config: Mapping[str, Any], experts: int = 1
) -> tuple[FileTensor, FileTensor, float]:
    """A, B and the scaling of a module, or of a stack of so many experts."""
    for half in {"A", "B"} - pair.keys():
        raise CheckpointError(f"the adapter lacks lora_{half} of {name}")
    down, up = pair["A"], pair["B"]
    if not len(down.shape) == len(up.shape) == 2:
        raise CheckpointError(f"fp8kit merges only matrices, and {name} is none: {_USE_PEFT}")
    rank = _setting(config, "r", "rank_pattern", name)
    if not rank * experts == down.shape[0] == up.shape[1] > 0:
        raise CheckpointError(
            f"the adapter's config gives {name} the rank {rank}, and its factors have the "
            f"shapes {list(down.shape)} and {list(up.shape)}"
        )
    alpha = _setting(config, "lora_alpha", "alpha_pattern", name)
    return down, up, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _setting(config: Mapping[str, Any], key: str, patterns: str, module: str) -> float:
    """A module's number, from the first pattern that matches the end of its name, as in peft."""
    try:
        special = (config.get(patterns) or {}).items()
        found = (value for end, value in special if re.match(rf"(.*\.)?({end})$", module))
        value = next(found, dict(special).get(module, config.get(key)))
    except (AttributeError, re.error) as error:
        raise CheckpointError(f"the adapter's {patterns} is not valid: {error}") from None
    if not (isinstance(value, int | float) and math.isfinite(value)):
        raise CheckpointError(f"the adapter's {key} for {module} must be a number; got {value!r}")
    return value


def _require_shape(target: FileTensor, shape: tuple[int, ...]) -> None:
    if target.shape != shape:
        raise CheckpointError(
            f"the adapter gives {target.name} the shape {list(shape)}, and the model has "
            f"{list(target.shape)}: it is for another model, or one with resized embeddings"
        )


class _Targets:
    """Finds a model's tensors by the names that they have once transformers has loaded them."""

    def __init__(self, model: Source) -> None:
        self._model, self._known = model, architecture_of(model)

    def find(self, name: str) -> FileTensor:
        model = self._model
        tensor = model.tensors.get(name) or self._renamed.get(name)
        if self._is_tied(name, tensor):
            raise CheckpointError(
                f"the adapter changes {name}, which the model ties to another layer, so a merge "
                "would change both: untie them in the model first"
            )
        if tensor is None:
            raise CheckpointError(
                f"the adapter changes {name}, which {model.path} does not store as one tensor: "
                f"name the model that it was trained on, or {_USE_PEFT}"
            )
        action = self._known.own.action_on(tensor.name) if self._known else None
        is_stack = structure.role_of(tensor, model) == "fused experts"
        if action in ("convert", "split") or is_stack or tensor.element not in FLOATS:
            raise CheckpointError(
                f"the adapter changes {name}, which is stored in another form than transformers "
                f"holds it in: {_USE_PEFT}"
            )
        return tensor

    @functools.cached_property
    def _renamed(self) -> dict[str, FileTensor]:
        """The model's own class comes last, and so wins."""
        return {
            loaded: tensor
            for layout in (reversed(self._known.layouts) if self._known else ())
            for name, tensor in self._model.tensors.items()
            if not re.search(r"\bexperts\.\d", name)
            for loaded in layout.loaded_as(name)
        }

    def _is_tied(self, name: str, tensor: FileTensor | None) -> bool:
        model, known = self._model, self._known
        ties = model.setting("tie_word_embeddings")
        if tensor is None:
            return (
                name.removesuffix(".weight") in structure.absent_heads(model) and ties is not False
            )
        role = structure.role_of(tensor, model)
        if role == "shared between layers":
            return True
        if ties is None:  # the class decides, and a head that it ties is not stored
            ties = bool(known and {*known.own.tied} & {*structure.absent_heads(model)})
        is_table = role == "embedding" and tensor.shape[0] == model.count("vocab_size")
        is_head = role == "output head" and tensor.shape[0] == model.count("vocab_size")
        return bool(ties) and (is_table or is_head) and bool(not known or known.own.tied)
