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

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def hook_into_peft() -> None:
    """Import `hooks` if peft is imported, or else when it is. Most programs never need peft."""
    if sys.modules.get("peft"):
        importlib.import_module(f"{__name__}.hooks")
    else:
        sys.meta_path.insert(0, _PeftFinder())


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
