"""`save` and `open` give back what they were given."""

import json

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fp8kit
from fp8kit import checkpoint
from fp8kit.checkpoint._files import tiles

FORMATS = [f for f in fp8kit.formats() if f.signed] + [fp8kit.Format(3, 2, bias=5, name="mine")]
SIZES = st.one_of(st.just(-1), st.integers(1, 7))


def assert_identical(found, wanted):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    assert found.tobytes() == wanted.tobytes()


@settings(max_examples=150)
@given(
    format=st.sampled_from(FORMATS),
    shape=st.lists(st.integers(0, 9), max_size=4),
    block=st.none() | st.lists(SIZES, min_size=1, max_size=4),
    scale_format=st.sampled_from(["float32", "bfloat16", "float16", "e8m0fnu"]),
    transposed=st.booleans(),
    tile=st.sampled_from([9, 30, 1 << 20]),
)
def test_any_scheme(tmp_path_factory, format, shape, block, scale_format, transposed, tile):
    folder = tmp_path_factory.mktemp("scheme")
    rule = "floor" if scale_format == "e8m0fnu" and transposed else "ceil"
    scheme = fp8kit.Scheme(format, block, scale_format=scale_format, scale_rule=rule)
    scaled = fp8kit.quantize(np.random.default_rng(0).normal(size=shape), scheme)
    scaled = scaled.T if transposed else scaled
    checkpoint.save(folder / "a.safetensors", {"w": scaled, "w_scale": np.int8(3)})
    opened = checkpoint.open(folder / "a.safetensors")
    assert list(opened) == ["w", "w_scale"]
    assert (opened["w"].scheme, opened["w"].scheme.format.name) == (scaled.scheme, format.name)
    assert_identical(opened["w"].data, scaled.data)
    assert_identical(opened["w"].scale, scaled.scale)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "USUAL", tile)
        patch.setattr(tiles, "LARGEST", tile)
        checkpoint.dequantize(folder / "a.safetensors", folder / "b.safetensors", dtype="float32")
    assert_identical(load_file(folder / "b.safetensors")["w"].numpy(), fp8kit.dequantize(scaled))


def test_any_array(tmp_path):
    base = np.arange(24).reshape(2, 3, 4)
    kinds = ["?", "i1", "u2", "i8", "f2", "f4", "f8", ml_dtypes.bfloat16]
    kinds += [ml_dtypes.float8_e5m2, ml_dtypes.float8_e3m4, ml_dtypes.float4_e2m1fn]
    arrays = {np.dtype(kind).name: base.astype(kind).T[::-1] for kind in kinds}
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((0, 3)), "poids é": np.broadcast_to(7, 5)}
    others = {"swapped": base.astype(">f4"), "jax": jnp.asarray(base, "float32")}
    others["torch"] = torch.arange(24.0).reshape(2, 3, 4).requires_grad_()
    checkpoint.save(path := tmp_path / "a.safetensors", arrays | others)
    opened = checkpoint.open(path)
    for name, array in (arrays | dict.fromkeys(others, base.astype("f4"))).items():
        assert_identical(opened[name], array)
    independent = load_file(path)
    for name in ("bfloat16", "float8_e5m2", "int64"):
        assert np.array_equal(independent[name].float(), arrays[name].astype("f4"))


def test_torchs_scaled_arrays(tmp_path):
    scaled = fp8kit.quantize(torch.linspace(-9, 9, 128).reshape(2, 64), "mxfp8")
    checkpoint.save(path := tmp_path / "a.safetensors", {"w": scaled})
    assert np.array_equal(fp8kit.dequantize(checkpoint.open(path)["w"]), fp8kit.dequantize(scaled))


def test_open_is_lazy_and_notices_a_new_file(tmp_path):
    checkpoint.save(path := tmp_path / "a.safetensors", {"a": [1], "b": [2]})
    opened = checkpoint.open(path)
    checkpoint.save(path, opened)
    assert checkpoint.open(path)["b"].tolist() == [2]
    assert "a" in opened
    with pytest.raises(checkpoint.CheckpointError, match="has changed since"):
        opened["a"]


@pytest.mark.parametrize("tensors", [{"a": [1], "z": [1j]}, {3: [1]}, {"__metadata__": [1]}, [1]])
def test_a_failed_save_keeps_the_old_file(tmp_path, tensors):
    checkpoint.save(path := tmp_path / "a.safetensors", {"old": [1]})
    with pytest.raises(TypeError, match=r"cannot save z|must be a string|must map names"):
        checkpoint.save(path, tensors)
    assert list(checkpoint.open(path)) == ["old"]
    assert list(tmp_path.iterdir()) == [path]


def test_the_metadata_carries_a_version(tmp_path):
    checkpoint.save(path := tmp_path / "a.safetensors", {"w": fp8kit.quantize([[1.0]])})
    with safe_open(path, "pt") as file:
        stored = json.loads(file.metadata()["fp8kit"])
    assert stored["version"] == 1
    for change, cause in (({"version": 4}, "upgrade fp8kit"), ({"tensors": {"w": 1}}, "damaged")):
        other = tmp_path / "b.safetensors"
        save_file(load_file(path), other, {"fp8kit": json.dumps(stored | change)})
        with pytest.raises(checkpoint.CheckpointError, match=cause):
            checkpoint.open(other)


def test_only_a_format_without_subnormals_needs_version_3(tmp_path):
    for subnormals, version in (True, 1), (False, 3):
        format = fp8kit.Format(4, 3, subnormals=subnormals)
        scaled = fp8kit.quantize([[1.0, 4e-5]], fp8kit.Scheme(format))
        checkpoint.save(path := tmp_path / f"{version}.safetensors", {"w": scaled})
        with safe_open(path, "pt") as file:
            stored = json.loads(file.metadata()["fp8kit"])
        assert stored["version"] == version
        assert ("subnormals" in stored["tensors"]["w"]["format"]) == (version == 3)
        loaded = checkpoint.open(path)["w"]
        assert loaded.scheme == scaled.scheme
        assert fp8kit.dequantize(loaded).tolist() == fp8kit.dequantize(scaled).tolist()
