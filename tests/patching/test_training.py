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
@pytest.mark.long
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
        assert report is None or (len(report.fused) == 152 and not report.skipped), report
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
    monkeypatch.syspath_prepend(ROOT / "benchmarks")

    def run(path, *arguments):
        monkeypatch.setitem(sys.modules, "torch_npu", None)
        monkeypatch.setattr(sys, "argv", [path, *arguments])
        runpy.run_path(str(ROOT / path), run_name="__main__")
        return capsys.readouterr().out

    # With tensors this small, a second thread only waits for a core that another test has.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


@pytest.mark.slow
def test_the_lora_example_learns(run_script):
    printed = run_script("examples/lora_finetune.py", "--steps=20")
    assert "normkit: 45 sites fused, 0 skipped" in printed
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.slow
def test_the_traffic_benchmark_runs_and_each_form_moves_fewer_bytes(run_script, tmp_path):
    options = "--blocks", "Qwen3", "--tokens=64", f"--plot={tmp_path / 'plot.svg'}"
    printed = run_script("benchmarks/diffusers_blocks.py", *options)
    stock, by_hand, norms_only, traced = map(int, re.search(r"MB moved(.*)", printed)[1].split())
    assert stock > norms_only > by_hand > traced
    assert "patch(model)" in (tmp_path / "plot.svg").read_text()


def test_the_coverage_script_tells_a_covered_class_from_one_with_a_site_left(run_script):
    printed = run_script(
        "benchmarks/patch_coverage.py", "--classes", "T5FilmDecoder", "DiTTransformer2DModel"
    )
    assert re.search(r"T5FilmDecoder +covered", printed)
    assert re.search(r"DiTTransformer2DModel +partly +\d+ +1 modulations", printed)


@pytest.mark.long
def test_the_coverage_script_sees_the_gates_and_rotations_of_a_language_model(run_script, monkeypatch):
    printed = run_script("benchmarks/patch_coverage.py", "--families", "glm4", "qwen3_moe")
    assert "2 built, 2 covered" in printed
    monkeypatch.setenv("NORMKIT_DISABLE", "gate,rotary")
    printed = run_script("benchmarks/patch_coverage.py", "--families", "glm4")
    assert re.search(r"glm4 +partly +\d+ +4 products with a rotary table; 1 gates", printed)


@pytest.mark.slow
def test_the_named_language_models_are_covered_and_a_whole_step_is_modelled(run_script):
    families = "qwen3_5_text", "qwen3_vl", "deepseek_v3", "gemma3_text"
    assert "4 built, 4 covered" in run_script("benchmarks/patch_coverage.py", "--families", *families)
    printed = run_script("benchmarks/whole_step.py", "--models", "Wan + LoRA")
    stock, by_hand, traced = map(float, re.search(r"modelled s(.*)", printed)[1].split()[:3])
    assert stock > by_hand > traced
    assert re.search(r"Qwen3, norm and rotary +15.2% +1\d", run_script("benchmarks/step_model_error.py"))


@pytest.mark.slow
def test_the_benchmarks_of_host_time_and_of_tracing_run(run_script):
    assert len(re.findall(r"\(\S+ to \S+\)", run_script("benchmarks/patched_step.py", "--rounds=1"))) == 4
    assert re.search(r"Qwen3 +\d+ +0 ", run_script("benchmarks/patch_tracing.py", "--models=Qwen3"))
