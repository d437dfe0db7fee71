"""Makes peft's adapters compute the same on a loaded model as on the dequantized one.

A loaded model has a layer for each matrix of each expert, and peft adapts those. transformers'
own model has stacks of experts instead. So adapters are saved in peft's form for stacks, which
needs no fp8kit to load, and are taken apart again when they are loaded onto a quantized model.

| Module | Job |
|---|---|
| `stacks` | Turns the LoRA matrices of experts into those of stacks, and back |
| `settings` | Does the same for an adapter's config, and refuses what has no stacked form |
| `copies` | Makes the layers in `modules_to_save` wide, so that they train |
| `hooks` | Has peft and transformers call these |
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from packaging.version import Version

from fp8kit.torch._model.linear import FrozenLinear

_OLDEST_PEFT = "0.22"


def hook_into_peft() -> None:
    """Import `hooks` if peft is imported, or else when it is. Most programs never need peft."""
    if not (peft := sys.modules.get("peft")):
        sys.meta_path.insert(0, _PeftFinder())
    elif Version(peft.__version__).release < Version(_OLDEST_PEFT).release:
        _refuse_adapters(f"peft {_OLDEST_PEFT} or later, and this is {peft.__version__}")
    else:
        try:
            importlib.import_module(f"{__name__}.hooks")
        except (ImportError, AttributeError) as error:  # which must not break other uses of peft
            _refuse_adapters(f"a peft like {_OLDEST_PEFT}, and {peft.__version__} differs: {error}")


def _refuse_adapters(needed: str) -> None:
    """Without the hooks, peft would leave layers out of an adapter and say nothing."""
    tuner = importlib.import_module("peft.tuners.tuners_utils").BaseTuner
    inject = tuner.inject_adapter

    @functools.wraps(inject)
    def guarded(self: Any, model: Any, *rest: Any, **named: Any) -> Any:
        if any(isinstance(module, FrozenLinear) for module in model.modules()):
            raise ImportError(f"adapters on a model from fp8kit.torch.load need {needed}")
        return inject(self, model, *rest, **named)

    tuner.inject_adapter = guarded


class _PeftFinder:
    """Finds peft as usual, and has its import end with `hook_into_peft`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "peft":
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _PeftFinder))
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                hook_into_peft()

            spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


def retired_hook(*arguments: object) -> None:
    """Models that earlier releases pickled call this before they load a state."""
