"""A user's calls of the verbs, which mypy checks along with the source. Nothing runs them.

Strict mode reports an unused `type: ignore`, so each line that has one must be rejected.
"""

from typing import Any, assert_type

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import torch

import fp8kit as fp8

NumPy = npt.NDArray[Any]


def accepted(x: npt.NDArray[np.float32], t: torch.Tensor, j: jax.Array) -> None:
    assert_type(fp8.cast(x, "e5m2"), NumPy)
    assert_type(fp8.cast([[0.3]], fp8.Format(4, 3)), NumPy)
    assert_type(fp8.round(1, "e5m2", rounding="stochastic", seed=1), NumPy)
    assert_type(fp8.encode(np.float32(1), np.dtype("float8_e5m2")), NumPy)
    assert_type(fp8.decode(codes=x, format="e5m2", dtype=np.float16, out=x), NumPy)
    assert_type(fp8.dequantize(fp8.quantize(x, scale=0.5)), NumPy)
    assert_type(fp8.matmul(x, fp8.quantize(x).T), NumPy)

    assert_type(fp8.cast(t, torch.float8_e5m2), torch.Tensor)
    assert_type(fp8.round(torch.nn.Parameter(t), "e5m2"), torch.Tensor)
    assert_type(fp8.quantize(t, "mxfp8").mT.scale, torch.Tensor)
    assert_type(fp8.dequantize(fp8.ScaledArray(t, t, "tile"), dtype=t.dtype), torch.Tensor)
    assert_type(fp8.matmul(t, fp8.quantize(t).T, bias=1.5), torch.Tensor)

    assert_type(fp8.cast(j, jnp.float8_e5m2), jax.Array)
    assert_type(fp8.matmul(fp8.quantize(j), j, dtype=jnp.float32), jax.Array)


def rejected(x: npt.NDArray[np.float32], t: torch.Tensor, bare: fp8.ScaledArray) -> None:
    fp8.cast(x, 3.5)  # type: ignore[arg-type]
    fp8.cast(None, "e5m2")  # type: ignore[arg-type]
    fp8.cast(x, "e5m2", rounding="up")  # type: ignore[arg-type]
    fp8.cast(x, "e5m2").nonsense()  # type: ignore[attr-defined]
    fp8.cast(t, "e5m2").nonsense()  # type: ignore[attr-defined]
    fp8.quantize(x).data.cuda()  # type: ignore[attr-defined]
    fp8.quantize(bare)  # type: ignore[arg-type]
    fp8.dequantize(x)  # type: ignore[arg-type]
    fp8.dequantize(bare, dtype=32)  # type: ignore[arg-type]
