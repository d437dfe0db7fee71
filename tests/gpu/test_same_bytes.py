"""The Triton kernels give the bytes that the native core gives NumPy arrays."""

import traceback

import ml_dtypes
import numpy as np
import pytest
import torch

import fp8kit as fp8
from fp8kit import Scheme
from fp8kit._backends.triton import cards
from fp8kit._spec.cast import OVERFLOWS

from support import fp4, inputs, oracle, pretend, roundings, wide
from support.compare import assert_same_bytes
from support.tensors import to_torch, to_words

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
ROUNDINGS = [*oracle.DETERMINISTIC, "stochastic"]


def same(verb, x, device, *arguments, **options):
    if options.get("rounding") == "stochastic":
        options.setdefault("seed", 2**63 + 5)
    actual = verb(to_torch(x, device), *arguments, **options)
    assert actual.device.type == device
    note = f"{x.dtype} {arguments} {options}"
    assert_same_bytes(to_words(actual), verb(x, *arguments, **options), x, note)


def same_scaling(x, device, scheme, scale=None, dtype="float32", **options):
    if options.get("rounding") == "stochastic":
        options.setdefault("seed", 7)
    given = to_torch(scale, device) if isinstance(scale, np.ndarray) else scale
    actual = fp8.quantize(to_torch(x, device), scheme, scale=given, **options)
    expected = fp8.quantize(x, scheme, scale=scale, **options)
    assert_same_bytes(to_words(actual.scale), expected.scale, note="scales")
    assert_same_bytes(to_words(actual.data), expected.data, x, "codes")
    values = fp8.dequantize(actual, dtype=dtype)
    assert_same_bytes(to_words(values), fp8.dequantize(expected, dtype=dtype), x, "values")


def hard(format, dtype):
    between = inputs.spread_out(np.random.default_rng(0), 500, format).clip(-3e38, 3e38)
    x = np.append(inputs.edges(format, dtype), dtype(between))
    # A tile takes a shorter path if it is all finite, or all inside the range. One of each leads.
    inside, finite = x[np.abs(x) <= format.max], x[np.isfinite(x)]
    return np.concatenate([np.resize(inside, 4096), np.resize(finite, 4096), x])


def sampled(cases, step):
    """The interpreter is slow, so there it leaves all but some cases to the slow tests."""
    marks = () if torch.cuda.is_available() else pytest.mark.slow
    return [pytest.param(case, marks=marks if at % step else ()) for at, case in enumerate(cases)]


@pytest.mark.parametrize("format", sampled(inputs.FORMATS, 2), ids=str)
def test_every_format_and_rounding(format, device):
    # Each combination is a kernel to compile, so the overflow modes take turns.
    turn = inputs.FORMATS.index(format)
    for position, rounding in enumerate(ROUNDINGS):
        mode = {"rounding": rounding, "overflow": oracle.MODES[(turn + position) % 3][1]}
        same(fp8.encode, hard(format, np.float32), device, format, **mode)
        if position == turn % 6:
            same(fp8.round, hard(format, np.float64), device, format, **mode)
    codes = np.arange(2**format.bits, dtype=np.uint8)
    same(fp8.decode, codes, device, format, dtype=FLOATS[turn % 3])


@pytest.mark.parametrize("format", wide.FORMATS, ids=str)
def test_formats_of_more_than_8_bits(format, device):
    turn = wide.FORMATS.index(format)
    for position, rounding in enumerate(ROUNDINGS):
        mode = {"rounding": rounding, "overflow": OVERFLOWS[(turn + position) % 4]}
        x = wide.hard(format, FLOATS[2 + (turn + position) % 2])[::3]
        same(fp8.round if position % 3 == turn % 3 else fp8.encode, x, device, format, **mode)
    codes = wide.some_codes(format)
    codes = np.append(codes, codes | format._sign_code).astype(format._code_type)
    same(fp8.decode, codes, device, format, dtype=FLOATS[turn % 4])


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
def test_casts_to_float_types(name, device):
    for source in wide.hard(fp8.Format.of(name), np.float32), inputs.all_16_bit("float16")[::9]:
        same(fp8.cast, source, device, name, rounding="stochastic")


@pytest.mark.parametrize("overflow", ["nonfinite", "saturate", "propagate"])
@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e8m0fnu"])
def test_every_mode_and_float_type(name, overflow, device):
    format = fp8.Format.of(name)
    for rounding in ROUNDINGS:
        same(fp8.cast, hard(format, np.float32), device, name, rounding=rounding, overflow=overflow)
    for x in (
        inputs.all_16_bit("float16"),
        inputs.all_16_bit("bfloat16"),
        hard(format, np.float64),
    ):
        same(fp8.cast, x, device, name, overflow=overflow)
    same(fp8.round, inputs.all_16_bit("float16"), device, name, overflow=overflow)


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_from_a_format(name, device):
    x = np.arange(256, dtype=np.uint8).view(fp8.Format.of(name).dtype)
    for to in (*FLOATS, "e4m3fn"):
        same(fp8.cast, x, device, to)
    same(fp8.round, x, device, "e3m4")


@pytest.mark.parametrize("dtype", ["bool", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integers(dtype, device):
    ties = np.uint64([17, 19, 2**24 + 1])[:, None] << np.arange(60, dtype=np.uint64)
    x = np.concatenate([ties - 1, ties, ties + 1, ~ties, ~ties + 1], axis=1).astype(dtype)
    same(fp8.encode, x, device, fp8.Format(5, 2, bias=-35 if x.itemsize > 2 else 15))
    same(fp8.encode, x, device, fp8.Format(4, 3, bias=-50))
    same_scaling(x, device, Scheme(block=(1, 4)))


@pytest.mark.parametrize("offset", [0, 3, 2**35 - 16, 2**64 - 8, 2**64 - 1])
def test_the_random_stream(offset, device):
    x = np.random.default_rng(0).standard_normal((40, 264)).astype(np.float32)
    for seed in (1, 2**32 - 1, 2**64 - 1):
        same(fp8.encode, x, device, "e4m3fn", rounding="stochastic", seed=seed, offset=offset)
    for columns in (264, 261):
        same_scaling(x[:, :columns], device, "tile", rounding="stochastic", offset=offset)


def test_given_random_bits(device):
    x = hard(fp8.Format.of("e5m2"), np.float32)
    bits = np.random.default_rng(0).integers(65536, size=x.shape, dtype=np.uint16)
    options = {"rounding": "stochastic", "random_bits": to_torch(bits, device)}
    expected = oracle.encode(x, fp8.Format.of("e5m2"), "stochastic", random=bits)
    assert_same_bytes(to_words(fp8.encode(to_torch(x, device), "e5m2", **options)), expected)


@pytest.mark.parametrize("dtype", sampled(FLOATS, 2))
@pytest.mark.parametrize("preset", ["tensor", "channel", "tile", "block", "mxfp8"])
def test_presets(preset, dtype, device):
    x = inputs.spread_out(np.random.default_rng(0), (130, 400)).astype(dtype)
    x[3] = 0
    same_scaling(x, device, preset, dtype=dtype)
    x[1, 5], x[129, 399] = -np.nan, np.inf
    same_scaling(x, device, preset, dtype=dtype)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("format", ["e5m2", "e4m3fnuz", "e2m1fn", "binary8p3ue"])
def test_scaling_to_other_formats(format, rounding, device):
    x = inputs.spread_out(np.random.default_rng(0), (9, 256)).astype(np.float32)
    x[1, 5] = np.nan
    same_scaling(x, device, Scheme.of("tile", format=format), rounding=rounding)


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((), None),
        ((5, 0), (1, -1)),
        ((0, 5), (1, 32)),
        ((1000,), (7,)),
        ((33, 70), (1, 1)),
        ((300, 70), (128, 1)),
        ((300, 70), (-1, 1)),
        ((40_000, 3), (-1, 1)),
        ((2, 40_001), (1, -1)),
        ((300, 500), (200, 300)),
        ((3, 50, 70), (16, 24)),
        ((5, 3, 20, 33), (2, 1, 3, 16)),
        ((5, 7, 20), (2, -1, 8)),
    ],
    ids=str,
)
def test_any_block(shape, block, device):
    x = np.asarray(inputs.spread_out(np.random.default_rng(0), shape), np.float32)
    same_scaling(x, device, Scheme(block=block))


@pytest.mark.parametrize("scaling", inputs.SCALINGS, ids=lambda s: "-".join(s.values()))
@pytest.mark.parametrize("format", ["e4m3fn", *inputs.UNUSUAL[:4:3]], ids=str)
def test_scales_over_the_whole_of_float32(format, scaling, device):
    scheme = Scheme(format, (2,), **scaling)
    with np.errstate(over="ignore"):
        powers = np.float32(2.0 ** np.arange(-149, 128))
        amax = np.concatenate([powers, powers * np.float32(scheme.format.max), powers * 1.37])
    amax = np.concatenate([amax, np.nextafter(amax, 0), np.nextafter(amax, np.inf)])
    same_scaling(np.stack([amax * 0.3, -amax], axis=1), device, scheme, dtype="float16")


@pytest.mark.parametrize("scaling", inputs.SCALINGS[:4], ids=lambda s: s["scale_format"])
def test_given_scales(scaling, device):
    scale = np.float32(2.0 ** np.linspace(-149, 127.9, 301))[:, None]
    x = np.tile(np.float32([0, -1e-40, 1, -3e38, np.inf, -np.inf, -np.nan, 7]), (301, 1))
    for format, given in (("e4m3fn", scale), ("e5m2", scale.tolist()), ("e5m2", 0.3)):
        same_scaling(x, device, Scheme(format, (1, -1), **scaling), given)


def near_midpoints(format):
    """Within an ulp of a midpoint times the scale, an approximate quotient is wrong."""
    rng = np.random.default_rng(0)
    amax = np.float32(2.0 ** rng.uniform(-125, 127, (1000, 1)))
    x = np.float32(rng.choice(oracle.breakpoints(format)[:-3], (1000, 128)) * (amax / format.max))
    x = (x.view(np.int32) + rng.integers(2, size=x.shape, dtype=np.int32)).view(np.float32)
    x[:, :1] = amax
    return x * rng.choice(np.float32([1, -1]), x.shape)


def test_values_cannot_raise_on_a_device(device):
    x = torch.tensor([[-torch.nan, 1.0]] * 4, device=device)
    assert fp8.encode(x, "e2m1fn")[0].tolist() == [0, 2]
    assert fp8.decode(torch.tensor([16], dtype=torch.uint8, device=device), "e2m1fn").isnan()
    q = fp8.quantize(x, scale=torch.tensor([[0], [-1], [torch.inf], [2]], device=device))
    assert q.scale.isnan().flatten().tolist() == [True, True, True, False]
    assert to_words(q.data)[:, 1].tolist() == [0, 0, 0, 0x30]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.float8_e5m2], ids=str)
def test_round_keeps_nan_in_a_format_without_one(device, dtype):
    x = torch.tensor([torch.nan, -torch.nan, torch.inf, -1.25]).to(device, dtype)
    expected = np.array([np.nan, np.nan, 6, -1], str(dtype).removeprefix("torch."))
    assert to_words(fp8.round(x, "e2m1fn")).tobytes() == expected.tobytes()


def test_layouts_out_and_gradients(device):
    x = np.random.default_rng(0).standard_normal((70, 130)).astype(np.float32)
    tensor = to_torch(x, device)
    for ours, theirs in ((tensor.T, x.T), (tensor.flatten()[1:], x.ravel()[1:])):
        out = torch.zeros(ours.shape, device=device)
        assert fp8.round(ours, "e5m2", out=out) is out
        assert_same_bytes(to_words(out), fp8.round(theirs, "e5m2"))
    q, expected = fp8.quantize(tensor.T, "mxfp8"), fp8.quantize(x.T, "mxfp8")
    assert_same_bytes(to_words(fp8.dequantize(q.T)), fp8.dequantize(expected.T))
    with pytest.raises(ValueError, match="overlaps"):
        fp8.round(tensor[1:], "e5m2", out=tensor[:-1])
    fp8.round(tensor.requires_grad_(), "e5m2").sum().backward()
    assert (tensor.grad == 1).all()


@pytest.mark.parametrize("has_fp8", [False, True])
@pytest.mark.parametrize("name", ["e4m3fn", "e5m2"])
def test_with_and_without_the_hardware_conversion(name, has_fp8, device, monkeypatch):
    format = fp8.Format.of(name)
    if device == "cpu":
        pretend.exact_instructions(monkeypatch)
    elif torch.version.hip or torch.cuda.get_device_capability() < (9, 0):
        has_fp8 = False
    monkeypatch.setattr(cards, "card_of", lambda _: cards.Card(has_fp8))
    x = hard(format, np.float32)
    for overflow in ("nonfinite", "saturate", "propagate"):
        same(fp8.encode, x, device, format, overflow=overflow)
    same_scaling(x, device, Scheme(format, (4,)))
    same_scaling(near_midpoints(format), device, Scheme.of("tile", format=format))


def test_a_rounding_that_the_kernels_lack_fails(device, monkeypatch):
    from triton.errors import TritonError

    roundings.add_one(monkeypatch)
    with pytest.raises(TritonError) as caught:
        fp8.encode(torch.ones(4, device=device), "e4m3fn", rounding=roundings.NEW)
    assert "unknown rounding" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("scheme", fp4.UNSEARCHED, ids=str)
def test_packing_and_tensor_scales(scheme, device):
    fp4.assert_same_as_native(scheme, lambda x: to_torch(x, device), to_words)
