"""Every family with trace=True, against stock."""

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
from tiny_models import FAMILIES, GATED_NORMS, GEMMA3, QWEN3

import normkit

pytestmark = pytest.mark.filterwarnings("error:normkit")

MODELS = {**FAMILIES, "qwen3": QWEN3, "gemma3": GEMMA3}
# With Flux, Wan and Qwen3, which test_training.py traces, these have every shape of site.
QUICK = {("hunyuan-i2v", "fp32"), ("cogvideox-i2v", "fp32"), ("lumina2", "bf16"), ("qwen", "autocast")}


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=[] if (name, precision) in QUICK else pytest.mark.slow)
        for name in MODELS
        for precision in ("fp32", "bf16", "autocast")
    ],
)
def test_no_norm_modulation_or_rotary_is_left(name, precision, calls):
    family, dtype = MODELS[name], torch.bfloat16 if precision == "bf16" else torch.float32
    model, inputs, autocast = family.model(dtype), family.inputs(dtype), precision == "autocast"
    stock = step(model, inputs, autocast=autocast)
    report = normkit.patch(model, strict=True, trace=True)

    results = step(model, inputs, autocast=autocast)
    if precision == "fp32":
        assert_same_in_float32(results, stock)
    else:
        assert_as_accurate(results, stock, step(family.model(), family.inputs()))
    # Gemma's `1 + weight` is a scale too, but the same for every sample.
    scaled = [call for call in calls if call.get("scale") is not None and len(call["scale"]) > 1]
    assert len(scaled) == family.modulations + GATED_NORMS.get(name, 0)
    assert sum("cos" in call for call in calls) == family.rotations
    assert all("/residual" in site for site in report.skipped), report
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert not aten_operators(model, inputs) & (OF_WRITTEN_OUT_NORMS | OF_ROTATIONS)
