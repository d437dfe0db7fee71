"""`matmul`: matrix products of scaled, FP8 and float arrays."""

import itertools
from typing import Any

from fp8kit._backends.choose import backend_for
from fp8kit._backends.libraries import adopt
from fp8kit._backends.protocol import Operand, Parts
from fp8kit._ops.arguments import broadcasts, require_result, require_same_device
from fp8kit._ops.array_types import ArrayLike, Kind
from fp8kit._ops.scaled_array import ScaledArray, parts_of
from fp8kit._spec.accumulator import (
    TENSOR_CORES,
    Accumulator,
    AccumulatorLike,
    Emulation,
    Summation,
    require_accumulator,
)
from fp8kit._spec.elements import FloatLike, float_of
from fp8kit._spec.scheme import Shape


def matmul(
    a: ScaledArray[Kind] | ArrayLike[Kind],
    b: ScaledArray[Kind] | ArrayLike[Kind],
    *,
    accumulator: AccumulatorLike = "float32",
    promote_every: int | None = None,
    initial: ArrayLike[Any] | None = None,
    bias: ArrayLike[Any] | None = None,
    dtype: FloatLike = "float32",
) -> Kind:
    """The product of two arrays' values, with the shapes of `np.matmul`.

    On a CPU, a large operand is never copied whole, and a transposed one costs nothing.

    Args:
        a: A `ScaledArray`, an FP8 array, or a wider array, which is rounded to float32.
        b: The same, of a's array library.
        accumulator: `"float32"` is within the error bound of a float32 sum, on every device.
            `"native"` takes a GPU's tensor cores where they fit, and in a JAX trace it emits a
            product of FP8 types. Elsewhere it is `"float32"`.
            `"hopper"` and `"ada"` give the bits of those cards on a CPU, for e4m3fn and e5m2.
            An `Accumulator` sums in any format on a CPU, for any operands.
        promote_every: How many products an `Accumulator` or an emulated card sums before the sum
            is scaled and added to a float32 total. Scales that change along K need it.
        initial: Where the running sums start, broadcast to the result and rounded to float32. An
            `Accumulator` or an emulated card sums elements, so there it is scaled along with them.
        bias: Added to the scaled float32 result under every accumulator, and broadcast likewise.
        dtype: What the float32 result is rounded to.

    >>> import numpy as np
    >>> from fp8kit import quantize
    >>> weight = quantize([[1.0, 7.0], [0.5, -3.5]], "channel")
    >>> matmul(np.array([2.0, 1.0]), weight.T).tolist()
    [9.0, -2.5]
    """
    left, right, result = _factor("a", a), _factor("b", b), float_of("dtype", dtype)
    library = left.data.library
    if right.data.library is not library:
        names = f"{library.name} and {right.data.library.name}"
        raise TypeError(f"a and b must belong to one array library; got {names}")
    require_same_device("b", right.data, left.data)
    require_result(left.data, result, None)
    shape = product_shape(left.shape, right.shape)
    summation = _summation(accumulator, promote_every, left, right)
    start = _addend("initial", initial, shape, left.data)
    last = _addend("bias", bias, shape, left.data)
    backend = backend_for(left.data)
    return library.differentiable(
        "matmul",
        "undefined",
        lambda: backend.matmul(left, right, shape, summation, start, last, result),
        *(*left.arrays, *right.arrays, initial, bias),
    )


def product_shape(a: Shape, b: Shape) -> Shape:
    """The shape that `np.matmul` gives."""

    def refusal() -> str:
        return f"cannot multiply shapes {a} and {b}"

    if not (a and b):
        raise ValueError(f"{refusal()}: each needs at least one axis")
    if a[-1] != b[-2:][0]:
        hint = ". For a weight of shape (out, in), pass w.T" if a[-1] == b[-1] else ""
        raise ValueError(f"{refusal()}: K is {a[-1]} in a and {b[-2:][0]} in b{hint}")
    # `np.broadcast_shapes` would turn a compiler's symbolic sizes into constants.
    pairs = list(itertools.zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))[::-1]
    if any(m != n and m != 1 and n != 1 for m, n in pairs):
        raise ValueError(f"{refusal()}: their batch axes do not broadcast")
    batch = (n if m == 1 else m for m, n in pairs)
    return (*batch, *a[-2:-1], *b[1:][-1:])


def _factor(option: str, x: Any) -> Parts:
    if isinstance(x, ScaledArray):
        return parts_of(x)
    data = adopt(x)
    if data.element == "uint8":
        raise TypeError(
            f"{option} holds uint8, which looks like codes: wrap codes in a ScaledArray, or "
            "convert numbers to a float type"
        )
    return Parts(data)


def _summation(
    accumulator: AccumulatorLike, promote_every: int | None, a: Parts, b: Parts
) -> Summation:
    require_accumulator(accumulator)
    adder = accumulator if isinstance(accumulator, Accumulator) else TENSOR_CORES.get(accumulator)
    if adder is None:
        if promote_every is not None:
            raise ValueError(
                "promote_every needs an emulated tensor core or an Accumulator; accumulator is "
                f"{accumulator!r}"
            )
        return "native" if accumulator == "native" else "float32"
    if (device := a.data.library.device(a.data.array)) != "cpu":
        raise ValueError(
            f"accumulator={accumulator!r} is emulated for eager arrays on the CPU, and a is a "
            f"{device} array: multiply such arrays outside any trace, or use 'native' for a "
            "card's own tensor cores"
        )
    if not isinstance(adder, Accumulator):
        adder.require_operand("a", a.data.element)
        adder.require_operand("b", b.data.element)
    return Emulation.of(adder, promote_every, a.shape[-1], (a.block[-1], b.block[-2:][0]))


def _addend(option: str, x: Any, shape: Shape, a: Operand) -> Operand | None:
    if x is None:
        return None
    addend = adopt(x)
    if addend.library.device(addend.array) != "cpu":
        require_same_device(option, addend, a)
    if not broadcasts(found := tuple(addend.array.shape), shape):
        raise ValueError(f"{option} has shape {found}, which does not broadcast to {shape}")
    return addend
