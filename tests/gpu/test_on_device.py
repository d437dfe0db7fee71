"""What only a real GPU can show."""

import copy

import pytest
import torch

import fp8kit as fp8

from support.training import assert_same, step

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def everything(x, scale):
    scaled = [fp8.quantize(x, preset) for preset in ("tensor", "channel", "block", "mxfp8")]
    scaled += [fp8.quantize(x, "tensor", scale=given) for given in (scale, 0.02)]
    stochastic = fp8.encode(x, "e5m2", rounding="stochastic", seed=3)
    return [*map(fp8.dequantize, scaled), fp8.round(x.T, "e4m3fn"), stochastic]


def test_a_cuda_graph_captures_every_verb():
    """Capture fails on anything that waits for the device."""
    x, scale = torch.randn(300, 512, device="cuda"), torch.tensor(0.01, device="cuda")
    everything(x, scale)
    fp8.encode(x, "e5m2", rounding="stochastic")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = everything(x, scale)
        unseeded = fp8.encode(x, "e5m2", rounding="stochastic")
    x.normal_(), scale.fill_(0.03)
    graph.replay()
    for actual, expected in zip(results, everything(x.cpu(), scale.cpu()), strict=True):
        assert torch.equal(actual.cpu(), expected)
    before = unseeded.clone()
    graph.replay()
    assert not torch.equal(unseeded, before)


@pytest.mark.parametrize("recipe", ["current", "rowwise", "blockwise", "mxfp8"])
def test_a_cuda_graph_captures_a_layer(recipe):
    layer = fp8.torch.Linear(512, 256, device="cuda", dtype=torch.bfloat16, recipe=recipe)
    x = torch.randn(300, 512, device="cuda", dtype=torch.bfloat16)
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(layer), (x.clone().requires_grad_(),))
    assert_same(step(graphed, x), step(layer, x))


@pytest.mark.parametrize("recipe", ["current", "delayed", "rowwise", "blockwise", "mxfp8"])
def test_a_step_never_waits(recipe, request):
    layer = fp8.torch.Linear(512, 256, device="cuda", dtype=torch.bfloat16, recipe=recipe)
    x = torch.randn(300, 512, device="cuda", dtype=torch.bfloat16)
    for _ in range(4):  # each kernel is probed, and delayed scaling changes to another one
        step(layer, x)
        torch.cuda.synchronize()
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    assert all(len(step(layer, x)) == 4 for _ in range(4))


def test_a_cuda_graph_refuses_delayed_scaling():
    layer, x = fp8.torch.Linear(64, 64, device="cuda", recipe="delayed"), torch.ones(64).cuda()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="stale"):
        layer(x)


def test_a_cuda_graph_refuses_compiled_delayed_scaling():
    layer, x = fp8.torch.Linear(64, 64, device="cuda", recipe="delayed"), torch.ones(64).cuda()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    compiled(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="stale"):
        compiled(x)


def test_torchs_generator_seeds_stochastic_rounding():
    x, draws = torch.randn(1000, device="cuda"), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(fp8.encode(x, "e5m2", rounding="stochastic"))
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])


def test_more_than_2_to_the_32_elements():
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GB on the GPU")
    x = torch.zeros(2**19 + 128, 8192 + 64, dtype=torch.bfloat16, device="cuda")
    tail = x[-128:].normal_().cpu()
    options = {"rounding": "stochastic", "seed": 1}
    expected = fp8.encode(tail, "e4m3fn", offset=x.numel() - tail.numel(), **options)
    assert torch.equal(fp8.encode(x, "e4m3fn", **options)[-128:].cpu(), expected)
    for preset in ("tensor", "channel", "tile", "block", "mxfp8"):
        values = fp8.dequantize(fp8.quantize(x, preset), dtype="bfloat16")[-128:].cpu()
        assert torch.equal(values, fp8.dequantize(fp8.quantize(tail, preset), dtype="bfloat16"))


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2"])
def test_every_float32(name):
    chunk = 1 << 27
    for first in range(-(2**31), 2**31, chunk):
        x = (torch.arange(chunk, dtype=torch.int32, device="cuda") + first).view(torch.float32)
        assert torch.equal(fp8.encode(x, name), fp8.encode(x.cpu(), name).cuda())


def test_arguments_on_another_device_are_refused():
    x = torch.ones(4, 4, device="cuda")
    with pytest.raises(ValueError, match="out must be on the data's device"):
        fp8.round(x, "e5m2", out=torch.ones(4, 4))
    with pytest.raises(ValueError, match="scale must be on the data's device"):
        fp8.quantize(x.cpu(), scale=x[:, :1])
    with pytest.raises(ValueError, match="positive and finite"):
        fp8.quantize(x, scale=0.0)


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2"])
def test_the_fused_division_for_every_significand_of_amax(name):
    """Each midpoint times each scale, an ulp either side too, against torch's true division."""
    format = fp8.Format.of(name)
    values = torch.tensor(format.values[: format._max_code + 1], dtype=torch.float32, device="cuda")
    midpoints = (values[1:] + values[:-1]) / 2
    steps = torch.arange(-2, 3, dtype=torch.int32, device="cuda")[:, None, None]
    for first in range(0x3F800000, 0x40000000, 1 << 18):
        amax = (torch.arange(1 << 18, dtype=torch.int32, device="cuda") + first).view(torch.float32)
        near = (amax[:, None] / format.max * midpoints).view(torch.int32) + steps
        x = torch.cat([amax.expand(5, -1)[..., None], near.view(torch.float32)], -1)
        q = fp8.quantize(x, fp8.Scheme(format, (-1,)))
        expected = fp8.encode(x / q.scale, format, overflow="saturate")
        assert torch.equal(q.data.view(torch.uint8), expected)
