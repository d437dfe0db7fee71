"""Follows the output of each norm and layer, through all operations, to the layers that take it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from fp8kit.torch._model.file_linear import FileLinear


class Uses(TorchFunctionMode):
    """Watches the passes that run within the block. The modules' outputs must require gradients.

    Attributes:
        takers: For each module, the layers whose inputs depend on its output, with no other of the
            modules between.
        hidden: The modules whose outputs have a use that no gradient shows, as in the choice of
            experts or of keys.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        super().__init__()
        self.takers: dict[nn.Module, dict[FileLinear, None]] = defaultdict(dict)
        self.hidden: set[nn.Module] = set()
        self._givers = WeakTensorKeyDictionary()  # of each tensor
        self._in_layer = False
        for module in modules:
            module.register_forward_pre_hook(self._enter, with_kwargs=True)
            module.register_forward_hook(self._leave)

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if isinstance(module, FileLinear):
            self._in_layer = True
            for giver in self._givers_of((args, kwargs)):
                self.takers[giver][module] = None

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._in_layer = False
        for x in _tensors_in(output):
            self._givers[x] = frozenset([module])

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        takes_only_a_shape = (name := func.__name__).startswith("new_") or name.endswith("_like")
        if not (self._in_layer or takes_only_a_shape) and (
            found := self._givers_of((args, kwargs))
        ):
            for x in _tensors_in(args[0] if name == "__setitem__" else result):
                self._givers[x] = found
                self.hidden.update(() if x.requires_grad else found)
        return result

    def _givers_of(self, arguments: object) -> frozenset[nn.Module]:
        return frozenset().union(*(self._givers.get(x, ()) for x in _tensors_in(arguments)))


def _tensors_in(found: object) -> Iterator[Tensor]:
    if isinstance(found, Tensor):
        yield found
    elif isinstance(found, tuple | list | dict):
        for part in found.values() if isinstance(found, dict) else found:
            yield from _tensors_in(part)
