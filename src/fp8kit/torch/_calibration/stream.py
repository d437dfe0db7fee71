"""The residual stream, to which some layers add their outputs. They can mend its errors too."""

import contextlib
import threading
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from fp8kit.torch._model.file_linear import FileLinear
from fp8kit.torch._model.simulated import SimulatedModel

_TOLERANCE = 1e-3


class Stream:
    """Takes the latest input of a norm for the stream, wherever a trial bears that out."""

    def __init__(self, model: SimulatedModel, layers: Mapping[str, FileLinear]) -> None:
        self._model, self._layers = model, layers
        self._norms = [x for x in model.module.modules() if "norm" in type(x).__name__.lower()]
        self._own = threading.local()  # each pass has a thread
        self._adding: set[str] = set()

    def before(self, name: str) -> Tensor | None:
        """Within `followed`, what this pass will add a layer's output to, if it adds it."""
        return self._latest.get(self._layers[name].out_features) if name in self._adding else None

    @contextlib.contextmanager
    def followed(self, trial: Tensor) -> Iterator[None]:
        """First, a pass over `trial` shows which outputs reach the next norm by a plain sum."""
        with contextlib.ExitStack() as hooks:
            for norm in self._norms:
                hooks.enter_context(norm.register_forward_pre_hook(self._note))
            self._find_adding(trial)
            yield

    @property
    def _latest(self) -> dict[int, Tensor]:
        """The latest input of a norm of each width."""
        latest: dict[int, Tensor] = vars(self._own).setdefault("latest", {})
        return latest

    def _note(self, norm: nn.Module, inputs: tuple[object, ...]) -> None:
        if inputs and isinstance(x := inputs[0], Tensor) and x.ndim:
            self._latest[x.shape[-1]] = x

    def _find_adding(self, trial: Tensor) -> None:
        sums: dict[int, tuple[str, Tensor, Tensor]] = {}  # the latest of each width

        def expect(layer: nn.Module, inputs: object, y: Tensor) -> None:
            assert isinstance(layer, FileLinear)
            stream = self._latest.get(width := y.shape[-1])
            if stream is not None and stream.numel() == y.numel():
                sums[width] = layer.stored.name, stream.flatten() + y.flatten(), y.norm()

        def verify(norm: nn.Module, inputs: object) -> None:
            for width, (name, expected, size) in list(sums.items()):
                found = self._latest[width].flatten()
                if found.shape == expected.shape and (found - expected).norm() < _TOLERANCE * size:
                    self._adding.add(name)
                    del sums[width]

        with contextlib.ExitStack() as hooks:
            for layer in self._layers.values():
                hooks.enter_context(layer.register_forward_hook(expect))
            for norm in self._norms:
                hooks.enter_context(norm.register_forward_pre_hook(verify))
            self._model.run(trial)
