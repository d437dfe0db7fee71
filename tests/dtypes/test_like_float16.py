"""Operation by operation, with float16 as the control."""

import copy
import itertools
import json
import numbers
import pickle
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import fp8kit as fp8

from support.compare import assert_same_bytes
from support.needs import ROOT

pytestmark = pytest.mark.filterwarnings("error")

IS_OLD_NUMPY = np.lib.NumpyVersion(np.__version__) < "2.4.0"
FORMAT = fp8.Format(4, 3, bias=9)
DTYPE, OTHER = FORMAT.dtype, fp8.Format.of("binary8p3se").dtype
EVERY = np.random.default_rng(0).permutation(np.arange(512).astype(np.uint8)).view(DTYPE)
NUMBERS = EVERY[~np.isnan(EVERY)]


def placed(x):
    np.place(x := x.copy(), x > x[3], x[:2])
    return x


def gathered(x):
    np.maximum.at(x := x.copy(), [0, 0, 1], x[5:8])
    return x


# Their results are exact in both types.
EXACT = {
    "sort": lambda x: np.sort(x.reshape(2, -1), axis=0),
    "partition": lambda x: np.partition(x, 100)[100],
    "argsort": lambda x: np.argsort(x, kind="stable"),
    "lexsort": lambda x: np.lexsort([x[::-1], np.sign(x)]),
    "unique": np.unique,
    "searchsorted": lambda x: np.searchsorted(np.sort(x), x, "right"),
    "where": lambda x: np.where(x < x[::-1], x, -x),
    "clip": lambda x: np.clip(x, -abs(x[::-1]), abs(x[1])),
    "min": lambda x: x.reshape(2, -1).min(axis=0),
    "max": lambda x: x.reshape(2, -1).max(axis=(0, 1)),
    "nanmax": np.nanmax,
    "argmax": np.argmax,
    "argmin": lambda x: x.reshape(-1, 2).argmin(axis=1),
    "isnan": np.isnan,
    "nan_to_num": lambda x: np.nan_to_num(x, posinf=3, neginf=-3),
    "nonzero": lambda x: np.nonzero(x)[0],
    "any": lambda x: x.reshape(-1, 2).all(axis=1),
    "comparisons": lambda x: np.stack([x[:, None] < x, x[:, None] == x, x[:, None] >= x]),
    "mask": lambda x: np.nan_to_num(x, posinf=0, neginf=0) * (x > 0),
    "floor": np.floor,
    "copysign": lambda x: np.copysign(x, x[::-1]),
    "modf": lambda x: np.stack(np.modf(x)),
    "frexp": lambda x: np.ldexp(*np.frexp(x)),
    "place": placed,
    "at": gathered,
    "frombuffer": lambda x: np.frombuffer(x.tobytes(), x.dtype),
    "byteswap": lambda x: x.byteswap().byteswap(inplace=True),
    "arange": lambda x: np.arange(-2, 2, 0.5, dtype=x.dtype),
    "copies": lambda x: copy.deepcopy(pickle.loads(pickle.dumps(x))),
    "scalars": lambda x: np.array([max(a, -b) for a, b in itertools.pairwise(x)]),
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("x", [EVERY, NUMBERS], ids=["every code", "no NaN"])
def test_exact_operations(name, x):
    with np.errstate(invalid="ignore"):
        actual, expected = EXACT[name](x), EXACT[name](x.astype(np.float16))
    assert actual.dtype == (DTYPE if expected.dtype == np.float16 else expected.dtype)
    np.testing.assert_array_equal(actual.astype(float), expected.astype(float))


MATH = "exp expm1 exp2 log log1p log2 sin cos tan tanh arctan arcsinh cbrt reciprocal square"
PAIRS = "arctan2 hypot power logaddexp remainder fmod floor_divide fmax heaviside"


@pytest.mark.parametrize("name", f"{MATH} {PAIRS}".split())
def test_math(name):
    ufunc = getattr(np, name)
    inputs = [EVERY, EVERY[::-1]][: ufunc.nin]
    with np.errstate(all="ignore"):
        actual = ufunc(*inputs)
        expected = fp8.round(ufunc(*(x.astype(np.float32) for x in inputs)), FORMAT)
    assert actual.dtype == DTYPE
    np.testing.assert_array_equal(actual.astype(np.float32), expected)


def test_steps():
    finite = np.unique(NUMBERS)[1:-1]
    assert (np.nextafter(finite[:-1], DTYPE.type("inf")) == finite[1:]).all()
    assert (np.nextafter(finite[1:], finite[0]) == finite[:-1]).all()
    assert np.spacing(DTYPE.type(1)) == np.finfo(DTYPE).eps == FORMAT.eps


@pytest.mark.parametrize(
    "call",
    [
        lambda t, top: top + top,
        lambda t, top: np.full(40_000, top) * top,
        lambda t, top: np.exp(top),
        lambda t, top: top / t(0),
        lambda t, top: np.log(t(0)),
        lambda t, top: t(0) / t(0),
        lambda t, top: np.sqrt(-top),
        lambda t, top: t("inf") - t("inf"),
        lambda t, top: t("inf") + t("nan") * top,
        lambda t, top: t(1e6),
        lambda t, top: np.float32([1, 1e6]).astype(t),
        lambda t, top: np.float32([np.inf, np.nan]).astype(t),
        lambda t, top: np.array([10**6]).astype(t),
        lambda t, top: np.array([1j]).astype(t),
        lambda t, top: np.ldexp(top, np.int32(1)),
        lambda t, top: np.divide(x := np.ones(4, t), np.zeros(4, np.longdouble), out=x),
        lambda t, top: np.nextafter(top, t("inf")),
    ],
)
def test_warnings(call):
    def warned(dtype):
        with warnings.catch_warnings(record=True, action="always") as caught:
            call(dtype.type, np.finfo(dtype).max)
        return {str(warning.message).partition(" in ")[0] for warning in caught}

    assert warned(DTYPE) == warned(np.dtype(np.float16))


def test_scalars():
    ours, theirs = DTYPE.type(-2.5), np.float16(-2.5)
    for function in (str, float, int, complex, bool, hash, round):
        assert function(ours) == function(theirs)
    assert f"{ours:8.3f}|{ours}|{ours!r}" == "  -2.500|-2.5|-2.5"
    assert (ours.item(), ours.as_integer_ratio(), ours.is_integer()) == (-2.5, (-5, 2), False)
    assert type(ours * ours) is type(-ours) is type(DTYPE.type()) is type(EVERY[0])
    assert all(isinstance(ours, kind) for kind in (DTYPE.type, np.floating, numbers.Real))
    assert np.dtype(type(ours)) == DTYPE
    assert {ours: 1}[-2.5] == 1
    assert np.issubdtype(DTYPE, np.inexact)
    assert DTYPE.kind == "f"
    assert str(np.array([2.5, 7.5], DTYPE)) == str(np.float16([2.5, 7.5]))
    for bad, error in (("one", ValueError), (1j, TypeError), (object(), TypeError)):
        with pytest.raises(error):
            DTYPE.type(bad)


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_are_wide(axis):
    ones = np.moveaxis(np.ones((1000, 3), DTYPE), 0, axis).copy()
    results = ones.sum(axis), ones.cumsum(axis).max(axis), ones.mean(axis), np.nansum(ones, axis)
    assert [(r.dtype, *r) for r in results] == [
        (np.float32, n, n, n) for n in (1000, 1000, 1, 1000)
    ]
    assert ones.sum(dtype=np.float64).dtype == np.float64
    assert np.ones(48, DTYPE).sum(dtype=DTYPE) == 48


def test_nothing_is_rounded_on_the_way_in():
    three, large = DTYPE.type(3), OTHER.type(448)
    assert three != 3.1
    assert large < 1000
    assert np.nansum(np.array([1, "nan"], DTYPE)) == 1
    assert np.nan_to_num(np.array(["nan", "-inf"], DTYPE)).tolist() == [0, -FORMAT.max]
    partners = 1e5, np.int8(101), large, ml_dtypes.float8_e5m2(384), ml_dtypes.bfloat16(101)
    for partner in partners:
        for total in (three + partner, np.add(partner, three)):
            assert (total.dtype, total) == (np.float32, 3 + float(partner))
    for other in (OTHER, np.int8, np.float16, ml_dtypes.float8_e5m2):
        assert np.result_type(DTYPE, other) == np.result_type(other, DTYPE) == np.float32
        assert not np.can_cast(other, DTYPE)
        assert np.dtype(other) != DTYPE
    assert np.concatenate([[three], [large]]).tolist() == [3, 448]


@pytest.mark.parametrize("number", [lambda q: q, np.float64], ids=["Python's", "float64"])
@pytest.mark.parametrize("name", ["percentile", "nanpercentile", "quantile", "nanquantile"])
def test_quantiles_are_right_or_refused(name, number):
    """Older versions would take 0.99 for 1, and give the maximum."""
    x = np.array([1] * 999 + [8], fp8.Format(4, 3, bias=6).dtype)
    q = number(99 if "percentile" in name else 0.99)
    if IS_OLD_NUMPY:
        with pytest.raises(TypeError, match=rf"np\.{name} needs NumPy 2\.4.*astype"):
            getattr(np, name)(x, q)
    else:
        assert getattr(np, name)(x, q) == 1
        assert np.percentile(np.arange(9, dtype=DTYPE), 30) == pytest.approx(2.4, abs=0.125)
    assert np.median(x) == np.quantile(x, [0.99]) == 1


def test_corners():
    assert DTYPE.type(3).round(2) == 3
    assert np.ldexp.reduce(np.array([1, 1, 1]), dtype=DTYPE) == 4
    assert np.prod(np.array([2, 3, 4], DTYPE), where=[True, False, True], dtype=DTYPE) == 8
    assert DTYPE.type("1e-99999999999999999999") == 0
    with pytest.warns(RuntimeWarning, match="overflow"):
        np.arange(0, 100, 10, dtype=DTYPE)
    for base in (DTYPE.type, type(EVERY[0])):
        with pytest.raises(TypeError, match="subclassed"):
            type("Mine", (base,), {})
    stray = np.arange(512).astype(np.uint8).view(fp8.Format(2, 2, nan=None).dtype)
    assert stray.tolist() == stray.astype(np.float32).tolist() == stray[:32].tolist() * 16


def test_products():
    x = np.full((2, 200), 0.5, DTYPE)
    assert ((x @ x.T).dtype, (x @ x.T).tolist()) == (np.float32, [[50, 50]] * 2)
    assert (np.dot(x, x.T).dtype, np.dot(x, x.T).tolist()) == (DTYPE, [[48, 48]] * 2)
    assert np.dot(*np.ones((2, 448), OTHER)) == 448


def test_files(tmp_path):
    EVERY.tofile(tmp_path / "raw")
    assert_same_bytes(np.memmap(tmp_path / "raw", DTYPE), EVERY)
    fp8.checkpoint.save(tmp_path / "x.safetensors", {"x": EVERY})
    loaded = fp8.checkpoint.open(tmp_path / "x.safetensors")["x"]
    assert loaded.dtype == DTYPE
    assert_same_bytes(loaded, EVERY)
    np.save(tmp_path / "x.npy", EVERY)
    codes = np.load(tmp_path / "x.npy")
    assert_same_bytes(codes.view(DTYPE), EVERY)
    for misuse in (lambda: codes.astype(DTYPE), lambda: codes.astype(float), lambda: codes + 1):
        with pytest.raises(TypeError):
            misuse()


def test_pickles_load_where_fp8kit_has_not_been_imported():
    odd = fp8.Format(3, 4, bias=-2, nan="all_ones", infinity=True, name="mine").dtype
    program = "import pickle, sys; print([x.tolist() for x in pickle.load(sys.stdin.buffer)])"
    things = np.array([1.5, -2], DTYPE), odd.type(17), np.array(448, OTHER)
    printed = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(things))
    assert printed.splitlines() == [b"[[1.5, -2.0], 17.0, 448.0]"]


def test_a_pickle_of_an_earlier_release_loads():
    stored = bytes.fromhex(
        "800228636e756d70792e5f636f72652e6d756c746961727261790a5f7265636f6e7374727563740a7100636e"
        "756d70790a6e6461727261790a71014b00857102635f636f646563730a656e636f64650a7103580100000062"
        "710458060000006c6174696e317105867106527107877108527109284b014b0285710a636e756d70790a6474"
        "7970650a710b636670386b69742e5f6474797065730a666c6f6174385f65346d3362390a710c898887710d52"
        "710e284b0358010000007c710f4e4e4e4b014b014b107471106289680358030000004cc39071116805867112"
        "52711374711462636e756d70792e5f636f72652e6d756c746961727261790a7363616c61720a7115680e6803"
        "5801000000547116680586711752711886711952711a680e680c74711b2e"
    )
    array, scalar, dtype, scalar_type = pickle.loads(stored)
    assert (array.tolist(), scalar.item()) == ([1.5, -2], 3)
    assert array.dtype == scalar.dtype == dtype == DTYPE
    assert scalar_type is DTYPE.type
    assert pickle.loads(pickle.dumps(type(scalar))) is type(scalar)


@pytest.mark.parametrize("text", [str, bytes, ">U40", "U3"])
def test_text_has_the_exact_value(text):
    for x in (EVERY, EVERY[::-3], np.tile(EVERY, 40)):
        actual, expected = x.astype(text), x.astype(np.float64).astype(text)
        assert (actual.dtype, actual.tolist()) == (expected.dtype, expected.tolist())
    assert np.can_cast(DTYPE, text) == np.can_cast(np.float16, text)


def test_the_verbs_take_these_arrays():
    assert_same_bytes(fp8.cast(EVERY, "float32"), EVERY.astype(np.float32))
    assert fp8.round(NUMBERS, "e5m2").dtype == DTYPE
    scaled = fp8.ScaledArray(NUMBERS, np.float32(2), fp8.Scheme(FORMAT))
    assert_same_bytes(fp8.dequantize(scaled), NUMBERS * 2)


def test_threads_share_one_dtype():
    def use(_):
        dtype = fp8.Format(3, 4, bias=6).dtype
        return dtype, (np.ones(100_000, dtype) * dtype.type(0.5)).sum()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(use, range(8))) == {(fp8.Format(3, 4, bias=6).dtype, 50_000)}


def test_every_public_function_agrees_or_is_listed():
    command = [sys.executable, "-m", "support.numpy_sweep", "float8_e4m3b8"]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1000:]
    outcomes = list(map(json.loads, done.stdout.splitlines()))
    compared = [name for name, _, outcome in outcomes if outcome == "same"]
    assert len(compared) > 3000
    assert len(set(compared)) > 550
    listed = (ROOT / "docs/dtypes.md").read_text().partition("## What raises")[2].partition("##")[0]
    # These depend on the type's size.
    by_nature = {"byteswap", "frombuffer", "ma.frombuffer", "spacing"}
    if IS_OLD_NUMPY:
        by_nature.add("sinc")  # it is float16 that is wrong there, with NaN at 0
    # These take dates, records or type codes, so nobody gives them floats.
    not_for_floats = {"busday_count", "busday_offset", "is_busday", "mintypecode"}
    not_for_floats |= {"record", "void", "ma.mvoid"}
    for name, shape, outcome in outcomes:
        short = re.sub(r"^(ndarray|numpy(\.lib\.stride_tricks)?)\.", "", name)
        allowed = short in by_nature or (outcome.startswith("raises") and f"`{short}`" in listed)
        allowed |= outcome.startswith("raises") and short in not_for_floats
        allowed |= short == "ma.masked_values" and shape in ("vvv", "vbv")  # it ignores `rtol`
        allowed |= "holds NaN or Inf, and" in outcome  # where float16 gives any integer
        allowed |= IS_OLD_NUMPY and "needs NumPy 2.4" in outcome
        assert outcome in ("same", "unchecked") or allowed, (name, shape, outcome)
