"""The verbs as torch's tracers see them. Each calls its op, which does the other checks."""

import functools
from typing import Any

import torch
from torch import Tensor

from fp8kit._backends.libraries import describe
from fp8kit._backends.libraries.torch import TORCH, dtype_for
from fp8kit._backends.libraries.torch_internals import in_forward_mode, in_func_transform
from fp8kit._bridges import torch_ops  # noqa: F401
from fp8kit._bridges.torch_func import Round
from fp8kit._ops.arguments import require_result, require_word
from fp8kit._ops.scaled_array import ScaledArray, require_scaled
from fp8kit._spec.accumulator import Accumulator, AccumulatorLike, require_accumulator
from fp8kit._spec.elements import FloatLike, element_of, float_of
from fp8kit._spec.format import Format, FormatLike
from fp8kit._spec.scheme import Scheme, SchemeLike, scheme_of

_OPS = torch.ops.fp8kit


def is_traceable(x: object) -> bool:
    """Whether the ops take this input. In forward mode they would give tangents of zero."""
    return isinstance(x, Tensor) and not in_forward_mode()


def cast(x: Tensor, to: FormatLike | FloatLike, **options: Any) -> Tensor:
    element = element_of(to)
    require_result(describe(x), element, None)
    return _convert(_OPS.cast, x, element if isinstance(element, str) else element._key, **options)


def _to_format(op: Any, x: Tensor, format: FormatLike, **options: Any) -> Tensor:
    return _convert(op, x, Format.of(format)._key, **options)


encode = functools.partial(_to_format, _OPS.encode)


# Inside a transform, Dynamo would drop the function's backward pass.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _round_in_transform(*arguments: Any) -> Any:
    return Round.apply(*arguments)  # type: ignore[no-untyped-call]


def round(x: Tensor, format: FormatLike, **options: Any) -> Tensor:
    return _to_format(
        _round_in_transform if in_func_transform() else _OPS.round, x, format, **options
    )


def decode(
    codes: Tensor, format: FormatLike, *, dtype: FloatLike = "float32", out: Tensor | None = None
) -> Tensor:
    return _into(out, _OPS.decode(codes, Format.of(format)._key, _dtype(dtype)))


def quantize(
    x: Tensor,
    scheme: SchemeLike = "channel",
    *,
    scale: Any = None,
    rounding: str = "nearest_even",
    seed: int | Tensor | None = None,
    offset: int = 0,
    tensor_scale: Any = None,
    importance: Any = None,
    random_bits: Any = None,
) -> ScaledArray:
    bits = _tensor(random_bits)
    known, random = scheme_of(scheme), _random(x, rounding, seed, offset, bits)
    if not known.tensor_scale and tensor_scale is None and importance is None and bits is None:
        data, scales = _OPS.quantize(x, known._key, *random, _tensor(scale))
        return ScaledArray._unchecked(data, scales, scheme=known)
    given = _tensor(scale), _tensor(tensor_scale), _tensor(importance)
    data, scales, whole = (
        _OPS.quantize_with_tensor_scale(x, known._key, *random, *given)
        if bits is None
        else _OPS.quantize_with_random_bits(x, known._key, *random, *given, bits)
    )
    return ScaledArray._unchecked(data, scales, known, whole if known.tensor_scale else None)


def dequantize(
    scaled: ScaledArray, *, dtype: FloatLike = "float32", out: Tensor | None = None
) -> Tensor:
    require_scaled(scaled)
    return _into(out, _OPS.dequantize(*_flattened(scaled), _dtype(dtype)))


def matmul(
    a: Any,
    b: Any,
    *,
    accumulator: AccumulatorLike = "float32",
    promote_every: int | None = None,
    initial: Any = None,
    bias: Any = None,
    dtype: FloatLike = "float32",
) -> Tensor:
    require_accumulator(accumulator)
    key = accumulator._key if isinstance(accumulator, Accumulator) else accumulator
    options = key, promote_every, _tensor(initial), _tensor(bias), _dtype(dtype)
    (*left, a_whole), (*right, b_whole) = _parts(a), _parts(b)
    product: Tensor = (
        _OPS.matmul(*left, *right, *options)
        if a_whole is None and b_whole is None
        else _OPS.matmul_with_tensor_scales(*left, *right, *options, a_whole, b_whole)
    )
    return product


def _convert(
    op: Any,
    x: Tensor,
    to: str,
    *,
    rounding: str = "nearest_even",
    overflow: str = "nonfinite",
    seed: int | Tensor | None = None,
    offset: int = 0,
    random_bits: Any = None,
    out: Tensor | None = None,
) -> Tensor:
    bits = _tensor(random_bits)
    return _into(out, op(x, to, *_random(x, rounding, seed, offset, bits), overflow, bits))


def _random(
    x: Tensor, rounding: str, seed: int | Tensor | None, offset: int, bits: Tensor | None
) -> tuple[str, Tensor | None, int]:
    """An op's random arguments. Drawing the seed here keeps the op pure, so it can be rerun."""
    if seed is None and bits is None and rounding == "stochastic":
        seed = TORCH.fresh_seed(x)
    elif seed is not None and not isinstance(seed, Tensor):
        seed = x.new_full((), _signed("seed", seed), dtype=torch.int64)
    return rounding, seed, _signed("offset", offset)


def _signed(option: str, word: int) -> int:
    number = require_word(option, word)
    return number if number < 2**63 else number - 2**64


def _tensor(x: Any) -> Tensor | None:
    if isinstance(x, float | int | list | tuple):
        return torch.tensor(x, dtype=torch.float64, device="cpu")
    return None if x is None else torch.as_tensor(x)


def _parts(x: Any) -> tuple[Tensor, Tensor | None, str | None, Tensor | None]:
    if not isinstance(x, ScaledArray):
        return x, None, None, None
    return x.data, x.scale, x.scheme._key, x.tensor_scale


def _flattened(x: ScaledArray) -> tuple[Tensor, Tensor, str]:
    if x.tensor_scale is None:
        return x.data, x.scale, x.scheme._key
    wide = Scheme(x.scheme.format, x.scheme.block, packed=x.scheme.packed)
    return x.data, _OPS.multiply_scales(x.scale, x.tensor_scale), wide._key


def _dtype(dtype: FloatLike) -> torch.dtype:
    return dtype_for(float_of("dtype", dtype))


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    if out.dtype != result.dtype or out.shape != result.shape:
        raise ValueError(f"out must have dtype {result.dtype} and the input's shape")
    return out.copy_(result)
