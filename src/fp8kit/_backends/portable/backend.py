"""The `Backend` for arrays of any library and device. No value is read, so none can raise."""

import numpy as np
from array_api_compat import array_namespace, device

from fp8kit._backends import packing
from fp8kit._backends.libraries.numpy import NUMPY
from fp8kit._backends.native.backend import NATIVE
from fp8kit._backends.native.matrices import host_floats
from fp8kit._backends.portable import codes, numbers, philox, scaling
from fp8kit._backends.portable.numbers import FLOAT32, Layout, Number, as_type, select
from fp8kit._backends.protocol import (
    Array,
    BothWays,
    Operand,
    Parts,
    Prepared,
    Random,
    through_matmul,
)
from fp8kit._spec import geometry
from fp8kit._spec.accumulator import Emulation, Summation
from fp8kit._spec.cast import Cast
from fp8kit._spec.elements import INTEGERS, Element, size_of
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape, is_plain, plain_scheme, scale_type


class Portable:
    """Reads operands as integer words, computes on those, and views the result as its type."""

    wants_k_contiguous = False

    def encode(
        self, x: Operand, cast: Cast, random: Random, result: Element, out: Array | None
    ) -> Array:
        return _stored(_encoded(_read(x), cast, random, x), result, x, out)

    def round(
        self, x: Operand, cast: Cast, random: Random, result: str, out: Array | None
    ) -> Array:
        given = _read(x)
        value = numbers.unpack(_encoded(given, cast, random, x), Layout.of(cast.format))
        if cast.format.nan is None:  # NaN has no code and cannot raise, but the result can hold it
            value = value._replace(nan=given.nan)
        return _stored(_packed(value, result), result, x, out)

    def decode(self, codes: Operand, format: Format, result: str, out: Array | None) -> Array:
        value = numbers.unpack(_words(codes), Layout.of(format))
        return _stored(_packed(value, result), result, codes, out)

    def round_scales(self, scales: Operand, scheme: Scheme, shape: Shape, like: Operand) -> Array:
        if _on_same_device(scales, like):
            words = scaling.round_scales(_float32_words(scales), scheme)
        else:  # values on the host are checked and rounded there
            rounded = NATIVE.round_scales(scales, scheme, tuple(scales.array.shape), scales)
            words = _words_on_device(
                Operand(rounded, scale_type(scheme).element, scales.library), like
            )
        words = array_namespace(words).broadcast_to(words, shape or (1,))
        return _stored(words, scale_type(scheme).element, like, None, shape)

    def quantize(
        self,
        x: Operand,
        scheme: Scheme,
        cast: Cast,
        random: Random,
        result: Element,
        scale: Array | None,
        tensor_scale: Array | None = None,
        importance: Operand | None = None,
    ) -> Parts:
        if (
            scheme.scale_rule == "search" and scale is None
        ):  # the verb has seen that x is on the CPU
            return NATIVE.quantize(x, scheme, cast, random, result, scale, tensor_scale, importance)
        words = _float32_words(x)
        value = numbers.unpack(words, FLOAT32)
        if scale is None:
            amax = scaling.block_maxima(words & 0x7FFFFFFF, scheme)
            if scheme.tensor_scale and tensor_scale is None:
                tensor_scale = _stored(
                    scaling.choose_tensor_scale(amax, scheme), "float32", x, None, ()
                )
            chosen = scaling.choose(amax, scheme, _number(tensor_scale, x))
            shape = geometry.scale_shape(scheme, tuple(x.array.shape))
            scale = _stored(chosen, scale_type(scheme).element, x, None, shape)
        divisor = scaling.spread(
            _multipliers(scale, scheme, tensor_scale, x), scheme, tuple(x.array.shape)
        )
        if scale_type(scheme).powers_of_two:
            quotient = value._replace(exponent=value.exponent - divisor.exponent)
        else:
            quotient = numbers.divide(value, divisor)
        elements = _encoded(numbers.to_float32(quotient), cast, random, x)
        data = _stored(select(divisor.nan, 0, elements), result, x, None)
        if scheme.packed:
            data = x.library.contiguous(packing.pack(data, geometry.packed_axis(scheme)))
        return Parts(Operand(data, scheme.format, x.library), scale, scheme, tensor_scale)

    def plain(self, x: Parts) -> Parts:
        if x.scheme is None or is_plain(x.scheme):
            return x
        data, scale = x.data.array, x.scale
        if x.scheme.packed:
            data = packing.unpack(data, geometry.packed_axis(x.scheme), x.data.library.functions)
        if scale_type(x.scheme).is_narrow:
            words = numbers.pack(_multipliers(scale, x.scheme, x.tensor_scale, x.data), FLOAT32)
            scale = _stored(words, "float32", x.data, None, tuple(scale.shape))
        return Parts(x.data._replace(array=data), scale, plain_scheme(x.scheme))

    def quantize_both(self, x: Operand, cast: Cast, random: Random, target: BothWays) -> bool:
        return False

    def dequantize(self, x: Parts, result: str, out: Array | None) -> Array:
        x = self.plain(x)
        assert x.scheme is not None
        scales = scaling.spread(_multipliers(x.scale, x.scheme, None, x.data), x.scheme, x.shape)
        elements = numbers.unpack(_words(x.data), Layout.of(x.scheme.format))
        product = numbers.multiply(elements, scales)
        if result != "float32":
            product = numbers.to_float32(product)
        return _stored(_packed(product, result, clamp=True), result, x.data, out)

    def matmul(
        self,
        a: Parts,
        b: Parts,
        shape: Shape,
        summation: Summation,
        initial: Operand | None,
        bias: Operand | None,
        result: str,
    ) -> Array:
        like, library = a.data, a.data.library
        if isinstance(summation, Emulation):
            return NATIVE.matmul(a, b, shape, summation, initial, bias, result)
        sums = self._in_fp8(a, b) if summation == "native" and library.name == "JAX" else None
        if sums is None:
            left, right = (
                self.dequantize(x, "float32", None) if x.scheme else _floats(x.data, like)
                for x in (a, b)
            )
            sums = library.dot(left, right)
        for addend in filter(None, (initial, bias)):
            sums = sums + _floats(addend, like)
        total = Operand(array_namespace(like.array).asarray(sums), "float32", library)
        return (
            total.array
            if result == "float32"
            else _stored(_packed(_read(total), result), result, total, None)
        )

    def prepare(self, b: Parts) -> Prepared:
        return through_matmul(self, b)

    def _in_fp8(self, a: Parts, b: Parts) -> Array | None:
        """The sums by a product of FP8 types, if the operands allow one."""
        from fp8kit._backends.portable import xla_product

        if not (xla_product.is_fp8(a) and xla_product.is_fp8(b)):
            return None
        a, b = self.plain(a), self.plain(b)
        if (step := xla_product.depth_of_step(a, b)) is None:
            return None
        a_scale, b_scale = (
            x.scheme
            and _floats(Operand(x.scale, scale_type(x.scheme).element, x.data.library), x.data)
            for x in (a, b)
        )
        return xla_product.product(a, a_scale, b, b_scale, step)


def _words(x: Operand) -> Array:
    """x's bits as int32, or int64 for a wider type. Signed integers keep their value.

    There is at least one axis, because NumPy's scalars would warn where they wrap.
    """
    array, element, library = x
    size = size_of(element)
    if isinstance(array, np.ndarray) and not array.dtype.isnative:
        array = array.byteswap().view(array.dtype.newbyteorder())
    if element != "bool":
        array = library.view(array, f"int{8 * size}" if size > 1 or element == "int8" else "uint8")
    words = as_type(array, "int64" if size == 8 else "int32")
    if element == "uint16":
        words = words & 0xFFFF
    return words if words.ndim else array_namespace(words).reshape(words, (1,))


def _read(x: Operand) -> Number:
    words, element = _words(x), x.element
    if element == "float64":
        return numbers.unpack_float64(words)
    if isinstance(element, str) and element in (*INTEGERS, "bool"):
        return numbers.unpack_integer(words, max(32, 8 * size_of(element)), element[0] == "i")
    return numbers.unpack(words, Layout.of(element))


def _packed(x: Number, result: str, clamp: bool = False) -> Array:
    return (
        numbers.pack_float64(x)
        if result == "float64"
        else numbers.pack(x, Layout.of(result), clamp)
    )


def _stored(
    words: Array, result: Element, like: Operand, out: Array | None, shape: Shape | None = None
) -> Array:
    """A C-ordered array of `result`, by default of like's shape."""
    size, library, xp = size_of(result), like.library, array_namespace(words)
    storage = "uint8" if size == 1 else f"int{8 * size}"
    words = xp.reshape(as_type(words, storage), like.array.shape if shape is None else shape)
    if out is None:
        return library.view(library.contiguous(words), result)
    library.view(out, storage)[...] = words
    return out


def _float32_words(x: Operand, clamp: bool = True) -> Array:
    return _words(x) if x.element == "float32" else numbers.pack(_read(x), FLOAT32, clamp)


def _on_same_device(x: Operand, like: Operand) -> bool:
    library = like.library
    return x.library is library and library.device(x.array) == library.device(like.array)


def _moved(words: Array, like: Operand) -> Array:
    return array_namespace(like.array).asarray(words, device=device(like.array))


def _words_on_device(x: Operand, like: Operand) -> Array:
    if _on_same_device(x, like):
        return _words(x)
    return _moved(_words(Operand(x.library.host(x.array), x.element, NUMPY)), like)


def _floats(x: Operand, like: Operand) -> Array:
    """x's values, rounded to float32, on the device of `like`."""
    if not _on_same_device(x, like):
        return _moved(host_floats(x), like)
    if x.element == "float32":
        return x.array
    words = _float32_words(x, clamp=False)
    return _stored(words, "float32", like, None, tuple(x.array.shape))


def _number(tensor_scale: Array | None, x: Operand) -> Number | None:
    return None if tensor_scale is None else _read(Operand(tensor_scale, "float32", x.library))


def _multipliers(scale: Array, scheme: Scheme, tensor_scale: Array | None, x: Operand) -> Number:
    """What each block of x is multiplied by."""
    values = _read(Operand(scale, scale_type(scheme).element, x.library))
    return scaling.times(values, _number(tensor_scale, x))


def _encoded(value: Number, cast: Cast, random: Random, x: Operand) -> Array:
    seed, offset, given = random
    bits = None
    if given is not None:
        bits = _words_on_device(given, x)
    elif cast.rounding == "stochastic":
        if isinstance(seed, int):
            key = _moved(np.array([philox.signed(seed), philox.signed(seed >> 32)], np.int32), x)
        else:
            key = x.library.view(seed.reshape(-1), "int32")
        bits = philox.random_bits(key, offset, value.exponent)
    return codes.encode(value, cast, bits)


PORTABLE = Portable()
