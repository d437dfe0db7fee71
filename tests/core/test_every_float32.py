"""All 2^32 inputs, for the nine `float8_*` formats, on each instruction set of this CPU."""

import numpy as np
import pytest

import fp8kit as fp8
from fp8kit._backends.native import _core, runtime

from support import inputs, oracle
from support.compare import assert_same_bytes

CHUNK = 1 << 22


@pytest.mark.slow
@pytest.mark.parametrize("format", fp8.formats()[:9], ids=str)
def test_every_float32(format, monkeypatch):
    # Codes change only at an edge, so the expected ones are runs that start there.
    edges = inputs.edges(format, np.float32).view(np.uint32)
    starts = np.union1d(edges, np.arange(0, 2**32, CHUNK)).astype(np.int64)
    lengths = np.diff(starts, append=2**32)
    codes = oracle.encoder(starts.astype(np.uint32).view(np.float32), format)
    # Every rounding on the vector paths, with the overflow modes in turn; the default on all.
    modes = list(
        zip(oracle.DETERMINISTIC, ["nonfinite", "saturate", "propagate"] * 2, strict=False)
    )
    names, out = _core.instruction_sets(), np.empty(CHUNK, np.uint8)
    for first in range(0, 2**32, CHUNK):
        x = (np.arange(CHUNK, dtype=np.uint32) + np.uint32(first)).view(np.float32)
        here = (starts >= first) & (starts < first + CHUNK)
        for rounding, overflow in modes:
            expected = np.repeat(codes(rounding, overflow)[here], lengths[here])
            for position, name in enumerate(names):
                if name != "portable" or rounding == "nearest_even":
                    monkeypatch.setattr(runtime, "isa", position)
                    fp8.encode(x, format, rounding=rounding, overflow=overflow, out=out)
                    assert_same_bytes(out, expected, x, f"{name} {rounding} {overflow}")
