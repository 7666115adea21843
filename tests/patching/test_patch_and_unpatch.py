"""The report, and what keeps working on a patched model."""

import copy
import pickle
import types

import diffusers
import peft
import pytest
import torch
from comparison import assert_same_in_float32, layout, step
from small_models import Model, gradients
from tiny_models import FAMILIES, GATED_NORMS, predict, with_dense_tokens
from torch import nn

import normkit
from support import run_python

pytestmark = pytest.mark.filterwarnings("error:normkit")

FLUX = FAMILIES["flux"]
BLOCK = "transformer_blocks.0"


def test_the_report_folds_blocks_together_and_gives_reasons():
    model = with_dense_tokens(diffusers.WanTransformer3DModel(**{**FAMILIES["wan"].config, "num_layers": 3}))
    report = normkit.patch(model)
    step(model, FAMILIES["wan"].inputs())
    assert str(report).splitlines() == [
        "normkit: 24 sites fused, 1 skipped",
        *("  fused rotary(norm(x)): 6", "    blocks.*.attn1.norm_q (3)", "    blocks.*.attn1.norm_k (3)"),
        *("  fused norm(x): 6", "    blocks.*.attn2.norm_q (3)", "    blocks.*.attn2.norm_k (3)"),
        *("  fused norm(x) * scale + shift: 3", "    blocks.*.norm1 (3)"),
        *("  fused norm(x + gate * y): 3", "    blocks.*.norm2 (3)"),
        *("  fused norm(x + y) * scale + shift: 3", "    blocks.*.norm3 (3)"),
        *("  fused x + gate * y: 3", "    blocks.*/residual (3)"),
        "  skipped norm_out/modulation: it is written beside the loop over the blocks, which is not traced",
        f"  next: {report.advice}",
    ]


class DoubledNorm(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def subclass_the_norm(block):
    block.second = DoubledNorm(8)


def subclass_the_block(block):
    class Custom(type(block)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    block.__class__ = Custom


def replace_the_blocks_forward(block):
    block.forward = types.MethodType(lambda self, x, scale: self.first(x) * scale, block)


@pytest.mark.parametrize("change", [subclass_the_norm, subclass_the_block, replace_the_blocks_forward])
def test_changed_code_is_traced_as_it_is(change, modulations):
    model = Model(depth=1)
    change(model.blocks[0])
    before, expected = layout(model), gradients(model)
    normkit.patch(model, strict=True)
    torch.testing.assert_close(gradients(model), expected)
    normkit.unpatch(model)
    torch.testing.assert_close(gradients(model), expected, rtol=0, atol=0)
    assert (len(modulations), layout(model)) == (1, before)


def test_a_norm_that_is_out_of_reach_is_skipped_and_strict_changes_nothing():
    model = Model(depth=1)
    inner = model.blocks[0].first.forward
    model.blocks[0].first.forward = lambda x: 2 * inner(x)
    before, expected = layout(model), gradients(model)
    with pytest.raises(ValueError, match=r"skipped blocks\.0\.first: its forward has been replaced"):
        normkit.patch(model, strict=True)
    assert layout(model) == before
    assert "call patch before" in normkit.patch(model).advice
    torch.testing.assert_close(gradients(model), expected)


def test_a_report_says_that_it_is_early_and_that_it_is_not_the_model():
    report = normkit.patch(model := Model())
    with pytest.raises(AttributeError, match="patch changes the model in place"):
        report.parameters()
    assert "before any step" in str(report)
    gradients(model)
    assert "before any step" not in str(report)


def test_strict_refuses_a_model_with_nothing_to_fuse():
    assert "found no module with a norm" in str(normkit.patch(nn.Linear(2, 2)))
    with pytest.raises(ValueError, match="nothing to fuse in Linear"):
        normkit.patch(nn.Linear(2, 2), strict=True)


@pytest.mark.parametrize("function", [normkit.patch, normkit.unpatch])
def test_a_pipeline_is_refused_with_a_hint(function):
    with pytest.raises(TypeError, match=r"got SimpleNamespace; pass its \.transformer"):
        function(types.SimpleNamespace(transformer=None))


def test_patching_twice_is_patching_once_and_unpatch_undoes_it(modulations):
    model = FLUX.model()
    before, keys, text = layout(model), list(model.state_dict()), repr(model)
    assert normkit.patch(model) == normkit.patch(model)
    assert (list(model.state_dict()), repr(model)) == (keys, text)
    predict(model, FLUX.inputs())
    assert len(modulations) == FLUX.modulations

    normkit.unpatch(model)
    normkit.unpatch(model)
    assert layout(model) == before


def test_only_the_module_given_is_touched(modulations):
    model, other = FLUX.model(), FLUX.model()
    normkit.patch(model.get_submodule(BLOCK), strict=True)
    predict(other, FLUX.inputs())
    assert not modulations
    predict(model, FLUX.inputs())
    assert len(modulations) == 4


@pytest.mark.parametrize("name", ["flux", pytest.param("lumina2", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["copy", "pickle"]
)
def test_a_clone_is_patched_and_independent(name, clone, modulations):
    family = FAMILIES[name]
    model = family.model()
    stock = step(model, family.inputs())
    model.zero_grad()
    normkit.patch(model)
    twin = clone(model)
    normkit.unpatch(model)
    assert_same_in_float32(step(twin, family.inputs()), stock)
    assert len(modulations) == family.modulations + GATED_NORMS.get(name, 0)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(("dtype", "calls"), [(torch.float16, 5), (torch.float64, 0)])
def test_casting_after_the_patch(dtype, calls, modulations):
    family = FAMILIES["cogvideox"]
    model = family.model()
    expected = predict(model, family.inputs())
    normkit.patch(model)
    output = predict(model.to(dtype), family.inputs(dtype))
    assert [call["weight"].dtype for call in modulations] == [dtype] * calls
    torch.testing.assert_close(output.float(), expected, rtol=0, atol=max(1e-5, 8 * torch.finfo(dtype).eps))


def test_save_pretrained_gives_a_stock_model(tmp_path, modulations):
    model = FLUX.model()
    expected = predict(model, FLUX.inputs())
    normkit.patch(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(predict(type(model).from_pretrained(tmp_path), FLUX.inputs()), expected)
    assert not modulations


@pytest.mark.parametrize(
    ("patch_first", "add_lora"), [(True, lambda m, c: m.add_adapter(c) or m), (False, peft.get_peft_model)]
)
def test_lora(patch_first, add_lora, modulations):
    def adapted(model):
        # "linear" is the layer that gives scale and shift, so their gradients are needed too.
        config = peft.LoraConfig(r=2, target_modules=["to_q", "to_v", "linear"], init_lora_weights=False)
        return add_lora(model, config)

    stock, model = step(adapted(FLUX.model()), FLUX.inputs()), FLUX.model()
    if patch_first:
        normkit.patch(model, strict=True)
    model = adapted(model)
    if not patch_first:
        normkit.patch(model, strict=True)
    results = step(model, FLUX.inputs())
    assert len(modulations) == FLUX.modulations
    assert any("norm1.linear.lora_A" in name and grad is not None for name, grad in results.items())
    assert_same_in_float32(results, stock)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="there, hiding a function from Dynamo imports it")
def test_importing_loads_neither_diffusers_nor_dynamo():
    code = (
        "import sys, normkit; print([name for name in ('diffusers', 'torch._dynamo') if name in sys.modules])"
    )
    assert run_python(code).strip() == "[]"
