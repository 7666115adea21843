"""The report, and what keeps working on a patched model."""

import copy
import pickle
import types

import diffusers
import peft
import pytest
import torch
from comparison import assert_same_in_float32, layout, step
from tiny_models import FAMILIES, predict
from torch import nn

import normkit
from support import run_python

pytestmark = pytest.mark.filterwarnings("error:normkit left")

FLUX = FAMILIES["flux"]
BLOCK = "transformer_blocks.0"


def test_the_report_folds_blocks_together_and_gives_reasons():
    model = diffusers.WanTransformer3DModel(**{**FAMILIES["wan"].config, "num_layers": 3})
    model.blocks[2].norm3.register_forward_hook(lambda *_: None)
    report = normkit.patch(model)
    expression = "(norm(x.float()) * scale + shift).type_as(x)"
    assert str(report).splitlines() == [
        "normkit: 21 sites fused, 1 skipped",
        "  fused norm(x): 15",
        *(f"    blocks.*.attn{number}.norm_{kind} (3)" for number in (1, 2) for kind in "qk"),
        "    blocks.*.norm2 (3)",
        f"  fused {expression}: 6",
        "    blocks.*.norm1 (3)",
        "    blocks.*.norm3 (2)",
        "    norm_out",
        "  skipped blocks.2.norm3: the norm has hooks, which must see its output",
        f"  next: {report.advice}",
    ]
    assert "trace=True" in report.advice
    assert all(type(model.get_submodule(name)).__name__.endswith("Norm") for name in report.fused)


class DoubledNorm(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def hook_the_norm(block):
    block.norm2.register_forward_hook(lambda _, __, output: 2 * output)


def subclass_the_norm(block):
    block.norm2 = DoubledNorm(32)


def wrap_the_norms_forward(block):
    inner = block.norm2.forward
    block.norm2.forward = lambda x: 2 * inner(x)


def subclass_the_block(block):
    class Custom(type(block)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    block.__class__ = Custom


def replace_the_blocks_forward(block):
    def forward(self, hidden_states, encoder_hidden_states, **_):
        return self.norm2_context(encoder_hidden_states), self.norm2(hidden_states)

    block.forward = types.MethodType(forward, block)


@pytest.mark.parametrize(
    ("change", "reason", "calls"),
    [
        (hook_the_norm, "the norm has hooks", 5),
        (subclass_the_norm, "DoubledNorm's forward is not a plain norm", 5),
        (wrap_the_norms_forward, "the norm's forward has been replaced", 5),
        (subclass_the_block, "Custom.norm2 is not a known site", 4),
        (replace_the_blocks_forward, "FluxTransformerBlock's forward has been replaced", 2),
    ],
)
def test_a_site_in_doubt_is_skipped_and_strict_changes_nothing(change, reason, calls, modulations):
    model = FLUX.model()
    change(model.get_submodule(BLOCK))
    before, stock = layout(model), step(model, FLUX.inputs())
    with pytest.raises(ValueError, match=f"skipped {BLOCK}.norm2: .*{reason}"):
        normkit.patch(model, strict=True)
    assert layout(model) == before

    assert reason in normkit.patch(model).skipped[f"{BLOCK}.norm2"]
    assert_same_in_float32(step(model, FLUX.inputs()), stock)
    assert len(modulations) == calls


def test_strict_refuses_a_model_with_nothing_to_fuse():
    assert str(normkit.patch(nn.Linear(2, 2))) == "normkit: 0 sites fused, 0 skipped"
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
    assert len(normkit.patch(model.get_submodule(BLOCK), strict=True).fused) == 8
    predict(other, FLUX.inputs())
    assert not modulations
    predict(model, FLUX.inputs())
    assert len(modulations) == 4


@pytest.mark.parametrize("name", ["flux", "wan", "lumina2"])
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
    assert len(modulations) == family.modulations
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(("dtype", "calls"), [(torch.float16, 5), (torch.bfloat16, 5), (torch.float64, 0)])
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


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("add_lora", [lambda m, c: m.add_adapter(c) or m, peft.get_peft_model])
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
def test_neither_importing_nor_patching_loads_diffusers_or_dynamo():
    code = """
import sys, normkit, torch
model = torch.nn.Sequential(torch.nn.LayerNorm(4))
print(list(normkit.patch(model).skipped), model(torch.ones(2, 4)).shape)
print([name for name in ("diffusers", "torch._dynamo") if name in sys.modules])
"""
    assert run_python(code).splitlines() == ["['0'] torch.Size([2, 4])", "[]"]
