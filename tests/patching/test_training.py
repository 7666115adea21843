"""Training a patched model: on the CPU and the simulator, and in the shipped scripts."""

import copy
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from comparison import assert_same_in_float32, step
from tiny_models import FAMILIES, QWEN3, predict

import normkit

ROOT = Path(__file__).resolve().parents[2]
MODELS = {"flux": FAMILIES["flux"], "wan": FAMILIES["wan"], "qwen3": QWEN3}


def loss_curve(model, loss_of, steps, rate=1e-3):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=rate, foreach=True), []
    for _ in range(steps):
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def fifty_steps(name, patched):
    model, inputs = MODELS[name].model(), MODELS[name].inputs()
    if patched:
        normkit.patch(model, strict=True)
    if name == "qwen3":
        return loss_curve(model, lambda model: model(**inputs, labels=inputs["input_ids"]).loss, 50, 3e-3)
    return loss_curve(
        model, lambda model: (predict(model, inputs) - inputs["hidden_states"].sin()).square().mean(), 50
    )


@pytest.mark.filterwarnings("error:normkit")
@pytest.mark.parametrize("name", MODELS)
def test_fifty_steps_follow_the_stock_loss_curve(name, calls):
    losses = fifty_steps(name, True)
    assert sum(call.get("scale") is not None for call in calls) == 50 * (
        MODELS[name].modulations - MODELS[name].has_inline_head
    )
    assert sum("cos" in call for call in calls) == 50 * MODELS[name].rotations
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(losses, fifty_steps(name, False), rtol=1e-4, atol=0)


@pytest.mark.slow
def test_smollm2_writes_the_same_text_and_learns_the_same(calls):
    """With the real weights, which are downloaded: 270 MB."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The three primary colours of light are", return_tensors="pt")
    lesson = tokenizer("A norm divides each row by its root mean square.", return_tensors="pt").input_ids

    def outcome(patched):
        model = transformers.AutoModelForCausalLM.from_pretrained(name).float()
        report = normkit.patch(model, strict=True) if patched else None
        original = copy.deepcopy(model.state_dict())
        losses = loss_curve(model.train(), lambda model: model(lesson, labels=lesson).loss, 3, 1e-5)
        assert report is None or (len(report.fused) == 122 and not report.skipped), report
        model.load_state_dict(original)
        return losses, tokenizer.decode(
            model.eval().generate(**prompt, max_new_tokens=16, do_sample=False)[0]
        )

    (stock_losses, stock_text), (losses, text) = outcome(False), outcome(True)
    assert calls
    assert text == stock_text
    torch.testing.assert_close(losses, stock_losses, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", ["flux", "wan"])
def test_a_step_on_the_simulator(name):
    family = FAMILIES[name]
    model = family.model()
    stock = step(model, family.inputs())
    report = normkit.patch(model)
    with normkit.simulate() as run:
        assert_same_in_float32(step(model, family.inputs()), stock)
    operators = [launch.op for launch in run.launches]
    assert sum(name in ("NkRowNorm", "NkNormRope") for name in operators) == len(report.fused)
    assert sum(name.endswith("Grad") for name in operators) >= len(report.fused) - 2


@pytest.fixture
def run_script(monkeypatch, capsys):
    """Runs a script in this process, which has diffusers loaded already, and returns what it printed."""

    def run(path, *arguments):
        monkeypatch.setitem(sys.modules, "torch_npu", None)
        monkeypatch.setattr(sys, "argv", [path, *arguments])
        runpy.run_path(str(ROOT / path), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_lora_example_learns(run_script):
    printed = run_script("examples/lora_finetune.py", "--steps=20")
    assert "normkit: 29 sites fused, 0 skipped" in printed
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < 0.9 * losses[0]


def test_the_traffic_benchmark_runs_and_each_form_moves_fewer_bytes(run_script, tmp_path):
    options = "--blocks", "Qwen3", "--tokens=64", f"--plot={tmp_path / 'plot.svg'}"
    printed = run_script("benchmarks/diffusers_blocks.py", *options)
    stock, eager, traced = (int(share) for share in re.findall(r"(\d+)%", printed))
    assert stock == 0 < eager < traced
    assert "patch(model)" in (tmp_path / "plot.svg").read_text()


def test_the_coverage_script_tells_a_covered_class_from_one_with_a_site_left(run_script):
    printed = run_script(
        "benchmarks/patch_coverage.py", "--classes", "DiTTransformer2DModel", "LatteTransformer3DModel"
    )
    assert re.search(r"DiTTransformer2DModel +covered", printed)
    assert re.search(r"LatteTransformer3DModel +partly +\d+ +1 modulations", printed)


@pytest.mark.slow
def test_the_benchmarks_of_host_time_and_of_tracing_run(run_script, monkeypatch):
    threads = torch.get_num_threads()
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    assert len(re.findall(r"\(\S+ to \S+\)", run_script("benchmarks/patched_step.py", "--rounds=1"))) == 4
    assert re.search(r"Qwen3 +\d+ +0 ", run_script("benchmarks/patch_tracing.py", "--models=Qwen3"))
    torch.set_num_threads(threads)
