"""Every family of models, patched against stock."""

from functools import cache

import pytest
import torch
from comparison import (
    OF_ROTATIONS,
    OF_WRITTEN_OUT_NORMS,
    assert_as_accurate,
    assert_same_in_float32,
    aten_operators,
    step,
)
from tiny_models import FAMILIES, GATED_NORMS, GEMMA3, QWEN3, predict

import normkit

pytestmark = pytest.mark.filterwarnings("error:normkit")

MODELS = {**FAMILIES, "qwen3": QWEN3, "gemma3": GEMMA3}
PRECISIONS = {
    "fp32": (torch.float32, False),
    "bf16": (torch.bfloat16, False),
    "autocast": (torch.float32, True),
    "bf16-autocast": (torch.bfloat16, True),
}
# Each precision is traced afresh. So the ordinary suite has every family once, and a few twice.
QUICK = {("wan", "bf16"), ("lumina2", "bf16"), ("qwen", "autocast"), ("wan-per-token", "fp32")}
QUICK |= {(name, "fp32") for name in MODELS if not name.endswith(("-i2v", "-per-token"))}
EACH_COMMIT = ("flux", "wan", "qwen", "qwen3", "gemma3")


def marks_of(name, precision):
    return (
        pytest.mark.slow if (name, precision) not in QUICK else [pytest.mark.long] * (name not in EACH_COMMIT)
    )


@cache
def stock_results(name, precision):
    dtype, autocast = PRECISIONS[precision]
    return step(MODELS[name].model(dtype), MODELS[name].inputs(dtype), autocast=autocast)


def scaled(calls):
    """Gemma's `1 + weight` is a scale too, but the same for every sample."""
    return sum(call.get("scale") is not None and len(call["scale"]) > 1 for call in calls)


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=marks_of(name, precision))
        for name in MODELS
        for precision in PRECISIONS
    ],
)
def test_no_norm_modulation_or_rotary_of_a_block_is_left(name, precision, calls):
    family, (dtype, autocast) = MODELS[name], PRECISIONS[precision]
    model, inputs = family.model(dtype), family.inputs(dtype)
    report = normkit.patch(model, strict=True)

    results = step(model, inputs, autocast=autocast)
    if precision == "fp32":
        assert_same_in_float32(results, stock_results(name, "fp32"))
    else:
        assert_as_accurate(results, stock_results(name, precision), stock_results(name, "fp32"))
    assert scaled(calls) == family.modulations + GATED_NORMS.get(name, 0) - family.has_inline_head
    assert sum("cos" in call for call in calls) == family.rotations
    left = [site for site in report.skipped if "/residual" not in site]
    assert left == ["norm_out/modulation"] * family.has_inline_head, report

    if name in FAMILIES:
        once = len(calls)
        model.enable_gradient_checkpointing()
        assert_same_in_float32(step(model, inputs, autocast=autocast), results)
        assert 2 * once < len(calls) <= 3 * once


@pytest.mark.parametrize(
    "name", [name if name == "flux" else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_a_dispatch_mode_sees_no_operator_of_a_norm_or_a_rotation(name):
    model = MODELS[name].model()
    normkit.patch(model)
    operators = aten_operators(model, MODELS[name].inputs())
    assert "row_norm" in operators
    assert not operators & (OF_WRITTEN_OUT_NORMS | OF_ROTATIONS)


@pytest.mark.parametrize(("name", "mode"), [("wan", torch.no_grad), ("lumina2", torch.inference_mode)])
def test_inference_has_the_bits_of_training(name, mode):
    family = FAMILIES[name]
    model = family.model(torch.bfloat16)
    normkit.patch(model)
    with mode():
        output = predict(model, family.inputs(torch.bfloat16))
    assert not output.requires_grad
    assert torch.equal(output, predict(model, family.inputs(torch.bfloat16)))


def test_wan_reads_and_writes_bfloat16_instead_of_the_float32_copies(modulations):
    family = FAMILIES["wan"]
    model = family.model(torch.bfloat16)
    normkit.patch(model)
    predict(model, family.inputs(torch.bfloat16))
    dtypes = {(call["x"].dtype, call["scale"].dtype, call["out_dtype"]) for call in modulations}
    assert dtypes == {(torch.bfloat16, torch.float32, torch.bfloat16)}
