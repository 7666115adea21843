"""Every family of diffusers transformers, patched against stock, in eager mode."""

from functools import cache

import pytest
import torch
from comparison import OF_WRITTEN_OUT_NORMS, assert_as_accurate, assert_same_in_float32, aten_operators, step
from tiny_models import FAMILIES, predict

import normkit
from normkit.patching.sites import SITES_BY_CLASS, full_name

pytestmark = pytest.mark.filterwarnings("error:normkit left")

PRECISIONS = {
    "fp32": (torch.float32, False),
    "bf16": (torch.bfloat16, False),
    "autocast": (torch.float32, True),
    "bf16-autocast": (torch.bfloat16, True),
}


@cache
def stock_results(name, precision):
    dtype, autocast = PRECISIONS[precision]
    return step(FAMILIES[name].model(dtype), FAMILIES[name].inputs(dtype), autocast=autocast)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", FAMILIES)
def test_every_site_is_fused_and_results_match(name, precision, modulations):
    family, (dtype, autocast) = FAMILIES[name], PRECISIONS[precision]
    model, inputs = family.model(dtype), family.inputs(dtype)
    normkit.patch(model, strict=True)

    results = step(model, inputs, autocast=autocast)
    assert len(modulations) == family.modulations
    if precision == "fp32":
        assert_same_in_float32(results, stock_results(name, "fp32"))
    else:
        assert_as_accurate(results, stock_results(name, precision), stock_results(name, "fp32"))

    modulations.clear()
    model.enable_gradient_checkpointing()
    checkpointed = step(model, inputs, autocast=autocast)
    assert len(modulations) == 2 * family.modulations - family.outside_checkpoints
    assert_same_in_float32(checkpointed, results)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_report_names_just_the_norms_whose_output_is_modulated(name):
    """The oracle is the stock model's autograd graph: which norms' outputs go into a product."""
    family, outputs = FAMILIES[name], {}
    pending = []  # Linear layers' results: the last block's text stream leads to no output.
    model = family.model()
    for path, module in model.named_modules():
        is_norm = type(module).__name__.endswith(("LayerNorm", "RMSNorm")) and not list(module.children())
        # Rotary embeddings multiply queries and keys, and these two are gated before a residual sum.
        gated = name.startswith(("lumina", "z-image")) and path.endswith("norm2")
        if is_norm and not gated and not path.endswith(("_q", "_k")):
            module.register_forward_hook(lambda _, __, out, path=path: outputs.update({out.grad_fn: path}))
        elif isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, __, out: pending.append(out.grad_fn))
    predict(model, family.inputs())

    modulated, seen = set(), set()
    while pending:
        node = pending.pop()
        for source in {source for source, _ in node.next_functions} - {None}:
            whole = source
            while whole is not None and whole not in outputs and whole.name() == "SliceBackward0":
                whole = whole.next_functions[0][0]
            if node.name() == "MulBackward0" and whole in outputs:
                modulated.add(outputs[whole])
            if source not in seen:
                seen.add(source)
                pending.append(source)
    assert {
        name for name, kind in normkit.patch(family.model()).fused.items() if "scale" in kind
    } == modulated


@pytest.mark.parametrize("name", FAMILIES)
def test_no_norm_is_left_as_several_operators(name):
    family = FAMILIES[name]
    model = family.model(torch.bfloat16)
    normkit.patch(model)
    assert not aten_operators(model, family.inputs(torch.bfloat16)) & OF_WRITTEN_OUT_NORMS


def test_every_class_in_the_table_is_tested():
    tested = {full_name(type(module)) for family in FAMILIES.values() for module in family.model().modules()}
    assert set(SITES_BY_CLASS) <= tested


@pytest.mark.parametrize("name", ["flux", "wan", "hunyuan-i2v", "lumina2"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(name, mode, modulations):
    family = FAMILIES[name]
    model = family.model()
    normkit.patch(model)
    with mode():
        output = predict(model, family.inputs())
    assert len(modulations) == family.modulations
    assert not output.requires_grad
    torch.testing.assert_close(output, stock_results(name, "fp32")["output"])


def test_wan_reads_and_writes_bfloat16_instead_of_the_float32_copies(modulations):
    family = FAMILIES["wan"]
    model = family.model(torch.bfloat16)
    normkit.patch(model)
    predict(model, family.inputs(torch.bfloat16))
    dtypes = {(call["x"].dtype, call["scale"].dtype, call["out_dtype"]) for call in modulations}
    assert dtypes == {(torch.bfloat16, torch.float32, torch.bfloat16)}
