"""The `Backend` for torch tensors on a GPU. Only a kernel's first use waits for the device."""

import contextlib
import dataclasses
import math
from typing import Any

import torch

from fp8kit._backends import packing
from fp8kit._backends.libraries.torch import TORCH, dtype_for, words_of
from fp8kit._backends.native.backend import NATIVE
from fp8kit._backends.native.matrices import host_floats
from fp8kit._backends.protocol import (
    Array,
    BothWays,
    Operand,
    Parts,
    Prepared,
    Random,
    through_matmul,
)
from fp8kit._backends.triton import (
    cards,
    constants,
    kernels,
    probes,
    tensor_cores,
    tensor_scales,
    training,
)
from fp8kit._backends.triton.launch import UntrustedError, launcher, zeros
from fp8kit._backends.triton.tiles import TILE, Tiling, flat_tiling, tiling
from fp8kit._spec import geometry
from fp8kit._spec.accumulator import Emulation, Summation
from fp8kit._spec.cast import Cast
from fp8kit._spec.elements import FLOATS, INTEGERS, Element
from fp8kit._spec.format import Format
from fp8kit._spec.scheme import Scheme, Shape, is_plain, plain_scheme, scale_type


class Triton:
    """Allocates results and launches kernels on the current stream."""

    wants_k_contiguous = True

    def encode(
        self, x: Operand, cast: Cast, random: Random, result: Element, out: Array | None
    ) -> Array:
        out = _result(x, result, out)
        _narrow(x, out, cast, random, flat_tiling(out.numel()))
        return out

    def round(
        self, x: Operand, cast: Cast, random: Random, result: str, out: Array | None
    ) -> Array:
        out = _result(x, result, out)
        types = {"CODE": constants.stored(cast.format), "TARGET": constants.stored(result)}
        _narrow(x, out, cast, random, flat_tiling(out.numel()), None, None, **types)
        return out

    def decode(self, codes: Operand, format: Format, result: str, out: Array | None) -> Array:
        out = _result(codes, result, out)
        _widen(codes, out, format, result, flat_tiling(out.numel()))
        return out

    def round_scales(self, scales: Operand, scheme: Scheme, shape: Shape, like: Operand) -> Array:
        rounded = _empty(shape, scale_type(scheme).element, like)
        if scales.library is TORCH and scales.array.device == like.array.device:
            if scale_type(scheme).is_narrow:
                values = self._floats(Parts(scales), like).expand(shape)
                return tensor_scales.stored(
                    self, values, (values > 0) & values.isfinite(), scheme, False
                )
            _make_scales(scales._replace(array=scales.array.expand(shape)), rounded, scheme, True)
            return rounded
        # Host values are checked and rounded on the host. Filling with a lone one avoids a copy.
        given = words_of(NATIVE.round_scales(scales, scheme, scales.array.shape, like))
        if given.numel() == 1:
            words_of(rounded).fill_(given.item())
        else:
            words_of(rounded).copy_(given)
        return rounded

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
        if is_plain(scheme):
            return self._quantize_plain(x, scheme, cast, random, result, scale)
        plain, divisors = plain_scheme(scheme), scale
        if scale_type(scheme).is_narrow:
            if scale is None:
                amax = _maxima(x._replace(array=_source(x)), scheme).view(torch.float32)
                if scheme.tensor_scale and tensor_scale is None:
                    tensor_scale = tensor_scales.choose_tensor_scale(amax, scheme)
                scale = tensor_scales.choose(self, amax, scheme, tensor_scale)
            divisors = tensor_scales.multiplied(self, scale, scheme, tensor_scale)
        elif scheme.scale_rule == "floor":
            plain = dataclasses.replace(plain, scale_rule="floor")
        made = self._quantize_plain(x, plain, cast, random, result, divisors)
        data = made.data
        if scheme.packed:
            data = data._replace(array=packing.pack(data.array, geometry.packed_axis(scheme)))
        return Parts(data, made.scale if scale is None else scale, scheme, tensor_scale)

    def plain(self, x: Parts) -> Parts:
        if x.scheme is None or is_plain(x.scheme):
            return x
        data, scale = x.data.array, x.scale
        if x.scheme.packed:
            data = packing.unpack(data, geometry.packed_axis(x.scheme), torch)
        if scale_type(x.scheme).is_narrow:
            scale = tensor_scales.multiplied(self, scale, x.scheme, x.tensor_scale)
        return Parts(x.data._replace(array=data), scale, plain_scheme(x.scheme))

    def _quantize_plain(
        self,
        x: Operand,
        scheme: Scheme,
        cast: Cast,
        random: Random,
        result: Element,
        scale: Array | None,
    ) -> Parts:
        x = x._replace(array=_source(x))
        out, shape = _result(x, result, None), tuple(x.array.shape)
        given = scale is not None
        tiles, scaling = _tiling(shape, scheme, fuse=not given), None
        if scale is None:
            scale = _empty(geometry.scale_shape(scheme, shape), scale_type(scheme).element, x)
            if tiles.whole_blocks:
                scaling = constants.scaling(scheme)
            else:
                _make_scales(Operand(_maxima(x, scheme), "float32", TORCH), scale, scheme, False)
        types = {"SCALE": constants.stored(scale_type(scheme).element), "SCALING": scaling}
        _narrow(x, out, cast, random, tiles, words_of(scale), scheme, GIVEN=given, **types)
        return Parts(Operand(out, scheme.format, TORCH), scale, scheme)

    def quantize_both(self, x: Operand, cast: Cast, random: Random, target: BothWays) -> bool:
        return training.quantize_both(x, cast, random, target)

    def dequantize(self, x: Parts, result: str, out: Array | None) -> Array:
        x = self.plain(x)
        assert x.scheme is not None
        out = _result(x.data, result, out)
        tiles = _tiling(tuple(out.shape), x.scheme, fuse=False)
        scales = words_of(x.scale).contiguous(), scale_type(x.scheme).element
        _widen(x.data, out, x.scheme.format, result, tiles, scales)
        return out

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
        if isinstance(summation, Emulation):
            return NATIVE.matmul(a, b, shape, summation, initial, bias, result)
        addends, sums = [x for x in (initial, bias) if x is not None], None
        if summation == "native":
            fused = [tuple(x.array.shape) for x in addends] in ([], [shape[-1:]])
            row = self._row(addends[0], a.data) if fused and addends else None
            sums = tensor_cores.multiply(self, a, b, row, result if fused else "float32")
            if fused and sums is not None:
                return sums
        if sums is None:
            sums = TORCH.dot(self._floats(a, a.data), self._floats(b, a.data))
        for addend in addends:
            sums += self._floats(Parts(addend), a.data)
        return sums.to(dtype_for(result))

    def prepare(self, b: Parts) -> Prepared:
        return through_matmul(self, b)

    def _row(self, x: Operand, like: Operand) -> Operand:
        """A bias as contiguous floats on the device of `like`, which it usually is already."""
        if x.library is TORCH and x.array.device == like.array.device and x.element in FLOATS:
            return Operand(x.array.detach().contiguous(), x.element, TORCH)
        return Operand(self._floats(Parts(x), like).contiguous(), "float32", TORCH)

    def _floats(self, x: Parts, like: Operand) -> Array:
        """x's values in float32, on the device of `like`."""
        array, element, library = x.data
        if x.scheme is not None:
            return self.dequantize(x, "float32", None)
        if library is not TORCH or array.device != like.array.device:
            values, device = torch.from_numpy(host_floats(x.data)), like.array.device
            if values.numel() == 1:  # a kernel argument, since a copy would synchronize
                return values.new_full(values.shape, values.item(), device=device)
            return values.to(device)
        if isinstance(element, Format):
            return self.decode(x.data, element, "float32", None)
        return array.float()


def _empty(shape: Shape, element: Element, like: Operand) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype_for(element), device=like.array.device)


def _result(x: Operand, element: Element, out: torch.Tensor | None) -> torch.Tensor:
    return _empty(x.array.shape, element, x) if out is None else out


def _source(x: Operand) -> torch.Tensor:
    """x as a kernel reads it: contiguous, with any type but an integer viewed as its bits."""
    words = words_of(x.array).contiguous()
    return words.view(x.array.dtype) if x.element in INTEGERS else words


def _tiling(shape: Shape, scheme: Scheme, fuse: bool, size: int = TILE) -> Tiling:
    return (
        flat_tiling(0)
        if 0 in shape
        else tiling(shape, geometry.block_shape(scheme, shape), fuse, size)
    )


def _maxima(x: Operand, scheme: Scheme) -> torch.Tensor:
    """The bits of each block's largest magnitude. Larger tiles mean fewer atomic operations."""
    shape = tuple(x.array.shape)
    grid, tiles = geometry.scale_shape(scheme, shape), _tiling(shape, scheme, False, 8 * TILE)
    amax = zeros(math.prod(grid), x.array.device)
    _launch(kernels.measure, tiles, x.array, amax, SOURCE=constants.stored(x.element))
    return amax.view(grid)


def _make_scales(source: Operand, scale: torch.Tensor, scheme: Scheme, given: bool) -> None:
    _launch(
        kernels.make_scales,
        flat_tiling(scale.numel()),
        _source(source),
        words_of(scale),
        SOURCE=constants.stored(source.element),
        SCALE=constants.stored(scale_type(scheme).element),
        SCALING=constants.GIVEN_SCALES if given else constants.scaling(scheme),
        GIVEN=given,
    )


def _narrow(
    x: Operand,
    out: torch.Tensor,
    cast: Cast,
    random: Random,
    tiles: Tiling,
    scales: torch.Tensor | None = None,
    scheme: Scheme | None = None,
    **types: Any,
) -> None:
    seed, offset, bits = random
    kind, pointer = "", None
    if bits is not None:
        kind, pointer = "bits", words_of(bits.array).contiguous()
    elif isinstance(seed, torch.Tensor):
        kind, pointer, seed = "seed", seed, 0
    numbers = (seed + 2**63) % 2**64 - 2**63, offset // 8, offset % 8
    arguments = kernels.narrow, tiles, _source(x), words_of(out), scales, pointer, *numbers
    types = dict.fromkeys(("SCALE", "SCALING", "GIVEN", "CODE", "TARGET")) | types
    types |= {
        "SOURCE": constants.stored(x.element),
        "RANDOM": kind,
        "ALIGNED": cast.rounding == "stochastic" and offset % 8 == 0 and tiles.starts_at_eights,
    }
    encoding = constants.device_encoding(cast, cards.card_of(out.device).has_fp8)
    if encoding.hardware and types["TARGET"] is None:
        probe = probes.OneWay(x.element, cast, scheme, tiles.tile, types["SCALING"] is not None)
        with contextlib.suppress(UntrustedError):
            _launch(*arguments, probe=probe, CAST=encoding, **types)
            return
    _launch(*arguments, CAST=constants.device_encoding(cast, False), **types)


def _widen(
    codes: Operand,
    out: torch.Tensor,
    format: Format,
    result: str,
    tiles: Tiling,
    scales: tuple[torch.Tensor, Element] | None = None,
) -> None:
    _launch(
        kernels.widen,
        tiles,
        _source(codes),
        words_of(out),
        scales[0] if scales else None,
        CODE=constants.stored(format),
        SCALE=constants.stored(scales[1]) if scales else None,
        TARGET=constants.stored(result),
    )


def _launch(kernel: Any, tiles: Tiling, *arguments: Any, **constants: Any) -> None:
    launcher(kernel, tiles.warps, TILE=tiles.tile, **constants)(
        tiles.programs, *arguments, tiles.sizes
    )


TRITON = Triton()
