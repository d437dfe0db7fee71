"""Calibration's rounding, against the published method and against the cost that it lowers."""

import dataclasses

import numpy as np
import pytest
import torch

import fp8kit as fp8
from fp8kit._backends.native import _core, runtime
from fp8kit.torch._calibration import rounding, statistics
from fp8kit.torch._model import rough

from support.training import normal


def correlated(tokens, width, seed):
    return normal(tokens, width, seed=seed) @ (normal(width, width, seed=seed + 1) + 0.5)


def damped(moments, shrinkage):
    squares = moments.double().numpy().diagonal()
    return moments.double().numpy() + np.diag(squares * shrinkage + squares.mean() * 0.01)


def searched(name):
    return dataclasses.replace(fp8.Scheme.of(name), scale_rule="search", packed=False)


@pytest.mark.parametrize("between_rows", [False, True])
def test_feedback_equals_the_textbook_update(between_rows, monkeypatch):
    """GPTQ as it is published, on all weights as one row, with an inverse that is updated."""
    monkeypatch.setattr(rough, "_IS_NATIVE", False)
    x, g, weight = correlated(4000, 136, 0), correlated(99, 4, 2), normal(4, 136, seed=4)
    tokens = normal(4000, seed=5).abs() + 1
    rows = statistics.row_feedback((g.T @ g)[None], 0.3) if between_rows else None
    found = statistics.gather([x[:1000], x[1000:]], None, tokens)
    scaled = rounding.round_weight(weight, fp8.Scheme.of("channel"), {}, found, rows)

    of_inputs = damped(x.T @ (x * tokens[:, None]), 0.05)
    of_outputs = damped(g.T @ g, 0.3) if between_rows else np.eye(4)
    inverse, w = np.linalg.inv(np.kron(of_outputs, of_inputs)), weight.double().numpy().ravel()
    for row in np.argsort(-of_outputs.diagonal()):
        scale = float(scaled.scale[row])
        for j in row * 136 + np.argsort(-of_inputs.diagonal()):
            rounded = fp8.round(w[j : j + 1] / scale, "e4m3fn", overflow="saturate") * scale
            w -= (w[j] - rounded) * inverse[j] / inverse[j, j]
            inverse -= np.outer(inverse[:, j], inverse[j] / inverse[j, j])
    assert np.isclose(fp8.dequantize(scaled).numpy().ravel(), w, rtol=1e-4).mean() > 0.99


@pytest.mark.parametrize("in_bfloat16", [False, True])
@pytest.mark.parametrize(("height", "has_stream"), [(24, False), (200, False), (200, True)])
def test_the_refit_is_that_of_least_squares(height, has_stream, in_bfloat16, monkeypatch):
    monkeypatch.setattr(rough, "_IS_NATIVE", in_bfloat16)
    x, weight, tokens = correlated(4096, 136, 0), normal(height, 136, seed=2), normal(4096, seed=3)
    wanted, tokens = x + x @ normal(136, 136, seed=4) / 100, tokens.abs() + 1
    behind = x @ normal(136, height, seed=5) / 10 * has_stream
    streams = [(each + 1, torch.ones_like(each)) for each in behind.split(2048)] * has_stream
    originals = statistics.Originals(weight, wanted.split(2048), streams)
    found = statistics.gather(x.split(2048), originals, tokens).refit.numpy()

    weighted, short = (x * tokens[:, None]).T, (wanted - x) @ weight.T + 0.6 * behind
    expected = 0.45 * np.linalg.solve(damped(weighted @ x, 0.05), (weighted @ short).numpy()).T
    assert np.linalg.norm(found - expected) < (0.04 if in_bfloat16 else 1e-3) * np.linalg.norm(
        expected
    )


@pytest.fixture(scope="module")
def layer():
    """Its 100 rows are a whole group of 64 and a part of one, and its columns two panels."""
    x, g = correlated(2000, 160, 0), correlated(500, 100, 2)
    groups = torch.nn.functional.pad(g, (0, 28)).view(-1, 2, 64).transpose(0, 1)
    return normal(100, 160, seed=4), x, g, statistics.row_feedback(groups.mT @ groups, 0.3)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "mxfp8"])
def test_each_step_lowers_the_cost(layer, name):
    (weight, x, g, rows), scheme = layer, searched(name)
    shared = {"tensor_scale": 2.0**-8} if scheme.tensor_scale else {}
    by_blocks = statistics.gather([x], None, block=scheme.block[1])
    plain = dataclasses.replace(scheme, scale_rule="ceil")
    results = [
        rounding.round_weight(weight, scheme, shared, None),
        rounding.round_weight(weight, plain, shared, by_blocks),
        rounding.round_weight(weight, scheme, shared, by_blocks),
        rounding.round_weight(weight, scheme, shared, by_blocks, rows),
    ]
    costs = [float((g @ (fp8.dequantize(each) - weight) @ x.T).square().sum()) for each in results]
    assert costs == sorted(costs, reverse=True)
    assert costs[3] < 0.75 * costs[2]
    if scheme.tensor_scale:  # which one of vLLM's kernels needs
        assert results[3].scale.float().min() >= 2**-6


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "channel"])
def test_the_same_bytes_on_every_instruction_set_and_thread_count(layer, name, monkeypatch):
    (weight, x, _, rows), scheme = layer, searched(name)
    shared = {"tensor_scale": 2.0**-8} if scheme.tensor_scale else {}
    found, results = statistics.gather([x], None, block=rounding.searched_block(scheme, 160)), set()
    for isa in range(len(_core.instruction_sets())):
        for threads in 1, 3:
            monkeypatch.setattr(runtime, "isa", isa)
            monkeypatch.setattr(runtime, "threads", threads)
            scaled = rounding.round_weight(weight, scheme, shared, found, rows)
            results.add(fp8.dequantize(scaled).numpy().tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("size", [0, 1e-38, 1e30])
@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "channel"])
def test_extreme_weights_stay_finite_and_near(layer, name, size):
    (weight, x, _, rows), scheme = layer, searched(name)
    found = statistics.gather([x], None, block=rounding.searched_block(scheme, 160))
    values = fp8.dequantize(rounding.round_weight(weight * size, scheme, {}, found, rows))
    assert (values.double() - weight.double() * size).norm() <= 0.7 * size * weight.norm()


@pytest.mark.parametrize(("value", "why"), [(0, "singular"), (torch.inf, "not finite")])
def test_unusable_statistics(value, why):
    assert why in statistics.gather([torch.full((100, 8), float(value))], None)


def test_rows_whose_gradients_are_of_no_use_get_no_feedback():
    assert not statistics.row_feedback(torch.full((2, 4, 4), torch.nan), 1).shares.any()


@pytest.mark.parametrize("name", ["mxfp4", "channel"])
def test_pruned_rows_stay_zeros(layer, name):
    (weight, x, _, rows), scheme = layer, searched(name)
    pruned = weight * (torch.arange(100) % 2)[:, None]
    originals = statistics.Originals(pruned, [x * 1.1], [(x[:, :100], 0 * x[:, :100])])
    found = statistics.gather([x], originals, block=rounding.searched_block(scheme, 160))
    values = fp8.dequantize(rounding.round_weight(pruned, scheme, {}, found, rows))
    assert torch.equal(values.any(1), pruned.any(1))
