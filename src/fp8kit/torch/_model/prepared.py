"""A loaded layer's product, which is prepared once, in eager code and in compiled code alike."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fp8kit._backends.choose import backend_for
from fp8kit._backends.libraries import adopt, describe
from fp8kit._backends.libraries.torch import TORCH, dtype_for
from fp8kit._backends.protocol import Operand, Parts, Prepared
from fp8kit._spec import geometry
from fp8kit._spec.scheme import Scheme, scale_type, scheme_from_key
from fp8kit.torch._threads import on_torch_threads


@on_torch_threads
def multiply(product: Prepared, x: Tensor, bias: Tensor | None) -> Tensor:
    """The result has x's type. The caller has checked shapes, types and devices."""
    inputs, row = adopt(x), None if bias is None else describe(bias.detach())
    y: Tensor = product(Parts(inputs), row, str(inputs.element))
    return y


class ProductCache:
    """The product by a weight's buffers, which is prepared again whenever their memory moves."""

    _held: tuple[tuple[object, ...], Prepared] | None = None

    def get(self, codes: Tensor, scales: Tensor, whole: Tensor | None, scheme: Scheme) -> Prepared:
        """The tensors hold integers. `whole` is the tensor scale, and the weight is (out, in)."""
        places = codes.data_ptr(), scales.data_ptr(), whole is None or whole.data_ptr()
        key = places, codes.shape, scheme
        if self._held is None or self._held[0] != key:
            TORCH.require_memory(codes)
            # `.data` shares the memory without keeping the tensor itself alive.
            weight = Parts(
                Operand(codes.data.T, scheme.format, TORCH),
                scales.data.view(dtype_for(scale_type(scheme).element)).T,
                geometry.permuted(scheme, (1, 0)),
                None if whole is None else whole.data.view(torch.float32),
            )
            self._held = key, backend_for(weight.data).prepare(weight)
        return self._held[1]


_caches = WeakIdKeyDictionary()  # by a weight's codes


def _real(
    x: Tensor, codes: Tensor, scales: Tensor, whole: Tensor | None, bias: Tensor | None, scheme: str
) -> Tensor:
    cache = _caches.get(codes) or _caches.setdefault(codes, ProductCache())
    return multiply(cache.get(codes, scales, whole, scheme_from_key(scheme)), x, bias)


# The op is for `torch.compile` alone, and needs none of the autograd that `custom_op` adds.
_NAME = "fp8kit::loaded_linear"
torch.library.define(
    _NAME,
    "(Tensor x, Tensor codes, Tensor scales, Tensor? tensor_scale, Tensor? bias, str scheme) "
    "-> Tensor",
)
torch.library.impl(_NAME, "cpu", _real)
torch.library.register_fake(_NAME, lambda x, codes, *_: x.new_empty(*x.shape[:-1], len(codes)))
loaded_linear = torch.ops.fp8kit.loaded_linear.default
