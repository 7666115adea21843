"""A patched model under torch.compile, with no backend of normkit's named."""

import pytest
import torch
from comparison import assert_as_accurate, assert_same_in_float32, backpropagate, step
from small_models import Model, inputs
from tiny_models import FAMILIES, GATED_NORMS, predict
from torch import nn

import normkit

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

# Tracing all the families takes a minute, and test_families.py puts them through the same pass.
QUICK = ["ltx-i2v"]


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_every_site_is_fused(name, modulations):
    family = FAMILIES[name]
    model = family.model()
    stock = step(model, family.inputs())
    normkit.patch(model)
    assert_same_in_float32(step(model, family.inputs(), run=torch.compile(model, backend="eager")), stock)
    unread = name.startswith("qwen")  # Its last block's last modulation of the text leads to no output.
    assert len(modulations) == family.modulations + GATED_NORMS.get(name, 0) - unread


@pytest.mark.slow
def test_checkpointed_wan_in_bfloat16(modulations):
    family = FAMILIES["wan"]
    model, inputs = family.model(torch.bfloat16), family.inputs(torch.bfloat16)
    stock, exact = step(model, inputs), step(family.model(), family.inputs())
    normkit.patch(model)
    model.enable_gradient_checkpointing()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_as_accurate(step(model, inputs, run=compiled), stock, exact)
    assert len(modulations) == 2 * family.modulations - 1
    assert {(call["x"].dtype, call["out_dtype"]) for call in modulations} == {(torch.bfloat16,) * 2}


class HomeMadeBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(8), nn.RMSNorm(8, eps=1e-6)

    def forward(self, x, scale, shift):
        x = self.first(x) * (1 + scale) + shift
        return self.second(x) * (1 + shift)


def gradients(block, run, tokens):
    torch.manual_seed(tokens)
    inputs = [torch.randn(2, length, 8, requires_grad=True) for length in (tokens, 1, 1)]
    block.zero_grad()
    output = run(*inputs)
    backpropagate(output)
    return [output, *(tensor.grad for tensor in (*inputs, *block.parameters()))]


@pytest.mark.long
def test_anyones_model_under_inductor_with_dynamic_shapes(modulations):
    block, stock = HomeMadeBlock(), HomeMadeBlock()
    normkit.patch(block)
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for tokens in (5, 9):
        torch.testing.assert_close(gradients(block, compiled, tokens), gradients(stock, stock, tokens))
    assert [call["norm"] for call in modulations] == ["layer", "rms"] * 2


def test_compiled_code_follows_patch_and_unpatch_and_spares_other_models(modulations):
    block, other = HomeMadeBlock(), HomeMadeBlock()
    block.compile(backend="eager")
    other.compile(backend="eager")

    def count(model):
        modulations.clear()
        gradients(model, model, 5)
        return len(modulations)

    assert count(block) == 0
    normkit.patch(block)
    assert (count(block), count(other)) == (2, 0)
    normkit.unpatch(block)
    assert count(block) == 0


def test_compiled_blocks_and_eager_ones_mix(modulations):
    family = FAMILIES["flux"]
    model = family.model()
    expected = predict(model, family.inputs())
    normkit.patch(model)
    for block in (*model.transformer_blocks, *model.single_transformer_blocks):
        block.compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(predict(model, family.inputs()), expected)
    assert len(modulations) == family.modulations


def test_compiled_blocks_share_one_graph():
    model, graphs = Model(depth=3), []
    normkit.patch(model)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    model(*inputs())
    assert len(graphs) == 1
