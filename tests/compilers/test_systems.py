import ctypes
import doctest
import importlib.util
import pickle
import runpy
import subprocess
from pathlib import Path

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case import node as onnx_cases
from onnx.reference import ReferenceEvaluator

import fp8kit as fp8
from fp8kit._spec.hard_inputs import hard_inputs
from fp8kit.compilers import systems

from support import inputs, oracle
from support.needs import ROOT, shared, tool

FLOATS = ["float16", "bfloat16", "float32", "float64"]
ONNX_TYPES = {
    "FLOAT8E4M3FN": "e4m3fn",
    "FLOAT8E5M2": "e5m2",
    "FLOAT8E4M3FNUZ": "e4m3fnuz",
    "FLOAT8E5M2FNUZ": "e5m2fnuz",
    "FLOAT8E8M0": "e8m0fnu",
    "FLOAT4E2M1": "e2m1fn",
    "FLOAT6E2M3": "e2m3fn",
    "FLOAT6E3M2": "e3m2fn",
}
ROUND_MODES = {"up": "toward_positive", "down": "toward_zero", "nearest": "nearest_even"}


def probes(format, source):
    if source in ("float16", "bfloat16"):
        return inputs.all_16_bit(source)
    return np.append(hard_inputs(format, source), np.array([np.nan, -np.nan], source))


def test_equal_to_the_recorded_sycl_and_cuda_bytes():
    data = np.load(shared("vendor-casts.npz"))
    assert len(data.files) == 13
    for key in data.files[1:]:
        name, format, rounding, overflow = key.split()
        actual = systems.get(name).cast(data["x"], format, rounding=rounding, overflow=overflow)
        np.testing.assert_array_equal(actual, data[key], key, strict=True)


def test_sycl_defaults():
    data, sycl = np.load(shared("vendor-casts.npz")), systems.get("sycl")
    for spelling, key in {
        "fp8_e4m3": "sycl e4m3fn nearest_even saturate",
        "fp8_e5m2": "sycl e5m2 nearest_even saturate",
        "fp8_e8m0": "sycl e8m0fnu toward_positive saturate",
    }.items():
        np.testing.assert_array_equal(sycl.cast(data["x"], spelling), data[key])


def test_sycl_overflows_e5m2_before_rounding_and_narrows_float64():
    sycl = systems.get("sycl")
    codes = sycl.cast(np.float32([57344, 57345, -57345]), "e5m2", overflow="nonfinite")
    assert codes.tolist() == [0x7B, 0x7C, 0xFC]
    assert sycl.cast(1.0625 + 2**-40, "e4m3fn") == 0x38


def test_sycl_rounds_stochastically_from_16_bits_only():
    sycl, x = systems.get("sycl"), np.full(4096, 1.0625, np.float16)
    codes = sycl.cast(x, "e5m2", rounding="stochastic", seed=1)
    assert set(codes.tolist()) == {0x3C, 0x3D}
    assert fp8.decode(codes, "e5m2").mean() == pytest.approx(1.0625, abs=0.01)
    np.testing.assert_array_equal(codes, sycl.cast(x, "e5m2", rounding="stochastic", seed=1))
    with pytest.raises(ValueError, match="only from float16 and bfloat16; got float32"):
        sycl.cast(x.astype(np.float32), "e5m2", rounding="stochastic")


# Triton ships CUDA's headers without the one that chooses between device and host code.
HOST_TARGET = """
#define NV_IF_ELSE_TARGET(condition, device, host) { host }
"""
# For each format: its C++ type, and the end of a call that names the modes.
CUDA_CASTS = {
    "float8_e4m3fn": ("fp8_e4m3", "fp8(x, s, __NV_E4M3)"),
    "float8_e5m2": ("fp8_e5m2", "fp8(x, s, __NV_E5M2)"),
    "float8_e8m0fnu": ("fp8_e8m0", "e8m0(x, s, r)"),
    "float6_e2m3fn": ("fp6_e2m3", "fp6(x, __NV_E2M3, r)"),
    "float6_e3m2fn": ("fp6_e3m2", "fp6(x, __NV_E3M2, r)"),
    "float4_e2m1fn": ("fp4_e2m1", "fp4(x, __NV_E2M1, r)"),
}
CUDA_TYPES = dict(zip(FLOATS, ["__half", "__nv_bfloat16", "float", "double"], strict=True))
CUDA_LOOP = """
extern "C" void {name}(const {type}* in, unsigned char* out, int n, cudaRoundMode r,
                       __nv_saturation_t s) {{
  for (int i = 0; i < n; ++i) {{ const auto x = in[i]; out[i] = {call}; }}
}}"""


@pytest.fixture(scope="module")
def cuda_headers(tmp_path_factory):
    triton = importlib.util.find_spec("triton") or pytest.skip("triton is not installed")
    include = Path(triton.origin).parent / "backends" / "nvidia" / "include"
    folder = tmp_path_factory.mktemp("cuda")
    (folder / "nv").mkdir()
    (folder / "nv" / "target").write_text(HOST_TARGET)
    text = "#include <cuda_fp4.h>\n#include <cuda_fp6.h>\n#include <cuda_fp8.h>\n"
    for format, (narrow, ending) in CUDA_CASTS.items():
        for source, wide in CUDA_TYPES.items():
            name = f"{format}_{source}"
            text += CUDA_LOOP.format(name=name, type=wide, call=f"__nv_{narrow}(x).__x")
            if source in ("float32", "float64"):
                call = f"__nv_cvt_{wide}_to_{ending}"
                text += CUDA_LOOP.format(name=f"{name}_modes", type=wide, call=call)
    flags = ["-shared", "-fPIC", "-w", f"-I{include}", "-I.", "-ocasts.so", "-xc++", "-"]
    subprocess.run([tool("g++"), *flags], input=text, text=True, cwd=folder, check=True)
    library = ctypes.CDLL(folder / "casts.so")

    def cast(name, x, rounding="nearest_even", overflow="saturate"):
        out = np.empty(x.size, np.uint8)
        mode = ["nearest_even", "toward_zero", "toward_positive"].index(rounding)
        library[name](x.ctypes, out.ctypes, x.size, mode, overflow == "saturate")
        return out

    return cast


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("name", CUDA_CASTS)
def test_equal_to_the_cuda_headers(cuda_headers, name, source):
    cuda, x = systems.get("cuda"), probes(fp8.Format.of(name), source)
    assert x[cuda.cast(x, name) != cuda_headers(f"{name}_{source}", x)].tolist() == []
    for rounding, overflow in cuda.modes(name) if x.itemsize > 2 else ():
        actual = cuda.cast(x, name, rounding=rounding, overflow=overflow)
        expected = cuda_headers(f"{name}_{source}_modes", x, rounding, overflow)
        assert x[actual != expected].tolist() == [], (rounding, overflow)


@pytest.mark.parametrize("source", [*FLOATS, "int64", "uint8", "bool", "float8_e5m2"])
def test_equal_to_the_installed_torch(source):
    system = systems.get("torch", torch.__version__)
    dtypes = {name for name in dir(torch) if name.startswith("float8_")}
    assert {format.name for format in system.formats} == dtypes
    for format in system.formats:
        if source in FLOATS:
            x = probes(format, source)
        elif source == "int64":  # just under a tie of e8m0fnu, which float32 rounds up to
            x = np.array([*range(-600, 600), 3 * 2**40 - 1, -(2**63), 2**63 - 1])
        else:
            x = np.arange(2 if source == "bool" else 256, dtype=np.uint8)
        tensor = torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, source))
        expected = tensor.to(getattr(torch, format.name)).view(torch.uint8).numpy()
        if source != format.name:  # which torch does not convert
            np.testing.assert_array_equal(system.cast(tensor, format), expected, format.name)


def test_torch_saturates_e4m3fn_from_2_13():
    x = [464.0, 465.0, -np.inf, np.nan]
    for version in ("2.11.0", "2.12.1+cu130", "2.12.0a0+git1234"):
        assert systems.get("torch", version).cast(x, "e4m3fn").tolist() == [126, 127, 255, 127]
    for version in ("2.13", "2.14.1", None):
        assert systems.get("torch", version).cast(x, "e4m3fn").tolist() == [126, 126, 254, 127]


def test_onnxs_own_cast_cases(monkeypatch):
    monkeypatch.setattr(onnx_cases, "_NodeTestCases", [])
    with np.errstate(all="ignore"):
        importlib.import_module("onnx.backend.test.case.node.cast")  # which registers them
    checked = []
    for case in onnx_cases._NodeTestCases:
        (node,) = case.model.graph.node
        given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        if format := ONNX_TYPES.get(onnx.TensorProto.DataType.Name(given["to"])):
            (((x,), (y,)),) = case.data_sets
            actual = systems.get("onnx", case.model.opset_import[0].version).cast(
                onnx.numpy_helper.to_array(x),
                format,
                rounding=ROUND_MODES.get(given.get("round_mode", b"").decode()),
                overflow="nonfinite" if given.get("saturate") == 0 else None,
            )
            expected = onnx.numpy_helper.to_array(y).view(np.uint8)
            np.testing.assert_array_equal(actual, expected, case.name, strict=True)
            checked.append(case.name)
    assert len(checked) >= 20


def documented(schema, row):
    """The cells of a row in the first of the operator's tables that has it."""
    lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in schema.doc.splitlines())
    return next(cells[1:] for cells in lines if cells[:1] == [row])


@pytest.mark.parametrize("opset", range(19, 30))
def test_each_opset_has_the_types_and_the_inf_of_its_schema(opset):
    schema, system = onnx.defs.get_schema("Cast", opset), systems.get("onnx", opset)
    allowed = schema.type_constraints[1].allowed_type_strs
    expected = {f for name, f in ONNX_TYPES.items() if f"tensor({name.lower()})" in allowed}
    assert set(system.formats) == set(map(fp8.Format.of, expected))
    for name, cell in zip(documented(schema, "x"), documented(schema, "Inf"), strict=True):
        format = fp8.Format.of(name.lower())
        result = format.values[system.cast(np.inf, format)]
        np.testing.assert_equal(result, {"NaN": np.nan, "FLT_MAX": format.max}[cell])


@pytest.mark.parametrize(("to", "name"), ONNX_TYPES.items())
def test_equal_to_onnxs_reference_evaluator(to, name):
    system, format = systems.get("onnx"), fp8.Format.of(name)
    for rounding, overflow in system.modes(format):
        x = hard_inputs(format, "float32")
        if not format.zero:  # out of range, it departs from the specification's table
            x = x[~np.isinf(x)]
            if overflow == "nonfinite":
                x = x[(np.abs(x) >= 2.0**-127) & (np.abs(x) <= 2.0**127)]
        mode = next((m for m, ours in ROUND_MODES.items() if ours == rounding), "nearest")
        options = {"to": getattr(onnx.TensorProto, to), "saturate": int(overflow == "saturate")}
        node = onnx.helper.make_node("Cast", ["x"], ["y"], round_mode=mode, **options)
        with np.errstate(all="ignore"):
            (expected,) = ReferenceEvaluator(node).run(None, {"x": x})
        actual = system.cast(x, format, rounding=rounding, overflow=overflow)
        np.testing.assert_array_equal(actual, expected.view(np.uint8), f"{rounding} {overflow}")


@pytest.mark.parametrize("overflow", ["saturate", "nonfinite"])
@pytest.mark.parametrize(("mode", "rounding"), ROUND_MODES.items())
def test_e8m0_equals_onnxruntimes(mode, rounding, overflow):
    format = fp8.Format.of("e8m0fnu")
    x = hard_inputs(format, "float32")[::2]  # negative values are left open
    peers = runpy.run_path(str(ROOT / "benchmarks" / "cast_audits.py"))
    session = peers["onnx_session"](format, saturate=int(overflow == "saturate"), round_mode=mode)
    codes = systems.get("onnx", 24).cast(x, format, rounding=rounding, overflow=overflow)
    np.testing.assert_array_equal(format.values[codes], session.run(None, {"x": x})[0])


def test_onnxs_table_for_e8m0():
    x, system = [0.0, 2.0**-128, 1.25 * 2.0**127, np.inf, np.nan], systems.get("onnx", 24)
    assert system.cast(x, "FLOAT8E8M0").tolist() == [0, 0, 254, 254, 255]
    codes = system.cast(x, "FLOAT8E8M0", rounding="nearest_even", overflow="nonfinite")
    assert codes.tolist() == [255] * 5


@pytest.mark.parametrize("name", ["Float8E4M3EXT", "Float8E5M2EXT"])
def test_spirv_saturates_only_when_asked(name):
    spirv, format = systems.get("spirv"), fp8.Format.of(name)
    x = probes(format, "float32")
    np.testing.assert_array_equal(spirv.cast(x, name), oracle.encode(x, format))
    saturated = oracle.encode(x, format, overflow="saturate")
    np.testing.assert_array_equal(spirv.cast(x, name, overflow="saturate"), saturated)


def test_any_library_and_layout():
    cuda, x = systems.get("cuda"), np.float32([[1, -np.nan, 0], [-3, 1e9, 0.25]])
    expected, before = np.uint8([[127, 255, 0], [129, 157, 125]]), x.tobytes()
    for array in (
        x,
        x.tolist(),
        x.astype(">f8"),
        np.asfortranarray(x),
        x.astype(ml_dtypes.bfloat16),
        jnp.asarray(x),
        torch.from_numpy(x.T.copy()).T.requires_grad_(),
    ):
        np.testing.assert_array_equal(cuda.cast(array, "e8m0fnu"), expected, strict=True)
    assert x.tobytes() == before
    assert cuda.cast(np.int64([-(2**63), 2**60 + 1]), "e8m0fnu").tolist() == [190, 188]
    assert cuda.cast(np.nan, "e5m2").shape == ()
    assert cuda.cast(np.empty((0, 3)), "e5m2").shape == (0, 3)


@pytest.mark.parametrize(
    ("system", "format", "options", "message"),
    [
        (("sycl",), "e4m3fn", {"overflow": "nonfinite"}, "no overflow=.*; it has 'saturate'$"),
        (("sycl",), "e8m0fnu", {"rounding": "nearest_even"}, "'toward_positive', 'toward_zero'$"),
        (("cuda",), "e5m2", {"rounding": "stochastic"}, "it has 'nearest_even'$"),
        (("cuda",), "e5m2", {"seed": 1}, "`seed` needs `rounding='stochastic'`"),
        (("spirv",), "e8m0fnu", {}, "no cast to .*; it has float8_e4m3fn, float8_e5m2$"),
        (("onnx", 23), "e8m0fnu", {}, "onnx 23 has no cast to float8_e8m0fnu"),
        (("onnx", 23), "e4m3fnuz", {"overflow": "saturate"}, "it has 'propagate', 'nonfinite'$"),
        (("onnx", 23), "e2m1fn", {}, "NaN"),
        (("torch", "2.12"), "e4m3fn", {"overflow": "saturate"}, "torch 2.12 has no overflow"),
    ],
)
def test_what_a_system_lacks_is_refused(system, format, options, message):
    with pytest.raises(ValueError, match=message):
        systems.get(*system).cast([np.nan], format, **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("hip",), ValueError, "one of 'sycl', 'cuda', 'spirv', 'onnx', 'torch'"),
        (("sycl", 2020), ValueError, "takes no version"),
        (("onnx", 18), ValueError, "versions 19 to 29; got 18"),
        (("onnx", "1.24"), ValueError, "versions 19 to 29"),
        (("torch", "2.2"), ValueError, "versions 2.11 to 2.14"),
        (("torch", 2.13), TypeError, "a string or an integer"),
    ],
)
def test_unknown_systems_and_versions(arguments, error, message):
    with pytest.raises(error, match=message):
        systems.get(*arguments)


def test_a_newer_torch_gets_the_latest_rules():
    with pytest.warns(UserWarning, match="known up to 2.14") as caught:
        assert systems.get("torch", "3.0.1+cpu") == systems.get("torch")
    assert caught[0].filename == __file__


def test_systems_are_values():
    system = systems.get("torch", "2.13.0+cpu")
    assert pickle.loads(pickle.dumps(system)) == system == systems.get("torch", "2.13")
    assert system != systems.get("torch", "2.12")


@pytest.mark.parametrize("name", systems.__all__)
def test_docstrings(name):
    found = doctest.DocTestFinder().find(getattr(systems, name), module=False, globs=vars(systems))
    results = [doctest.DocTestRunner().run(example) for example in found]
    assert sum(result.attempted for result in results)
    assert not sum(result.failed for result in results)
