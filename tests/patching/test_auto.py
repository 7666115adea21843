"""normkit.auto, each time in a process of its own, since it cannot be switched off again."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import trainers

SCRIPT = Path(__file__).with_name("auto_script.py")
AUTO = "-m", "normkit.auto"


def run(*arguments, **settings):
    settings = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "GLOO_SOCKET_IFNAME": "lo"} | settings
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=settings, timeout=600, check=False)


def results(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(found) for found in re.findall(r"result (\[.*?(?:true|false)\])", done.stdout)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformers_trainer", "sft", "dpo"])
def test_an_unchanged_script_follows_the_stock_loss_and_logs_one_report(name, tmp_path):
    if name != "transformers_trainer":
        pytest.importorskip("trl")
    done = run(*AUTO, SCRIPT, tmp_path, name)
    ((losses, is_patched),) = results(done)
    stock = getattr(trainers, name)(trainers.loaded_model(tmp_path / "0"), tmp_path)
    torch.testing.assert_close(
        torch.tensor(losses), stock, rtol=0.01 if name != "transformers_trainer" else 1e-4, atol=0
    )
    assert is_patched
    assert len(re.findall(r"Qwen3ForCausalLM, normkit: 1\d sites fused, 0 skipped\n", done.stderr)) == 1, (
        done.stderr
    )


@pytest.mark.slow
def test_under_torchrun_only_the_first_rank_logs(tmp_path):
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", *on_loopback]
    done = run(*torchrun, *AUTO, SCRIPT, tmp_path, "transformers_trainer")
    assert [is_patched for _, is_patched in results(done)] == [True, True]
    assert done.stderr.count("sites fused") == 1


LOADING = """
import sys
sys.modules["torch_npu"] = None
import diffusers, torch, transformers
from diffusers import DiTTransformer2DModel as DiT
from transformers import AutoModelForCausalLM as Auto
sizes = dict(num_layers=1, num_attention_heads=1, attention_head_dim=8)
config = transformers.Qwen3Config(num_hidden_layers=1, hidden_size=8, intermediate_size=8, vocab_size=8)
folder = sys.argv[1]
DiT(**sizes).save_pretrained(folder + "/dit")
transformers.Qwen3ForCausalLM(config).save_pretrained(folder + "/qwen")
import normkit
unasked = DiT.from_pretrained(folder + "/dit")
import normkit.auto
diffusers.DDPMScheduler.from_config({})
models = [
    DiT.from_pretrained(folder + "/dit"),
    DiT.from_config(sizes),
    Auto.from_pretrained(folder + "/qwen", output_loading_info=True)[0],
    Auto.from_config(config),
]
print([any("forward" in vars(part) for part in model.modules()) for model in (unasked, *models)])
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_on", [True, False], ids=["on", "NORMKIT_DISABLE"])
def test_each_way_of_loading_is_patched_once_and_only_on_request(is_on, tmp_path):
    done = run("-c", LOADING, tmp_path, NORMKIT_DISABLE="" if is_on else "1")
    assert done.stdout.splitlines()[-1] == str([False, *[is_on] * 4]), done.stderr
    assert done.stderr.count("sites fused") == 4 * is_on


def test_a_module_keeps_its_arguments_and_exit_code_and_no_library_is_imported_for_it(tmp_path):
    lines = (
        "import sys",
        "print(sys.argv[1:], {'transformers', 'diffusers'} & set(sys.modules))",
        "sys.exit(3)",
    )
    (tmp_path / "job.py").write_text("\n".join(lines))
    done = run(*AUTO, "-m", "job", "--lr", "1", PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert (done.returncode, done.stdout) == (3, "['--lr', '1'] set()\n")
    assert "has seen no model" in done.stderr
