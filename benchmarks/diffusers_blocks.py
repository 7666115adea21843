"""One Flux block and one Wan block at full width, patched against stock: step time and saved bytes.

A step is a forward and a backward with every parameter trained. Results are compared before timing.

Attention and the linear layers are the same code on both sides, and on a CPU they take so much of a step
that their noise hides the rest. So each block is also run hollow: with those layers handing their input on.
"""

import argparse
import copy
import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import normkit  # isort: skip (first, so that torch starts where torch_npu is installed and CANN is not)

if "ASCEND_HOME_PATH" not in os.environ:
    sys.modules.setdefault("torch_npu", None)  # diffusers would import it, and that needs CANN.

import torch
from diffusers.models.transformers.transformer_flux import FluxTransformerBlock
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn

from normkit.benchmark.memory import saved_bytes
from normkit.benchmark.timing import keep_freed_memory, paired_ratio, sample_interleaved
from normkit.cli.common import print_table, show_progress
from normkit.cli.info import describe_machine

HEAD_WIDTH = 128
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Block:
    module: nn.Module
    inputs: list[Tensor]
    forward: Callable[[nn.Module], tuple[Tensor, ...]]


class StandIn(nn.Module):
    def __init__(self, function: Callable[..., object] = lambda x, *_: x) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.function(*args, **kwargs)


def random_inputs(tokens: int, width: int, time_shape: tuple[int, ...], dtype: torch.dtype) -> list[Tensor]:
    """The image, the text and the embedding of the timestep."""
    shapes = (1, tokens, width), (1, tokens // 8, width), time_shape
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def flux_block(heads: int, tokens: int, dtype: torch.dtype, hollow: bool) -> Block:
    width = heads * HEAD_WIDTH
    module = FluxTransformerBlock(width, heads, HEAD_WIDTH)
    if hollow:
        module.attn = StandIn(
            lambda hidden_states, encoder_hidden_states, **_: (hidden_states, encoder_hidden_states)
        )
        module.ff = module.ff_context = StandIn()
        module.norm1.linear = module.norm1_context.linear = StandIn(lambda time: time.repeat(1, 6))
    inputs = random_inputs(tokens, width, (1, width), dtype)
    return Block(module.to(dtype), inputs, lambda block: block(*inputs))


def wan_block(heads: int, tokens: int, dtype: torch.dtype, hollow: bool) -> Block:
    width = heads * HEAD_WIDTH
    module = WanTransformerBlock(width, width * 27 // 10, heads, cross_attn_norm=True)
    if hollow:
        module.attn1 = module.attn2 = module.ffn = StandIn()
    for part in (module.attn1, module.attn2, module.ffn):  # from_pretrained keeps the rest in float32.
        part.to(dtype)
    inputs = random_inputs(tokens, width, (1, 6, width), dtype)
    return Block(module, inputs, lambda block: (block(*inputs, None),))


MODELS = {"Flux.1": (flux_block, 24), "Wan 14B": (wan_block, 40)}


def compare(block: Block, rounds: int, device: torch.device, forward_only: bool) -> list[str]:
    stock, parameters = block.module, list(block.module.parameters())
    # The two share their weights, which take more than a gigabyte.
    patched = copy.deepcopy(stock, {id(parameter): parameter for parameter in parameters})
    normkit.patch(patched, strict=True)

    def step(module: nn.Module) -> list[Tensor]:
        outputs = block.forward(module)
        results = [output.detach() for output in outputs]
        if forward_only:
            return results
        grads = torch.autograd.grad(outputs, [*block.inputs, *parameters], results, allow_unused=True)
        return [*results, *(grad for grad in grads[: len(block.inputs)] if grad is not None)]

    tolerance = 1e-5 + 2 * torch.finfo(block.inputs[0].dtype).eps
    for ours, theirs in zip(step(patched), step(stock), strict=True):
        error = float((ours - theirs).double().norm() / theirs.double().norm())
        if not error <= tolerance:
            sys.exit(f"the patched block differs from the stock one by {error:.2g}")

    weights = sum(parameter.nbytes for parameter in parameters if parameter.dim() == 2)
    kept = [(saved_bytes(partial(block.forward, module)) - weights) / 2**20 for module in (stock, patched)]
    saved = f"{kept[0]:.1f} -> {kept[1]:.1f} ({kept[1] / kept[0]:.2f}x)"
    if forward_only:
        return ["-", "-", saved]
    steps = {"stock": partial(step, stock), "patched": partial(step, patched)}
    before, after = sample_interleaved(steps, rounds, torch.get_device_module(device).synchronize).values()
    return [
        f"{statistics.median(before) * 1e3:.1f} -> {statistics.median(after) * 1e3:.1f}",
        "{:.3f} ({:.3f} to {:.3f})".format(*paired_ratio(after, before)),
        saved,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu", help="cpu or npu")
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=list(DTYPES))
    parser.add_argument(
        "--tokens", type=int, default=512, help="image tokens; the text has an eighth as many"
    )
    parser.add_argument(
        "--hollow-tokens",
        type=int,
        nargs="+",
        default=[128, 512, 4096],
        help="the same, for the hollow blocks",
    )
    parser.add_argument("--heads", type=int, help="instead of Flux's 24 and Wan's 40, each 128 wide")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    if min(args.tokens, *args.hollow_tokens) < 8 or args.rounds < 1:
        parser.error("--tokens and --hollow-tokens must be at least 8, and --rounds at least 1")

    keep_freed_memory()
    torch.manual_seed(0)
    device, rows = torch.device(args.device), []
    sizes = [("whole", args.tokens), *(("hollow", tokens) for tokens in args.hollow_tokens)]
    for (name, (build, full_heads)), (form, tokens), dtype in product(MODELS.items(), sizes, args.dtype):
        show_progress(f"{name} {form} {tokens} {dtype}")
        heads = args.heads or full_heads
        with device:
            block = build(heads, tokens, DTYPES[dtype], form == "hollow")
        # On a CPU without instructions for bfloat16, the backward of its matrix products takes minutes.
        forward_only = (device.type, form, dtype) == ("cpu", "whole", "bf16")
        figures = compare(block, args.rounds, device, forward_only)
        rows.append([name, form, f"{tokens}x{heads * HEAD_WIDTH}", dtype, *figures])
        del block
    show_progress("")
    machine = describe_machine()
    print(f"{machine['npu'] if device.type == 'npu' else machine['cpu']}, {machine['threads']} threads")
    print("stock -> patched")
    print_table(["block", "form", "x", "dtype", "step ms", "time ratio (95% interval)", "MiB saved"], rows)


if __name__ == "__main__":
    main()
