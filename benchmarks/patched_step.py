"""The host's time for a whole step of a tiny Flux and a tiny Wan, patched against stock.

The tensors are so small that the kernels take next to nothing. Run `normkit build` first.
"""

import argparse
import copy
import os
import statistics
import sys
import time
from functools import partial
from typing import Any

import normkit  # isort: skip (first, so that torch starts where torch_npu is installed and CANN is not)

if "ASCEND_HOME_PATH" not in os.environ:
    sys.modules.setdefault("torch_npu", None)  # diffusers would import it, and that needs CANN.

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from torch import Tensor, nn, randn

from normkit import native
from normkit.tools.benchmark.timing import paired_ratio, sample_interleaved
from normkit.tools.cli.common import print_table

SIZES = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4, "num_layers": 2}


def flux() -> tuple[nn.Module, dict[str, Any]]:
    widths = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}
    inputs = {"hidden_states": randn(2, 6, 4), "pooled_projections": randn(2, 8)}
    positions = {"img_ids": randn(6, 3), "txt_ids": randn(5, 3)}
    return FluxTransformer2DModel(**SIZES, **widths, num_single_layers=2), inputs | positions


def wan() -> tuple[nn.Module, dict[str, Any]]:
    widths = {"text_dim": 8, "freq_dim": 8, "ffn_dim": 32, "out_channels": 4, "rope_max_seq_len": 8}
    return WanTransformer3DModel(**SIZES, **widths), {"hidden_states": randn(2, 4, 2, 4, 4)}


def step(model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    output: Tensor = model(**inputs).sample
    output.sum().backward()
    model.zero_grad()
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=101)
    rounds, rows = parser.parse_args().rounds, []
    torch.set_num_threads(1)
    for name, build in {"Flux": flux, "Wan": wan}.items():
        stock, inputs = build()
        inputs |= {"timestep": torch.ones(2), "encoder_hidden_states": randn(2, 5, 8)}
        steps, first = {"stock": partial(step, stock, inputs)}, {}
        for form, trace in {"patch(model)": False, "trace=True": True}.items():
            model = copy.deepcopy(stock)
            normkit.patch(model, strict=True, trace=trace)
            steps[form], start = partial(step, model, inputs), time.process_time()
            torch.testing.assert_close(steps[form](), steps["stock"](), rtol=1e-4, atol=1e-4)
            first[form] = time.process_time() - start
        times = sample_interleaved(steps, rounds, lambda: None)
        for form, seconds in first.items():
            ratio = "{:.2f} ({:.2f} to {:.2f})".format(*paired_ratio(times[form], times["stock"]))
            rows.append(
                [name, form, f"{statistics.median(times['stock']) * 1e3:.1f}", ratio, f"{seconds:.1f}"]
            )
    print(f"native call path: {native.status('cpu') or 'in use'}")
    print_table(["model", "form", "stock ms", "time ratio (95% interval)", "first step, CPU s"], rows)


if __name__ == "__main__":
    main()
