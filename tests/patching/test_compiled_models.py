"""A patched model under torch.compile, with no backend of normkit's named."""

import pytest
import torch
from comparison import assert_as_accurate, assert_same_in_float32, backpropagate, step
from tiny_models import FAMILIES, predict
from torch import nn

import normkit

# Beside the modulations, the pass fuses these families' gated norms: `x + gate * rms(y)`.
GATED_NORMS = {"lumina2": 4, "z-image": 4, "z-image-per-token": 4}
# Between them, these have every shape of site. Tracing all the families takes a minute.
QUICK = ["flux2", "hunyuan-i2v", "ltx-i2v", "cogvideox", "lumina2"]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_every_site_is_fused(name, fused_calls):
    family = FAMILIES[name]
    model = family.model()
    stock = step(model, family.inputs())
    normkit.patch(model)
    assert_same_in_float32(step(model, family.inputs(), run=torch.compile(model, backend="eager")), stock)
    assert len(fused_calls) == family.modulations + GATED_NORMS.get(name, 0)


def test_checkpointed_wan_in_bfloat16(fused_calls):
    family = FAMILIES["wan"]
    model, inputs = family.model(torch.bfloat16), family.inputs(torch.bfloat16)
    stock, exact = step(model, inputs), step(family.model(), family.inputs())
    normkit.patch(model)
    model.enable_gradient_checkpointing()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_as_accurate(step(model, inputs, run=compiled), stock, exact)
    assert len(fused_calls) == 2 * family.modulations - 1
    assert {(call["x"].dtype, call["out_dtype"]) for call in fused_calls} == {(torch.bfloat16,) * 2}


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


def test_anyones_model_under_inductor_with_dynamic_shapes(fused_calls):
    block = HomeMadeBlock()
    assert list(normkit.patch(block).skipped) == ["first", "second"]
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for tokens in (5, 9):
        torch.testing.assert_close(gradients(block, compiled, tokens), gradients(block, block, tokens))
    assert [call["norm"] for call in fused_calls] == ["layer", "rms"] * 2


def test_compiled_code_follows_patch_and_unpatch_and_spares_other_models(fused_calls):
    block, other = HomeMadeBlock(), HomeMadeBlock()
    block.compile(backend="eager")
    other.compile(backend="eager")

    def count(model):
        fused_calls.clear()
        gradients(model, model, 5)
        return len(fused_calls)

    assert count(block) == 0
    normkit.patch(block)
    assert (count(block), count(other)) == (2, 0)
    normkit.unpatch(block)
    assert count(block) == 0


def test_compiled_blocks_and_eager_ones_mix(fused_calls):
    family = FAMILIES["flux"]
    model = family.model()
    expected = predict(model, family.inputs())
    normkit.patch(model)
    model.compile_repeated_blocks(backend="eager", fullgraph=True)
    torch.testing.assert_close(predict(model, family.inputs()), expected)
    assert [call["scale_offset"] for call in fused_calls] == [1, 1, 1, 1, 1, 0]
