"""Under `torch.compile`, layers with one input quantize it once and save it once."""

import pytest
import torch
import transformers
from functorch.compile import min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd

from fp8kit.torch import Recipe, convert

from support.training import normal


def compiled_block(recipe):
    """The forward graph of a Llama block, and the bytes of activations that it saves."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    model = transformers.LlamaModel(config).bfloat16()
    block, x = model.layers[0], normal(8, 256, 256).bfloat16().requires_grad_()
    rotation, graphs, saved = model.rotary_emb(x, torch.arange(256)[None]), [], {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    torch.compiler.reset()
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph) or graph,
        partition_fn=min_cut_rematerialization_partition,
    )
    run = torch.compile(
        convert(block, recipe) if recipe else block, backend=backend, fullgraph=True
    )
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        run(x, position_embeddings=rotation)
    weights = {parameter.untyped_storage().data_ptr() for parameter in block.parameters()}
    return graphs[0].graph, sum(size for at, size in saved.items() if at not in weights)


@pytest.fixture(scope="module")
def wide_bytes():
    return compiled_block(None)[1]


@pytest.mark.parametrize(
    "recipe", ["current", Recipe.of("blockwise", gradient_rounding="stochastic")]
)
def test_a_block_saves_less_than_in_bfloat16(recipe, wide_bytes):
    graph, saved = compiled_block(recipe)
    ops = [node for node in graph.nodes if "quantize_operand" in str(node.target)]
    assert sorted(node.args[2] for node in ops) == ["input"] * 4 + ["weight"] * 7
    assert saved < wide_bytes
