"""Lets Triton's interpreter and the CPU stand in for each kind of NVIDIA card."""

import contextlib
import re
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.functional import ScalingType

import fp8kit as fp8
from fp8kit._backends.triton import cards

CAPABILITIES = {"ampere": (8, 0), "ada": (8, 9), "hopper": (9, 0), "blackwell": (10, 0)}
CARDS = {name: cards.nvidia(capability, (13, 0)) for name, capability in CAPABILITIES.items()}


def card(name, device, monkeypatch):
    """Take the ways of this card. A real GPU can do so for itself, and for Ampere."""
    if device == "cpu":
        exact_instructions(monkeypatch)
        monkeypatch.setattr(functional, "scaled_mm", _scaled_mm(functional.scaled_mm))
        monkeypatch.setattr(torch, "mm", _mm(torch.mm))
    elif name != "ampere" and CAPABILITIES[name] != torch.cuda.get_device_capability():
        pytest.skip(f"needs a GPU of the kind {name}")
    elif name != "ampere":
        return  # what it can do also depends on the installed version of CUDA
    monkeypatch.setattr(cards, "card_of", lambda _: CARDS[name])


def require_library_blocks(device):
    """Which way a product goes on Hopper is stated for CUDA 12.9 and later."""
    if not cards.card_of(torch.device(device)).library_blocks:
        pytest.skip("needs torch built for CUDA 12.9 or later")


def _dtype(triton_type):
    name = triton_type.scalar.name
    wide = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "fp64": np.float64}
    return np.dtype(wide.get(name) or fp8.Format.of(name).dtype)


def _floats(x):
    return x.data.view(_dtype(x.dtype)).astype(np.float32)


def exact_instructions(monkeypatch):
    """The interpreter gets FP8, bfloat16 and fma wrong. These do what PTX specifies."""

    def convert(values, source, target, _):
        wide, wanted = values.view(_dtype(source)).astype(np.float32), _dtype(target)
        if wanted.itemsize > 1:
            return wide.astype(wanted).view(f"u{wanted.itemsize}")
        limit = float(ml_dtypes.finfo(wanted).max)
        codes = wide.clip(-limit, limit).astype(wanted).view(np.uint8)
        return np.where(np.isnan(wide), np.uint8(0x7F), codes)

    def fma(_, a, b, c):
        return type(c)(np.float32(np.float64(a.data) * b.data + c.data), c.dtype.scalar)

    def dot(_, a, b, start, *options):
        return type(start)(_floats(a) @ _floats(b) + start.data, start.dtype.scalar)

    def assembly(_, ptx, constraints, operands, *__):
        """Our conversion of four values. Each cvt puts its second operand in the lower byte."""
        pairs = re.findall(r"satfinite\.(\w+)x2\.f32 (\w+), \$(\d), \$(\d)", ptx)
        halves = {name: [int(low) - 1, int(high) - 1] for _, name, high, low in pairs}
        order = [n for name in re.search(r"{(\w+), (\w+)}", ptx).groups() for n in halves[name]]
        (x,), target = operands, {"e4m3": tl.float8e4nv, "e5m2": tl.float8e5}[pairs[0][0]]
        fours = np.resize(convert(x.data, tl.float32, target, None), (-(-x.data.size // 4), 4))
        codes = np.resize(fours[:, order], x.data.shape)
        return SimpleNamespace(get_result=lambda _: type(x)(codes, tl.uint8))

    import triton.language as tl

    monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_inline_asm", assembly)
    monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert)
    monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_fma", fma)
    monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_dot", dot)


def _on_meta(x):
    if not isinstance(x, torch.Tensor):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _spread(scales, recipe, rows, depth):
    """Each element's scale, for an operand of shape (rows, depth), by cuBLAS's layouts."""
    assert scales.data_ptr() % 16 == 0
    if recipe in (ScalingType.TensorWise, ScalingType.RowWise):
        return scales.reshape(-1, 1)
    if recipe == ScalingType.BlockWise1x128:
        return scales.repeat_interleave(128, 1)
    if recipe == ScalingType.BlockWise128x128:
        return scales.T.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, :depth]
    peer = pytest.importorskip("torchao.prototype.mx_formats.utils")
    plain = peer.from_blocked(scales.view(torch.uint8), rows, depth // 32)
    return plain.contiguous().view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)


def _scaled_mm(real):
    def multiply(*arguments, bias, output_dtype):
        with launching("scaled_mm"):
            # On meta, torch checks the shapes, strides and types that CUDA asks for.
            real(*map(_on_meta, arguments), bias=_on_meta(bias), output_dtype=output_dtype)
            assert bias is None or bias.dtype == output_dtype != torch.float32
            a, b, a_scales, a_recipe, b_scales, b_recipe, *_ = arguments
            assert a.stride() == b.T.stride() == (a.shape[1], 1)
            assert all(x.data_ptr() % 16 == 0 for x in (a, b, bias) if x is not None)
            left = a.float() * _spread(a_scales, a_recipe, *a.shape)
            right = b.T.float() * _spread(b_scales, b_recipe, *b.T.shape)
            return (left @ right.T + (0 if bias is None else bias)).to(output_dtype)

    return multiply


def _mm(real):
    def multiply(a, b, out_dtype):
        with launching("mm"):
            real(_on_meta(a), _on_meta(b), out_dtype=out_dtype)
            return real(a.to(out_dtype), b.to(out_dtype))

    return multiply


def launching(name):
    return torch.profiler.record_function(f"launch {name}")


_FREE = """
    _reshape_alias alias as_strided chunk detach detach_ empty empty_like empty_strided expand
    flatten lift_fresh new_empty new_empty_strided numpy_T permute resize_ resolve_conj resolve_neg
    select slice split t transpose unbind view
"""
_COPY_IF_NEEDED = ("contiguous", "reshape", "to")


@contextlib.contextmanager
def launches(monkeypatch):
    """Names what would run on the device, or wait for it. Our kernels are noted, and not run."""
    from fp8kit._backends.triton.launch import Launcher

    def note(*_):
        with launching("kernel"):
            pass

    def walk(event):
        kind, _, name = event.name.replace("::", " ").partition(" ")
        if kind == "launch" or (kind == "aten" and name not in (*_FREE.split(), *_COPY_IF_NEEDED)):
            # A history's handle is a number on the host.
            yield from [] if (name, event.input_dtypes) == ("item", ["long int"]) else [name]
        else:
            yield from (each for child in event.cpu_children for each in walk(child))

    found = []
    on_the_host = {"activities": [torch.profiler.ProfilerActivity.CPU], "record_shapes": True}
    with monkeypatch.context() as patch, torch.profiler.profile(**on_the_host) as profile:
        patch.setattr(Launcher, "__call__", note)
        yield found
    found += [name for event in profile.events() if not event.cpu_parent for name in walk(event)]
