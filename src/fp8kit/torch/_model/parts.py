"""Layers that transformers cuts from one stored weight, which stays whole and on disk here."""

from torch import Tensor, nn

from fp8kit.torch._model.file_linear import FileLinear


class Part(nn.Module):
    """A run of a fused layer's outputs.

    Each part calls the whole layer, which is the one that is quantized, calibrated and ranked.
    """

    def __init__(self, whole: FileLinear, start: int, stop: int, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.whole, self.rows, self.bias = whole, slice(start, stop), bias
        self.in_features, self.out_features = whole.in_features, stop - start

    @property
    def weight(self) -> Tensor:
        """For models that read it instead of calling the layer."""
        return self.whole.weight[self.rows]

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.whole(x)[..., self.rows]
        return y.contiguous() if self.bias is None else (y + self.bias).to(y.dtype)


def put_parts(model: nn.Module, paths: list[str], whole: FileLinear) -> None:
    """Replace these Linear layers, which take the rows of `whole` in this order."""
    stop = 0
    for path in paths:
        old = model.get_submodule(path)
        assert isinstance(old, nn.Linear)
        start, stop = stop, stop + old.out_features
        model.set_submodule(path, Part(whole, start, stop, old.bias))
