"""Training a patched model: on the CPU, the simulator and the virtual NPU, and in the shipped scripts."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from comparison import assert_same_in_float32, step
from tiny_models import FAMILIES, predict

import normkit
from virtual_npu import Scenarios

ROOT = Path(__file__).resolve().parents[2]
ON_NPU = Scenarios(Path(__file__).parent / "npu_scenarios.py")


def loss_curve(family, model, steps):
    inputs = family.inputs()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=True), []
    for _ in range(steps):
        loss = (predict(model, inputs) - inputs["hidden_states"].sin()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.parametrize("name", ["flux", "wan"])
def test_fifty_steps_follow_the_stock_loss_curve(name, fused_calls):
    family = FAMILIES[name]
    model = family.model()
    normkit.patch(model)
    losses = loss_curve(family, model, 50)
    assert len(fused_calls) == 50 * family.modulations
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(losses, loss_curve(family, family.model(), 50), rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", ["flux", "wan"])
def test_a_step_on_the_simulator(name):
    family = FAMILIES[name]
    model = family.model()
    stock = step(model, family.inputs())
    normkit.patch(model)
    with normkit.simulate() as run:
        assert_same_in_float32(step(model, family.inputs()), stock)
    operators = [launch.op for launch in run.launches]
    assert operators.count("NkAdaLayerNorm") == family.modulations
    assert operators.count("NkAdaLayerNormGrad") == family.modulations


@pytest.mark.parametrize("name", ON_NPU.names)
def test_on_the_virtual_npu(name):
    ON_NPU.check(name)


@pytest.fixture
def run_script(monkeypatch, capsys):
    """Runs a script in this process, which has diffusers loaded already, and returns what it printed."""

    def run(path, *arguments):
        monkeypatch.setitem(sys.modules, "torch_npu", None)
        monkeypatch.setattr(sys, "argv", [path, *arguments])
        runpy.run_path(str(ROOT / path), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_lora_example_learns(run_script, fused_calls):
    printed = run_script("examples/lora_finetune.py")
    assert "normkit: 11 norms fused, 0 skipped" in printed
    assert len(fused_calls) >= 30 * 11
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < 0.8 * losses[0]


def test_the_benchmark_runs_and_patched_blocks_keep_fewer_bytes(run_script, monkeypatch):
    monkeypatch.setattr("normkit.benchmark.timing.keep_freed_memory", lambda: False)  # It cannot be undone.
    sizes = "--heads=1", "--tokens=32", "--hollow-tokens=32"
    printed = run_script("benchmarks/diffusers_blocks.py", *sizes, "--rounds=1")
    ratios = [float(ratio) for ratio in re.findall(r"\((\S+)x\)\s*$", printed, re.MULTILINE)]
    assert len(ratios) == 8
    assert max(ratios) < 1
