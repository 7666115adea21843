"""normkit.compare on the meta device counts the step that values would give, and computes nothing."""

from contextlib import nullcontext

import peft
import pytest
import torch
import transformers
from small_models import model_of
from tiny_models import QWEN3, enable_checkpointing
from torch import nn

import normkit

pytestmark = pytest.mark.filterwarnings("error:normkit")


def with_lora(device):
    with torch.device(device):
        model = QWEN3.build().bfloat16().train()
        enable_checkpointing(model)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
        tokens, mask = torch.zeros(2, 6, dtype=torch.long), torch.ones(2, 6, dtype=torch.long, device="cpu")

    def step(model):
        with torch.autocast("npu" if device == "meta" else "cpu", torch.bfloat16):
            return model(tokens, attention_mask=mask, labels=tokens).loss

    return model, step


@pytest.mark.long
def test_the_counts_are_those_of_the_same_step_with_values():
    model, step = with_lora("meta")
    modelled, measured = normkit.compare(model, step), normkit.compare(*with_lora("cpu"))
    assert (modelled.agrees, measured.agrees) == (None, True)
    assert "modelled" in str(modelled)
    assert "measured" not in str(modelled)
    assert [launch[:4] for launch in modelled.stock.each_launch] == [
        launch[:4] for launch in measured.stock.each_launch
    ]
    assert modelled.patched.launches == measured.patched.launches
    assert modelled.stock.peak_bytes == measured.stock.peak_bytes
    assert modelled.patched.peak_bytes == measured.patched.peak_bytes
    assert all(parameter.is_meta and parameter.grad is None for parameter in model.parameters())


def test_our_kernels_take_the_cycle_models_time_and_a_product_its_published_rate():
    def step(model):
        return model(torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta"))[0, 0]

    model = nn.Sequential(nn.RMSNorm(4096, 1e-6), nn.Linear(4096, 4096, bias=False)).requires_grad_(False)
    norm, product = normkit.compare(model.to("meta", torch.bfloat16), step).patched.each_launch
    with normkit.simulate() as run:
        normkit.rms_norm(torch.ones(4096, 4096).bfloat16(), [4096], torch.ones(4096).bfloat16(), 1e-6)
    assert (norm.seconds * 1e6, norm.bytes_moved) == (pytest.approx(run.micros), run.launches[0].gm_bytes)
    # cann-bench has 526 us on a 910B2.
    assert product.seconds == pytest.approx(526e-6, rel=0.15)


def test_a_step_larger_than_any_memory_is_counted():
    with torch.device("meta"):
        model, x = nn.Linear(1, 1 << 20, bias=False), torch.empty(1 << 20, 1)
    assert normkit.compare(model, lambda model: model(x).sum()).stock.peak_bytes == 4 * (1 << 40) + 4


def test_a_table_that_the_step_has_cached_does_not_pass_for_zeros():
    cache, real = {}, torch.ones(8)

    def forward(self, x):
        return self.norm(x) * cache.setdefault("table", self.linear.bias.detach().cos()) * real

    model, x = model_of(forward).to("meta"), torch.ones(2, 8, device="meta")
    normkit.compare(model, lambda model: model(x).sum())
    assert cache["table"].is_meta
    assert x.is_meta
    assert real.tolist() == [1] * 8


def test_tensors_that_only_autograd_holds_do_no_harm():
    with torch.device("meta"):
        model, x = nn.Linear(8, 8), torch.ones(4, 8)
    kept = [model(x).sin().square().sum()]

    def step(model):
        kept.append(model(x).sin().square().sum())
        return model(x).sum()

    launches = normkit.compare(model, step).stock.launches
    assert all(loss.is_meta for loss in kept)
    kept.clear()
    assert normkit.compare(model, step).stock.launches == launches


@pytest.mark.parametrize("rows", [lambda x, ids: x[x[:, 0] > 0], lambda x, ids: x[: int(ids.max())]])
def test_a_branch_on_values_that_are_not_there_is_a_warning(rows):
    with torch.device("meta"):
        model, x, ids = nn.Linear(8, 8), torch.ones(4, 8), torch.arange(4)
    with pytest.warns(RuntimeWarning, match="has no values on the meta device"):
        normkit.compare(model, lambda model: model(rows(x, ids)).sum())


@pytest.mark.slow
@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_a_model_whose_shapes_depend_on_its_values(experts):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = transformers.Qwen3MoeConfig(**QWEN3.config, **sizes, experts_implementation=experts)
    with torch.device("meta"):
        model, tokens = (
            transformers.Qwen3MoeForCausalLM(config).bfloat16(),
            torch.zeros(2, 8, dtype=torch.long),
        )
    with pytest.warns(RuntimeWarning, match="has no values") if experts == "eager" else nullcontext():
        result = normkit.compare(model, lambda model: model(tokens, labels=tokens).loss)
    assert result.patched.seconds < result.stock.seconds
