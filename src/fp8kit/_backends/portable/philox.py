"""The random bits of stochastic rounding: Philox4x32-10, in int32 that wraps."""

import math
from collections.abc import Callable

from array_api_compat import array_namespace, device

from fp8kit._backends.portable.numbers import as_type
from fp8kit._backends.protocol import Array

_HALF = 0xFFFF

_State = tuple[Array, ...]  # the counter's four words, and the key's two
_Repeat = Callable[[int, Callable[[_State], _State], _State], _State]


def signed(word: int) -> int:
    """The int32 with the same low 32 bits."""
    return (word + 2**31) % 2**32 - 2**31


def _high_half(word: Array) -> Array:
    return word >> 16 & _HALF


def _product(x: Array, factor: int) -> tuple[Array, Array]:
    """The high and low words of the unsigned product."""
    x_high, x_low, (high, low) = _high_half(x), x & _HALF, divmod(factor, 1 << 16)
    first = x_high * low + _high_half(x_low * low)
    second = x_low * high + (first & _HALF)
    return x_high * high + _high_half(first) + _high_half(second), x * signed(factor)


def _round(state: _State) -> _State:
    a, b, c, d, key0, key1 = state
    (high0, low0), (high1, low1) = _product(a, 0xD2511F53), _product(c, 0xCD9E8D57)
    next_key = key0 + signed(0x9E3779B9), key1 + signed(0xBB67AE85)
    return high1 ^ b ^ key0, low1, high0 ^ d ^ key1, low0, *next_key


def _unrolled(count: int, step: Callable[[_State], _State], state: _State) -> _State:
    for _ in range(count):
        state = step(state)
    return state


def random_bits(key: Array, offset: int, like: Array, repeat: _Repeat = _unrolled) -> Array:
    """16 bits for each element of `like`. The key is the seed's low and high words.

    `repeat` runs the rounds, and may do so in a compiler's own loop.
    """
    xp, size = array_namespace(like), math.prod(like.shape)
    first, skipped = divmod(offset, 8)
    index = xp.arange(-(-(skipped + size) // 8), dtype=xp.int32, device=device(like))
    carry = as_type(index > min(2**32 - 1 - first % 2**32, 2**31 - 1))
    a, b = index + signed(first), carry + signed(first >> 32)
    c = d = xp.zeros_like(index)
    a, b, c, d, *_ = repeat(10, _round, (a, b, c, d, key[:1], key[1:]))
    # Selected and not stacked, which XLA runs thirty times as slowly.
    half = xp.arange(8, dtype=xp.int32, device=device(like))
    a, b, c, d = (word[:, None] for word in (a, b, c, d))
    word = xp.where(half < 4, xp.where(half < 2, a, b), xp.where(half < 6, c, d))
    stream = xp.reshape(word >> (half & 1) * 16 & _HALF, (-1,))
    return xp.reshape(stream[skipped : skipped + size], like.shape)
