"""Asks vLLM's own loading code what becomes of a checkpoint, and judges the answer.

vLLM lives in an environment of its own, which `environment.sh` makes and the variable
FP8KIT_VLLM_PYTHON names.
"""

import contextlib
import json
import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from fp8kit.checkpoint._files import FileTensor

VARIABLE = "FP8KIT_VLLM_PYTHON"
FP8 = "float8_e4m3fn"

# Errors that say nothing of a checkpoint's form, because they come from the way we run vLLM.
_INCONCLUSIVE = re.compile(
    "|".join(
        (
            "[Mm]eta",  # the tensors have no values
            "CUDA|[Tt]riton|current GPU",  # there is no GPU
            "Mock|ImportError|ModuleNotFoundError|the process died",  # a stand-in was not enough
            "find a kernel|backend supports",  # the kernels are absent
            "not divisible",  # the sample is too small for a block
        )
    )
)


class Parameter(NamedTuple):
    """One of the parameters of vLLM's model.

    Attributes:
        prefix: The name under which its layer looks itself up in a skip list.
        matrices: If that layer holds experts, what it calls the matrices of each.
        is_table: Whether that layer is an embedding or an output head.
        outputs: How many matrices the layer holds side by side.
    """

    dtype: str
    ndim: int
    prefix: str
    matrices: list[str]
    is_table: bool
    outputs: int


class Place(NamedTuple):
    """Where in vLLM's model a stored tensor went."""

    parameter: str
    offset: int

    @property
    def layer(self) -> str:
        return self.parameter.rpartition(".")[0]


@dataclass
class Outcome:
    """One load.

    Attributes:
        stored: The type of each stored tensor.
        places: Those of each stored tensor that was not dropped.
        unfilled: The parameters that were left empty, or partly so.
    """

    error: str | None
    stored: dict[str, str]
    parameters: dict[str, Parameter] = field(default_factory=dict)
    places: dict[str, list[Place]] = field(default_factory=dict)
    unfilled: set[str] = field(default_factory=set)

    @property
    def inconclusive(self) -> bool:
        """Whether the error is one that a real server might not have. Any other is a refusal."""
        return bool(_INCONCLUSIVE.search(self.error or ""))

    def is_fp8(self, place: Place) -> bool:
        found = self.parameters.get(place.parameter)
        return found is not None and found.dtype == FP8

    def wrong(self, original: "Outcome") -> dict[str, str]:
        """What went wrong that did not with the unquantized model, by tensor or parameter."""
        if self.error:
            return {"": self.error}
        wrong = dict.fromkeys(sorted(self.unfilled - original.unfilled), "is not filled")
        for name, dtype in self.stored.items():
            places = self.places.get(name, [])
            if name in original.places and not places:
                wrong[name] = "is dropped"
            elif dtype != FP8 and name in original.stored and any(map(self.is_fp8, places)):
                wrong[name] = "is cast to FP8 without a scale"
            elif _is_codes(name, dtype) and {p.layer for p in places} - self._scaled_layers(name):
                wrong[name] = "loses its scale"
        return wrong

    def _scaled_layers(self, weight: str) -> set[str]:
        module = weight.removesuffix("_packed").removesuffix(".weight")
        ends = ".weight_scale", ".weight_scale_inv", ".scale", "_scale", "_scale_inv"
        return {place.layer for end in ends for place in self.places.get(module + end, [])}


class Vllm:
    """A running vLLM. `architectures` are those that it has a model class for."""

    def __init__(self, python: str) -> None:
        self._process = subprocess.Popen(
            [python, "-m", "vllm_survey.server"],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # Without cached bytecode, each forked process would compile its imports again.
            env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""},
        )
        about = self._answer()
        self.version: str = about["version"]
        self.architectures: list[str] = about["architectures"]
        self._forked = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._process.communicate()

    @contextlib.contextmanager
    def architecture(self) -> Iterator[None]:
        """Gives the loads within it a process of their own."""
        try:
            yield
        finally:
            if self._forked:
                self._forked = False
                self._ask("")

    def load(self, config: dict[str, Any] | None, tensors: Iterable[FileTensor] = ()) -> Outcome:
        """Build the model and load the tensors. Without any, it is only built."""
        headers = {tensor.name: (str(tensor.element), tensor.shape) for tensor in tensors}
        self._forked = True
        answer = self._ask(json.dumps({"config": config, "tensors": headers}))
        stored = {name: dtype for name, (dtype, _) in headers.items()}
        outcome = Outcome(answer.get("error"), stored)
        for parameter, about in answer.get("parameters", {}).items():
            outcome.parameters[parameter] = Parameter(*(about[key] for key in Parameter._fields))
            for names, offset, _ in about["writes"]:
                for name in names:
                    outcome.places.setdefault(name, []).append(Place(parameter, offset))
            filled = sum({offset: count for _, offset, count in about["writes"]}.values())
            if filled < about["size"] and not (about["unused"] or _has_a_default(parameter)):
                outcome.unfilled.add(parameter)
        return outcome

    def refused_model_types(self) -> list[str]:
        """Those for which vLLM, where it has no class, does not try to run transformers' own."""
        with self.architecture():
            self._forked = True
            return list(self._ask("{}")["refused"])

    def _ask(self, line: str) -> Any:
        print(line, file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise RuntimeError("vLLM's process ended: see its output above")
        return json.loads(line)


def _is_codes(name: str, dtype: str) -> bool:
    """Whether a stored tensor is a quantized weight. NVFP4's block scales are FP8 too."""
    return name.endswith(".weight_packed") or (dtype == FP8 and not name.endswith("_scale"))


def _has_a_default(parameter: str) -> bool:
    """The attention cache's scales are optional."""
    return parameter.endswith(("q_scale", "k_scale", "v_scale", "prob_scale", "_zero_point"))
