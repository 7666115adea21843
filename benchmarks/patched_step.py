"""The host's time for a whole step of tiny models, and for generating a token, patched against stock.

The tensors are so small that the kernels take next to nothing. Run `normkit build` first.
"""

import argparse
import copy
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import normkit  # isort: skip (first, so that torch starts where torch_npu is installed and CANN is not)

if "ASCEND_HOME_PATH" not in os.environ:
    sys.modules.setdefault("torch_npu", None)  # diffusers would import it, and that needs CANN.

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from torch import Tensor, nn, randn
from transformers import Qwen3Config, Qwen3ForCausalLM

from normkit import native
from normkit.tools.benchmark.timing import paired_ratio, sample_interleaved
from normkit.tools.cli.common import print_table

SIZES = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4, "num_layers": 2}
NEW_TOKENS = 16


def conditions(batch: int) -> dict[str, Any]:
    return {"timestep": torch.ones(batch), "encoder_hidden_states": randn(batch, 5, 8)}


def flux() -> nn.Module:
    widths = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}
    return FluxTransformer2DModel(**SIZES, **widths, num_single_layers=2)


def flux_inputs(batch: int, tokens: int) -> dict[str, Any]:
    inputs = {"hidden_states": randn(batch, tokens, 4), "pooled_projections": randn(batch, 8)}
    return inputs | {"img_ids": randn(tokens, 3), "txt_ids": randn(5, 3)} | conditions(batch)


def wan() -> nn.Module:
    widths = {"text_dim": 8, "freq_dim": 8, "ffn_dim": 32, "out_channels": 4, "rope_max_seq_len": 64}
    return WanTransformer3DModel(**SIZES, **widths)


def wan_inputs(batch: int, tokens: int) -> dict[str, Any]:
    return {"hidden_states": randn(batch, 4, tokens // 3, 4, 4)} | conditions(batch)


def qwen3() -> nn.Module:
    widths = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "head_dim": 16}
    return Qwen3ForCausalLM(
        Qwen3Config(**widths, num_hidden_layers=4, num_attention_heads=2, num_key_value_heads=1)
    )


def qwen3_inputs(batch: int, tokens: int) -> dict[str, Any]:
    return dict.fromkeys(("input_ids", "labels"), torch.randint(64, (batch, tokens)))


MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[int, int], dict[str, Any]]]] = {
    "Flux": (flux, flux_inputs),
    "Wan": (wan, wan_inputs),
    "Qwen3": (qwen3, qwen3_inputs),
}


def step(model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    output: Tensor = model(**inputs)[0]
    output.sum().backward()
    model.zero_grad()
    return output


def generate(model: Any, inputs: dict[str, Any]) -> Tensor:
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), NEW_TOKENS)
    tokens: Tensor = model.generate(inputs["input_ids"], do_sample=False, **lengths)
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=101)
    rounds, rows = parser.parse_args().rounds, []
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name, run in [*((name, step) for name in MODELS), ("Qwen3", generate)]:
        stock, inputs = MODELS[name][0]().train(run is step), MODELS[name][1](2, 6)
        normkit.patch(model := copy.deepcopy(stock), strict=True)
        runs, start = (
            {"stock": partial(run, stock, inputs), "patched": partial(run, model, inputs)},
            time.process_time(),
        )
        torch.testing.assert_close(runs["patched"](), runs["stock"](), rtol=1e-4, atol=1e-4)
        first = time.process_time() - start
        times = sample_interleaved(runs, rounds, lambda: None)
        ratio = "{:.2f} ({:.2f} to {:.2f})".format(*paired_ratio(times["patched"], times["stock"]))
        what = "step" if run is step else f"{NEW_TOKENS} new tokens"
        rows.append([name, what, f"{statistics.median(times['stock']) * 1e3:.1f}", ratio, f"{first:.1f}"])
    print(f"native call path: {native.status('cpu') or 'in use'}")
    print_table(["model", "run", "stock ms", "time ratio (95% interval)", "first run, CPU s"], rows)


if __name__ == "__main__":
    main()
