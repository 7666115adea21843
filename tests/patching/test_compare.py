"""normkit.compare on values: its verdict, its counts, and that it leaves everything as it was."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
from comparison import layout
from small_models import Block, Model, inputs, model_of
from tiny_models import FAMILIES, QWEN3, enable_checkpointing, predict
from torch import nn

import normkit
from normkit import native

pytestmark = pytest.mark.filterwarnings("error:normkit")
GIVEN = inputs()


def loss_of(model):
    return model(*GIVEN).square().mean()


class Restless(Block):
    """Draws from each generator, and changes its buffers in place and by assignment."""

    def __init__(self):
        super().__init__()
        self.batch_norm, self.generator = nn.BatchNorm1d(5), torch.Generator().manual_seed(5)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, scale):
        self.calls = self.calls + 1
        noise = random.random() + np.random.rand() + torch.rand(8, generator=self.generator)
        return super().forward(nn.functional.dropout(self.batch_norm(x) + noise * self.calls), scale)


def everything(model, optimizer):
    gradients = [tensor.grad for tensor in (*model.parameters(), *GIVEN)]
    draws = torch.get_rng_state(), model.blocks[0].generator.get_state(), np.random.get_state()[1].tolist()
    tensors = [model.state_dict(), gradients, optimizer.state_dict()["state"], draws, random.getstate()[1]]
    return copy.deepcopy(tensors), [layout(model), model.training, list(map(id, gradients))]


@pytest.mark.parametrize("fails_in_call", [None, 1, 4])
@pytest.mark.parametrize("is_patched", [False, True], ids=["stock", "patched"])
def test_everything_is_left_as_it_was(is_patched, fails_in_call):
    model, calls = Model(Restless, depth=1), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    report = normkit.patch(model, skip=["residual"]) if is_patched else None
    loss_of(model).backward()
    optimizer.step()
    model.eval()
    (tensors, others), told = everything(model, optimizer), copy.deepcopy(report)

    def step(model):
        calls.append(loss := loss_of(model.train()))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if len(calls) == fails_in_call:
            raise KeyboardInterrupt
        return loss

    if fails_in_call:
        with pytest.raises(KeyboardInterrupt):
            normkit.compare(model, step)
    else:
        result = normkit.compare(model, step)
        assert result.agrees, result
        assert "7 gradients" in result.explanation
        assert (
            any("residual" in site or "gate" in kind for site, kind in result.report.fused.items())
            != is_patched
        )
    now, others_now = everything(model, optimizer)
    torch.testing.assert_close(now, tensors, rtol=0, atol=0)
    assert (others_now, report) == (others, told)


def test_a_patch_goes_on_working_and_reporting_afterwards(calls):
    model, tokens = QWEN3.model(), QWEN3.inputs()["input_ids"]
    enable_checkpointing(model.train())
    report = normkit.patch(model)
    result = normkit.compare(model, lambda model: model(tokens, labels=tokens).loss)
    assert result.agrees
    assert not report.fused
    assert "rsqrt" in {launch.operator for launch in result.stock.each_launch}
    assert result.patched.launches < result.stock.launches / 2
    assert 0 < result.patched.bytes_moved < result.stock.bytes_moved
    owners = {
        launch.module for launch in result.patched.each_launch if launch.operator.startswith("norm_rope")
    }
    assert owners == {f"model.layers.{layer}.self_attn.{x}_norm" for layer in (0, 1) for x in "qk"}
    assert "measured on cpu" in str(result)
    assert "model.layers.*" in str(result)
    model(tokens, labels=tokens).loss.backward()
    assert report.fused == result.report.fused
    assert "loss" in report.fused


def test_the_counts_of_a_step_that_can_be_counted_by_hand():
    model, x = nn.Linear(1000, 1, bias=False), torch.ones(4, 1000)
    costs = normkit.compare(model, lambda model: model(x.sin()).sum()).stock
    assert [launch.operator for launch in costs.each_launch] == ["sin", "mm", "sum", "ones_like", "mm"]
    assert costs.bytes_moved == 4 * (8000 + 5004 + 5 + 1 + 5001)
    # The sine, which the backward needs, the four outputs and their sum. Not the weight's gradient.
    assert costs.peak_bytes == 4 * 4005


def corrupt(monkeypatch, operator, applies, factor):
    """Scales the first result of some of an operator's calls."""
    overload = getattr(torch.ops.normkit, operator).default
    stock = overload._op

    def wrong(*args, **kwargs):
        first, *rest = stock(*args, **kwargs)
        if type(first) is torch.Tensor and applies(*args):
            first.data.mul_(factor)
        return first, *rest

    monkeypatch.setattr(overload, "_op", wrong)


@pytest.mark.parametrize("operator", ["row_norm", "row_norm_grad"])
@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.001), (torch.bfloat16, 1.3)])
def test_a_wrong_kernel_is_found_at_its_site(operator, dtype, factor, monkeypatch):
    model = Model(depth=3).to(dtype)
    weight, given = model.blocks[1].first.weight, [tensor.detach().to(dtype) for tensor in GIVEN]
    corrupt(monkeypatch, operator, lambda *args: any(given is weight for given in args), factor)
    with native.paused():
        result = normkit.compare(model, lambda model: model(*given).float().square().mean())
    assert (result.agrees, result.site) == (False, "blocks.1.first"), result


def test_code_that_does_something_else_when_it_is_traced_is_found():
    def forward(self, x):
        return self.linear(self.norm(x)) * (2 if torch.compiler.is_compiling() else 1)

    result = normkit.compare(model_of(forward), lambda model: model(GIVEN[0]).square().mean())
    assert (result.agrees, result.site) == (False, "blocks.0")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_that_takes_a_new_batch_each_time_is_told_so(dtype):
    model, batches = Model(depth=1).to(dtype), iter(torch.randn(99, 2, 5, 8, dtype=dtype))
    result = normkit.compare(
        model, lambda model: 1e4 + model(next(batches), GIVEN[1].to(dtype)).square().mean()
    )
    assert result.agrees is None
    assert "a new batch" in result.explanation


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize(("scale", "agrees"), [(4.0, True), (3e38, None)], ids=["finite", "overflows"])
def test_a_scheduler_and_a_loss_scale_are_put_back(scale, agrees):
    model, scaler = Model(depth=1), torch.amp.GradScaler("cpu", scale, growth_interval=1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

    def step(model):
        scaler.scale(loss := 100 * loss_of(model)).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        return loss

    assert normkit.compare(model, step).agrees is agrees
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (0, 1.0)
    assert scaler.get_scale() == pytest.approx(scale)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("has_stepped", [False, True])
def test_work_that_is_done_once_is_no_saving(has_stepped, device):
    model, x = nn.Linear(8, 8, device=device), torch.ones(2, 8, device=device)
    optimizer, table = torch.optim.AdamW(model.parameters()), functools.cache(lambda: torch.ones(999).cos())

    def step(model):
        (loss := model(x).sum() * table()[0]).backward()
        optimizer.step()
        return loss

    if has_stepped:
        step(model)
    with torch.autocast("cpu"):
        result = normkit.compare(model, step)
    figures = [
        (costs.launches, costs.bytes_moved, costs.peak_bytes) for costs in (result.stock, result.patched)
    ]
    assert figures[0] == figures[1]
    assert (model.weight.device.type, bool(optimizer.state)) == (device, has_stepped)


def test_the_users_own_compiler_runs_in_the_timed_steps_and_afterwards(fresh_dynamo):
    runs = []

    def backend(graph, _):
        return lambda *given: runs.append("normkit" in graph.code) or graph(*given)

    model = torch.compile(Model(depth=1), backend=backend, fullgraph=True)
    result = normkit.compare(model, loss_of)
    assert result.agrees, result
    assert result.patched.launches < result.stock.launches
    assert runs[-6:] == [False, True] * 3
    runs.clear()
    loss_of(model)
    assert runs == [False]


def test_gradients_that_lie_in_the_buckets_of_ddp_are_put_back(mesh):
    model = nn.parallel.DistributedDataParallel(Model(depth=1), gradient_as_bucket_view=True)
    for _ in range(2):
        loss_of(model).backward()
    gradients = [parameter.grad.clone() for parameter in model.parameters()]
    assert normkit.compare(model, loss_of).agrees
    torch.testing.assert_close(
        [parameter.grad for parameter in model.parameters()], gradients, rtol=0, atol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", ["flux", "wan", "sd3.5", "dit", "lumina2", "cogvideox", "qwen3"])
def test_no_false_alarm_on_real_models(name, precision):
    family, dtype = FAMILIES.get(name, QWEN3), torch.bfloat16 if precision == "bfloat16" else torch.float32
    given = family.inputs(dtype)

    def step(model):
        with torch.autocast("cpu", enabled=precision == "autocast"):
            output = predict(model, given)
        # Its terms cancel.
        return (output.float() * torch.randn(output.shape)).sum()

    result = normkit.compare(family.model(dtype), step)
    assert result.agrees, result


@pytest.mark.parametrize(
    ("model", "step", "message"),
    [
        ("Qwen3", loss_of, "must be a torch.nn.Module, got str"),
        (Model(), None, "step must be a function"),
        (Model(), lambda model: model(*GIVEN), r"one element, got the shape \[2, 5, 8\]"),
        (Model(), lambda model: loss_of(model).item(), "one element, got float"),
    ],
)
def test_bad_arguments_are_named(model, step, message):
    with pytest.raises(TypeError, match=message):
        normkit.compare(model, step)


def test_gradients_that_are_zero_are_not_passed_off_as_evidence():
    model = model_of(lambda self, x, _: x + 0 * self.linear(self.norm(x)))
    assert "3 of those are zero" in normkit.compare(model, loss_of).explanation


def test_the_backward_of_a_view_is_charged_to_the_module_that_took_it():
    model = model_of(lambda self, x, _: self.norm(self.linear(x)[:, 1:]))
    launches = normkit.compare(model, loss_of).stock.each_launch
    assert {launch.module for launch in launches if launch.operator == "slice_backward"} == {"blocks.0"}
