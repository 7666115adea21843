"""One Flux block and one Wan block at full width, patched against stock: step time and saved bytes.

A step is a forward and a backward with every parameter trained. Results are compared before timing.
On a CPU bfloat16 runs forward only, for its bytes: without instructions for it, a backward takes minutes.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Callable
from functools import partial

import normkit  # isort: skip (first, so that torch starts where torch_npu is installed and CANN is not)

if "ASCEND_HOME_PATH" not in os.environ:
    sys.modules.setdefault("torch_npu", None)  # diffusers would import it, and that needs CANN.

import torch
from diffusers.models.transformers.transformer_flux import FluxTransformerBlock
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn

from normkit.benchmark.memory import saved_bytes
from normkit.benchmark.timing import keep_freed_memory, time_interleaved
from normkit.cli.common import print_table, show_progress
from normkit.cli.info import describe_machine

HEAD_WIDTH = 128
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
MATRIX_OPERATORS = ("mm", "attention")
Block = tuple[nn.Module, list[Tensor], Callable[[], Tensor]]


def flux_block(heads: int, tokens: int, dtype: torch.dtype) -> Block:
    width = heads * HEAD_WIDTH
    block = FluxTransformerBlock(width, heads, HEAD_WIDTH).to(dtype)
    shapes = (1, tokens, width), (1, tokens // 8, width), (1, width)
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    return block, inputs, lambda: torch.cat(block(*inputs), dim=1)


def wan_block(heads: int, tokens: int, dtype: torch.dtype) -> Block:
    width = heads * HEAD_WIDTH
    block = WanTransformerBlock(width, width * 27 // 10, heads, cross_attn_norm=True)
    for part in (block.attn1, block.attn2, block.ffn):  # from_pretrained keeps the rest in float32.
        part.to(dtype)
    shapes = (1, tokens, width), (1, tokens // 8, width), (1, 6, width)
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    return block, inputs, lambda: block(*inputs, None)


def millis_outside_matrices(step: Callable[[], object]) -> float:
    """The CPU time of a step's operators, less that of matrix products and attention."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile() as profile:
        step()
    others = (event for event in profile.key_averages() if not any(m in event.key for m in MATRIX_OPERATORS))
    return sum(event.self_cpu_time_total for event in others) / 1e3


def compare(block: Block, rounds: int, device: torch.device) -> list[str]:
    module, inputs, forward = block
    leaves = [*inputs, *module.parameters()]
    forward_only = device.type == "cpu" and inputs[0].dtype == torch.bfloat16

    def run(patched: bool) -> Tensor:
        # One block serves as both, since its weights take more than a gigabyte.
        if patched:
            normkit.patch(module, strict=True)
        else:
            normkit.unpatch(module)
        return forward()

    def step(patched: bool) -> list[Tensor]:
        output = run(patched)
        if forward_only:
            return [output]
        return [output, *torch.autograd.grad(output, leaves, output.detach())[: len(inputs)]]

    tolerance = 1e-5 + 2 * torch.finfo(inputs[0].dtype).eps
    for ours, stock in zip(step(True), step(False), strict=True):
        error = float((ours.detach() - stock.detach()).float().norm() / stock.detach().float().norm())
        if not error <= tolerance:
            sys.exit(f"the patched block differs from the stock one by {error:.2g}")

    weights = sum(parameter.nbytes for parameter in module.parameters() if parameter.dim() == 2)
    kept = [(saved_bytes(partial(run, patched)) - weights) / 2**20 for patched in (False, True)]
    if forward_only:
        return ["-", "-", "-", change(*kept)]
    steps = {"stock": partial(step, False), "patched": partial(step, True)}
    timings = list(time_interleaved(steps, rounds, torch.get_device_module(device).synchronize).values())
    spread = max(timing.spread for timing in timings)
    outside = "-"
    if device.type == "cpu":
        samples = [[millis_outside_matrices(each) for each in steps.values()] for _ in range(min(rounds, 3))]
        outside = change(*map(statistics.median, zip(*samples, strict=True)))
    return [change(*(timing.millis for timing in timings)), f"{spread:.0%}", outside, change(*kept)]


def change(stock: float, patched: float) -> str:
    return f"{stock:.1f} -> {patched:.1f} ({patched / stock:.2f}x)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu or npu")
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=list(DTYPES))
    parser.add_argument(
        "--tokens", type=int, default=128, help="image tokens; the text has an eighth as many"
    )
    parser.add_argument("--heads", type=int, help="instead of Flux's 24 and Wan's 40, each 128 wide")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.tokens < 8 or args.rounds < 1:
        parser.error("--tokens must be at least 8 and --rounds at least 1")

    keep_freed_memory()
    torch.manual_seed(0)
    device, rows = torch.device(args.device), []
    for name, build, full_heads in (("Flux.1", flux_block, 24), ("Wan 14B", wan_block, 40)):
        heads = args.heads or full_heads
        for dtype in args.dtype:
            show_progress(f"{name} {dtype}")
            with device:
                block = build(heads, args.tokens, DTYPES[dtype])
            rows.append(
                [name, f"{args.tokens}x{heads * HEAD_WIDTH}", dtype, *compare(block, args.rounds, device)]
            )
            del block
    show_progress("")
    machine = describe_machine()
    print(f"{machine['npu'] if device.type == 'npu' else machine['cpu']}, {machine['threads']} threads")
    print("stock -> patched")
    print_table(["block", "x", "dtype", "step ms", "spread", "ms outside matrices", "MiB saved"], rows)


if __name__ == "__main__":
    main()
