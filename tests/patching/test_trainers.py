"""In real trainers the loss follows the stock one, and every training call of every layer is fused."""

import sys
from functools import partial

import diffusers
import peft
import pytest
import torch
import trainers
from tiny_models import FAMILIES, predict
from torch.distributed.fsdp import fully_shard

import normkit

pytestmark = pytest.mark.filterwarnings("error:normkit")


@pytest.fixture
def training_calls(on_call):
    """Of the operators, with gradients on."""
    found = []
    on_call(lambda call: torch.is_grad_enabled() and found.append(call))
    return found


def assert_follows_stock(train, folder, calls, tolerance, *, parted=False):
    stock = train(trainers.loaded_model(folder), folder)
    model, layer_calls = trainers.loaded_model(folder), []
    report = normkit.patch(model, strict=True)
    for layer in model.model.layers:
        layer.register_forward_hook(lambda *_: layer_calls.append(torch.is_grad_enabled()))
    patched = train(model, folder)

    assert len(stock) == 3
    torch.testing.assert_close(patched, stock, rtol=tolerance, atol=tolerance)
    assert list(report.skipped) == [f"model.layers.{n}.mlp/gate" for n in range(trainers.LAYERS) if parted], (
        report
    )
    passes = sum(layer_calls) * (1 + model.is_gradient_checkpointing)
    assert passes >= 3 * trainers.LAYERS
    assert sum("cos" in call and (call["norm"] == "none") == parted for call in calls) == 2 * passes
    assert sum(call.get("y") is not None for call in calls) == passes * (not parted)
    assert sum(call["norm"] == "rms" for call in calls) == 4 * passes + sum(layer_calls) // trainers.LAYERS


def test_transformers_trainer(tmp_path, training_calls):
    assert_follows_stock(trainers.transformers_trainer, tmp_path, training_calls, 1e-4)


@pytest.mark.parametrize(
    ("train", "tolerance"),
    [
        pytest.param(trainers.sft, 0.01, id="sft"),
        pytest.param(trainers.dpo, 0.01, id="dpo", marks=pytest.mark.slow),
        # In bfloat16, large steps soon make another token be drawn, and then the losses are of other texts.
        pytest.param(partial(trainers.grpo, learning_rate=1e-6), 0.01, id="grpo", marks=pytest.mark.slow),
        pytest.param(partial(trainers.grpo, bf16=False), 1e-4, id="grpo-float32", marks=pytest.mark.slow),
    ],
)
def test_trl(train, tolerance, tmp_path, training_calls):
    pytest.importorskip("trl")
    assert_follows_stock(train, tmp_path, training_calls, tolerance)


def plain_loop(model, step):
    losses = []
    for tokens in (5, 9, 7):
        given = torch.randint(32, (2, tokens), generator=torch.Generator().manual_seed(tokens))
        with torch.no_grad():
            model(given)
        losses.append(model(given, labels=given).loss)
        step(losses[-1])
    return torch.stack(losses).detach()


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 runs on the CPU from torch 2.7")
def test_fsdp2(mesh, tmp_path, training_calls):
    def train(model, _):
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        return plain_loop(
            model.train(), lambda loss: (loss.backward(), optimizer.step(), optimizer.zero_grad())
        )

    assert_follows_stock(train, tmp_path, training_calls, 1e-4)


@pytest.mark.slow
def test_deepspeed_zero_3(mesh, tmp_path, training_calls, monkeypatch):
    for name, value in {"DS_ACCELERATOR": "cpu", "LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    deepspeed = pytest.importorskip("deepspeed")
    # It would compile an all-reduce through shared memory, which one rank has no use for.
    monkeypatch.setattr(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None)
    # It replaces this for good, with an autograd.Function that would cut the graphs of later tests.
    monkeypatch.setattr(torch.nn.functional, "linear", torch.nn.functional.linear)

    def train(model, _):
        config = {"train_batch_size": 2, "zero_optimization": {"stage": 3}}
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        engine, *_ = deepspeed.initialize(model=model.train(), optimizer=optimizer, config=config)
        return plain_loop(engine, lambda loss: (engine.backward(loss), engine.step()))

    assert_follows_stock(train, tmp_path, training_calls, 1e-4, parted=True)


@pytest.mark.slow
def test_a_diffusers_lora_loop_with_size_buckets_and_validation(training_calls):
    family, scheduler = FAMILIES["flux"], diffusers.FlowMatchEulerDiscreteScheduler()

    def batch(size, tokens):
        given = {name: value[:size] if len(value) == 2 else value for name, value in family.inputs().items()}
        return given | {"hidden_states": torch.randn(size, tokens, 4), "img_ids": torch.rand(tokens, 3)}

    def train(patched):
        model, losses = family.model().requires_grad_(False), []
        report = normkit.patch(model, strict=True) if patched else None
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_k", "to_v", "linear"]))
        model.enable_gradient_checkpointing()
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
        for number, tokens in enumerate((6, 12, 8, 16, 9, 6, 20, 12)):
            given = batch(2, tokens)
            with torch.autocast("cpu", torch.bfloat16):
                losses.append((predict(model.train(), given) - given["hidden_states"].sin()).square().mean())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
            if number % 3 == 0:
                scheduler.set_timesteps(2)
                given = batch(1, 10)
                for time in scheduler.timesteps:
                    with torch.no_grad():
                        flow = predict(model.eval(), given | {"timestep": time[None] / 1000})
                    given["hidden_states"] = scheduler.step(flow, time, given["hidden_states"]).prev_sample
        return torch.stack(losses).detach(), report

    (stock, _), (patched, report) = train(False), train(True)
    torch.testing.assert_close(patched, stock, rtol=0.01, atol=0)
    assert not report.skipped, report
    assert sum("cos" in call for call in training_calls) == 8 * 2 * family.rotations
    assert sum(call.get("scale") is not None for call in training_calls) == 8 * (2 * family.modulations - 1)
