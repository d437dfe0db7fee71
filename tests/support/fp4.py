"""Schemes with packing, narrow scales or a search, and what the reference makes of them."""

import itertools
from dataclasses import replace

import numpy as np

import fp8kit as fp8
from fp8kit import Scheme
from fp8kit._spec import geometry, reference

NVFP4, MXFP4 = Scheme.of("nvfp4"), Scheme.of("mxfp4")
UNSEARCHED = [
    NVFP4,
    MXFP4,
    replace(MXFP4, scale_rule="floor", block=(32, 1)),
    replace(NVFP4, scale_rule="ceil", block=(6, 1)),
    Scheme("e4m3fn", (4, 8), scale_format="e4m3fn"),
    Scheme("e2m1fn", (1, -1), scale_format="bfloat16", packed=True),
]
SEARCHED = [
    replace(NVFP4, scale_rule="search"),
    replace(MXFP4, scale_rule="search"),
    Scheme("e4m3fn", (1, -1), scale_format="bfloat16", scale_rule="search"),
    Scheme("e5m2", (3, 50), scale_rule="search"),
    Scheme("e4m3fn", (1, 64), scale_format="float16", scale_rule="search"),
]


def hard(shape=(8, 140), size=1.0, seed=0):
    """Rows of very different sizes, one of zeros, and a block each with Inf and NaN."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape) * 2.0 ** rng.integers(-24, 1, (shape[0], 1)) * size
    x = x.clip(-3.4e38, 3.4e38).astype(np.float32)
    x[2], x[4, 3], x[5, -1], x[6, :4] = 0, np.inf, np.nan, -0.0
    return x


def blocks_of(x, scheme):
    """Each block's place among the scales, and its slices."""
    block = geometry.block_shape(scheme, x.shape)
    for at in itertools.product(*map(range, geometry.scale_shape(scheme, x.shape))):
        yield at, tuple(slice(i * n, i * n + n) for i, n in zip(at, block, strict=True))


def by_reference(x, scheme, importance=None, whole=None):
    """The unpacked codes, the scales, the tensor scale and the values."""
    blocks, block = list(blocks_of(x, scheme)), geometry.block_shape(scheme, x.shape)

    def padded(part):
        short = [(0, n - have) for n, have in zip(block, part.shape, strict=True)]
        return np.pad(part.astype(float), short).ravel().tolist()

    if scheme.tensor_scale and whole is None:
        whole = reference.tensor_scale([padded(x[part]) for _, part in blocks], scheme)
    codes, values = np.empty(x.shape, np.uint8), np.empty(x.shape, np.float32)
    scales = np.empty(geometry.scale_shape(scheme, x.shape))
    for at, part in blocks:
        weights = None if importance is None else padded(np.broadcast_to(importance, x.shape)[part])
        scales[at] = reference.block_scale(padded(x[part]), scheme, whole or 1.0, weights)
        times = reference.multiplier(scales[at], whole or 1.0)
        found = [reference.quantize(v, times, scheme.format) for v in x[part].astype(float).ravel()]
        codes[part] = np.reshape(found, x[part].shape)
        values[part] = np.reshape(
            [reference.dequantize(c, times, scheme.format) for c in found], x[part].shape
        )
    return codes, scales, whole, values


def unpacked(q):
    data = np.asarray(q.data).view(np.uint8)
    if not q.scheme.packed:
        return data
    axis = geometry.packed_axis(q.scheme)
    return np.stack([data % 16, data // 16], axis).reshape(q.shape)


def assert_same_as_native(scheme, adopt, words):
    """`adopt` makes an array that another back end takes, and `words` gives the bits of one."""
    from fp8kit._backends import choose

    def results(x, adopt):
        q = fp8.quantize(adopt(x), scheme, **options)
        return [q.data, q.scale, fp8.dequantize(q), *([q.tensor_scale] * scheme.tensor_scale)]

    given = {"scale": 0.3} | ({"tensor_scale": 1e-3} if scheme.tensor_scale else {})
    for size, options in (1, {}), (1e-33, {}), (3e38, {}), (1, given):
        x = hard(size=size)
        x = np.nan_to_num(x, posinf=np.inf) if options else x  # under a given scale, NaN may raise
        actual = results(x, adopt)
        forced, choose.forced = choose.forced, None
        try:
            expected = results(x, np.asarray)
        finally:
            choose.forced = forced
        for ours, theirs in zip(actual, expected, strict=True):
            assert np.asarray(words(ours)).tobytes() == theirs.tobytes(), (size, options)
