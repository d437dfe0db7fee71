"""torch tensors."""

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import numpy.typing as npt
import torch
from torch.autograd import forward_ad

from fp8kit._backends.libraries import torch_internals
from fp8kit._backends.libraries.numpy import NUMPY, element_named
from fp8kit._backends.protocol import SMALL, Array, Gradient, Memory, Operand, Room
from fp8kit._spec.cache import cached
from fp8kit._spec.elements import Element
from fp8kit._spec.scheme import Shape
from fp8kit._spec.spellings import SPELLINGS

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@cached
def _element_in(dtype: torch.dtype) -> Element:
    return element_named(str(dtype).removeprefix("torch."))


def dtype_for(element: Element) -> torch.dtype:
    """The torch dtype of a type that torch has."""
    name = element if isinstance(element, str) else element._canonical_name
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def words_of(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which also leaves autograd behind."""
    return tensor.view(_WORDS[tensor.element_size()])


class _Exported(NamedTuple):
    """`Tensor.__dlpack__` without its checks, which take longer than a small conversion."""

    tensor: torch.Tensor

    def __dlpack__(self, **_: object) -> Any:
        return torch_internals.to_dlpack(self.tensor)


def _writable(view: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Before version 2.2.5, NumPy makes whatever comes through DLPack read-only."""
    interface = view.__array_interface__ | {"data": (view.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=view))


def refuse_gradient(verb: str) -> NoReturn:
    """The backward pass of a verb that has none."""
    raise RuntimeError(
        f"fp8kit.{verb} has no gradient: detach its input, or use fp8kit.round, whose gradient is 1"
    )


class _Verb(torch.autograd.Function):
    """Gives a verb's result its place in autograd's graph."""

    @staticmethod
    def forward(
        ctx: Any, verb: str, gradient: Gradient, compute: Callable[[], Any], *inputs: Array
    ) -> Any:
        ctx.verb, ctx.gradient = verb, gradient
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if ctx.gradient == "undefined":
            refuse_gradient(ctx.verb)
        return None, None, None, gradients[0]  # autograd converts it to the input's dtype


def _why_unreadable(tensor: torch.Tensor) -> str:
    """Why kernels, which bypass torch's dispatcher, cannot read a tensor; or "" if they can."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return "a sparse or nested one: pass a dense one"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}: pass the plain tensor, such as a DTensor's .to_local()"
    if torch_internals.is_func_wrapped(tensor) or torch_internals.is_functionalized(tensor):
        return "one inside vmap or another torch.func transform"
    if torch_internals.in_jit_trace():
        return "one that torch.jit is tracing: use torch.export"
    if torch_internals.in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None:
        return "a dual tensor of forward-mode differentiation"
    if not (tensor.data_ptr() or tensor.is_meta or tensor.numel() == 0):
        return "one whose storage is absent or has been freed"
    return ""


def is_ordinary(x: object) -> bool:
    """Whether x is a tensor on the CPU that kernels can read, while no mode is watching ops."""
    is_plain = type(x) is torch.Tensor and x.is_cpu and not _why_unreadable(x)
    return is_plain and not torch_internals.dispatch_mode_count()


def _keeps_float32(on_cuda: bool) -> bool:
    """Whether the user has left float32 products their precision. TF32 would round the operands."""
    backend: Any = torch.backends.cuda if on_cuda else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")


def _extent(tensor: torch.Tensor) -> range:
    """The addresses from a tensor's first byte to its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return range(tensor.data_ptr(), tensor.data_ptr() + size)


class Torch:
    """The `Library` of torch tensors."""

    name = "torch"
    functions: ModuleType = torch

    def describe(self, array: Any) -> Operand:
        return Operand(array.resolve_neg(), _element_in(array.dtype), self)

    def require_memory(self, array: Array) -> None:
        if reason := _why_unreadable(array):
            raise TypeError(f"fp8kit reads a tensor's own memory, so it cannot take {reason}")

    def has_dtype(self, element: Element) -> bool:
        return isinstance(element, str) or element._canonical_name in SPELLINGS["torch"]

    def view(self, array: Array, element: Element) -> Array:
        return array.view(dtype_for(element))

    def permute(self, array: Array, axes: Shape) -> Array:
        return array.permute(axes)

    def contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def device(self, array: Array) -> str:
        return "cpu" if array.is_cpu else str(array.device)

    def move(self, array: Array, device: Any) -> Array:
        return array.to(torch.device(device))

    def host(self, array: Array) -> npt.NDArray[Any]:
        # Unlike DLPack, `Tensor.numpy` would forbid resizing the tensor for good.
        view = np.from_dlpack(_Exported(words_of(array)))
        return view if view.flags.writeable else _writable(view)

    def memory(self, array: Array) -> Memory:
        return array.data_ptr(), array.element_size(), array.shape, array.stride()

    def allocate(self, shape: Shape, element: Element) -> tuple[Array, npt.NDArray[Any]]:
        tensor = torch.empty(shape, dtype=dtype_for(element), device="cpu")
        return tensor, self.host(tensor)

    def small_results(self, like: Any, element: Element) -> Room | None:
        dtype, memory = dtype_for(element), self.memory

        def room(x: Array) -> tuple[Array, Memory, Memory] | None:
            if not x.is_cpu or x.requires_grad or _why_unreadable(x) or x.is_neg():
                return None
            if x.numel() > SMALL or not x.is_contiguous():
                return None
            result = torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
            return result, memory(x), memory(result)

        return room if type(like) is torch.Tensor else None

    def publish(self, allocated: Array, like: Array) -> Array:
        return allocated

    def claim(self, out: Array, sources: tuple[Operand, ...]) -> None:
        tensors = [source.array for source in sources if source.library is self]
        if torch.is_grad_enabled() and any(t.requires_grad for t in (out, *tensors)):
            raise ValueError("out cannot be differentiated: drop it, or use torch.no_grad()")
        if not out.is_contiguous() or out.is_neg():
            raise ValueError("out must be contiguous")
        if out.is_cpu:
            NUMPY.claim(self.host(out), sources)
        else:
            mine = _extent(out)
            if any(
                max(mine.start, e.start) < min(mine.stop, e.stop) for e in map(_extent, tensors)
            ):
                raise ValueError("out overlaps an input")
        # Autograd must learn that a tensor which it saved has changed.
        torch.autograd.graph.increment_version(out)

    def multiply(self, a: npt.NDArray[Any], b: npt.NDArray[Any], out: npt.NDArray[Any]) -> None:
        if _keeps_float32(on_cuda=False):  # autocast leaves a call with `out` alone
            torch.matmul(torch.from_numpy(a), torch.from_numpy(b), out=torch.from_numpy(out))
        else:
            NUMPY.multiply(a, b, out)

    def dot(self, a: Array, b: Array) -> Array:
        if not _keeps_float32(a.is_cuda) and a.device.type != "mps":  # which ignores the setting
            return torch.matmul(a.double(), b.double()).float()
        with torch_internals.autocast_disabled():
            return torch.matmul(a, b)

    def fresh_seed(self, like: Array) -> Array:
        return torch.randint(2**63 - 1, (), device=like.device)

    def held_seed(self, seed: Any, like: Array) -> int | Array | None:
        if not isinstance(seed, torch.Tensor) or seed.dtype != torch.int64 or seed.numel() != 1:
            return None
        # On a device the seed stays there: nothing waits, and a CUDA graph draws anew each replay.
        return int(seed) % 2**64 if like.is_cpu or seed.device != like.device else seed

    def differentiable(
        self, verb: str, gradient: Gradient, compute: Callable[[], Any], *inputs: Array
    ) -> Any:
        needed = (getattr(tensor, "requires_grad", False) for tensor in inputs)
        if not (torch.is_grad_enabled() and any(needed)):
            return compute()
        return _Verb.apply(verb, gradient, compute, *inputs)  # type: ignore[no-untyped-call]


TORCH = Torch()
