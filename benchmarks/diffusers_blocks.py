"""Memory traffic, launches and saved bytes of full-width blocks: stock, with trace=False, and patched.

A step is a forward and a backward in bfloat16, with every parameter trained. Each operator but the matrix
products and attention counts as one launch, which reads its operands and writes its results once. Views are
free, and no cache is assumed. The counts need no values, so no kernel runs for them. Before they are taken,
the results of a narrow block of the same class are compared with the stock ones.
"""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import normkit  # isort: skip (first, so that torch starts where torch_npu is installed and CANN is not)

if "ASCEND_HOME_PATH" not in os.environ:
    sys.modules.setdefault("torch_npu", None)  # diffusers would import it, and that needs CANN.

import torch
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from normkit.tools.cli.common import print_table, show_progress

HEAD = 128
FORMS = {"stock": None, "trace=False": False, "patch(model)": True}
_NOT_COUNTED = ("mm", "bmm", "addmm", "baddbmm", "empty", "empty_like", "empty_strided", "_unsafe_view")
_READ_NOTHING = ("zeros_like", "ones_like", "new_zeros", "new_empty_strided", "zero_", "fill_")

Make = Callable[..., Tensor]
Built = tuple[nn.Module, list[Any], dict[str, Any]]


def activation(make: Make, *shape: int) -> Tensor:
    return make(shape, dtype=torch.bfloat16).requires_grad_()


def flux(cls: type[nn.Module]) -> Callable[[int, int, Make], Built]:
    def build(heads: int, tokens: int, make: Make) -> Built:
        width, text = heads * HEAD, tokens // 8
        streams = [activation(make, 1, length, width) for length in (tokens, text)]
        tables = make(tokens + text, HEAD), make(tokens + text, HEAD)
        return cls(width, heads, HEAD).bfloat16(), [*streams, activation(make, 1, width), tables], {}

    return build


def wan(heads: int, tokens: int, make: Make) -> Built:
    width = heads * HEAD
    block = WanTransformerBlock(width, width * 27 // 10, heads, cross_attn_norm=True)
    for part in (block.attn1, block.attn2, block.ffn):  # from_pretrained keeps the rest in float32.
        part.bfloat16()
    streams = [activation(make, 1, length, width) for length in (tokens, tokens // 8, 6)]
    return block, [*streams, (make(1, tokens, 1, HEAD), make(1, tokens, 1, HEAD))], {}


def qwen3(heads: int, tokens: int, make: Make) -> Built:
    from transformers.models.qwen3.modeling_qwen3 import Qwen3Config, Qwen3DecoderLayer

    width = heads * HEAD
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_key_value_heads": max(heads // 4, 1)}
    config = Qwen3Config(**sizes, num_attention_heads=heads, head_dim=HEAD, attn_implementation="sdpa")
    tables = tuple(make(1, tokens, HEAD, dtype=torch.bfloat16) for _ in range(2))
    options = {"position_embeddings": tables, "attention_mask": None}
    return Qwen3DecoderLayer(config, 0).bfloat16(), [activation(make, 1, tokens, width)], options


# With the heads of Flux.1, Wan 14B and Qwen3 8B.
BLOCKS = {
    "Flux dual": (flux(FluxTransformerBlock), 24),
    "Flux single": (flux(FluxSingleTransformerBlock), 24),
    "Wan": (wan, 40),
    "Qwen3": (qwen3, 32),
}


def distinct_bytes(tensor: Tensor) -> int:
    return (
        prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        * tensor.itemsize
    )


@dataclass
class Counts:
    moved: int = 0
    launches: int = 0
    saved: int = 0


class Counting(TorchDispatchMode):
    """Gives each operator's results their shapes, in memory that is never touched."""

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.is_view or name in ("_unsafe_view", "detach"):
            return func(*args, **kwargs)
        if name.endswith("_"):
            results = args[0]
        else:
            meta = {"device": "meta"} if "device" in kwargs else {}
            on_meta = tree_map_only(Tensor, lambda tensor: like(tensor, "meta"), (args, kwargs | meta))
            results = tree_map_only(
                Tensor, lambda tensor: like(tensor, "cpu"), func(*on_meta[0], **on_meta[1])
            )
        if name not in _NOT_COUNTED and "attention" not in name:
            read = [] if name in _READ_NOTHING else args[1:] if name == "copy_" else (args, kwargs)
            tensors = [leaf for leaf in tree_leaves((read, results)) if isinstance(leaf, Tensor)]
            # CANN copies an operand of normkit's whose rows are not dense. The tables may have a stride of 2.
            copied = [
                t for t in tensors if func.namespace == "normkit" and t.numel() > 1 and t.stride(-1) > 2
            ]
            self.counts.moved += sum(map(distinct_bytes, tensors + 2 * copied))
            self.counts.launches += 1 + len(copied)
        return results


def like(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def step(block: nn.Module, args: list[Any], options: dict[str, Any], make: Make) -> list[Tensor]:
    outputs = tree_leaves(block(*args, **options))
    torch.manual_seed(0)
    incoming = [make(output.shape, dtype=output.dtype) for output in outputs]
    inputs = [given for given in args if isinstance(given, Tensor)]
    grads = torch.autograd.grad(outputs, [*inputs, *block.parameters()], incoming)
    return [*outputs, *grads[: len(inputs)]]


def in_form(block: nn.Module, trace: bool | None) -> None:
    if trace is not None:
        normkit.patch(block, trace=trace, strict=True)


def check(name: str) -> None:
    block, *inputs = BLOCKS[name][0](1, 16, torch.randn)
    expected = step(block, *inputs, torch.randn)
    for form, trace in FORMS.items():
        in_form(block, trace)
        for ours, stock in zip(step(block, *inputs, torch.randn), expected, strict=True):
            error = float((ours - stock).detach().double().norm() / stock.detach().double().norm())
            if not error <= 4 * torch.finfo(torch.bfloat16).eps:
                sys.exit(f"{name} with {form} differs from the stock block by {error:.2g}")


def count(name: str, tokens: int, trace: bool | None) -> Counts:
    build, heads = BLOCKS[name]
    with torch.device("meta"):
        block, args, options = build(
            heads, tokens, lambda *shape, **dtype: torch.empty(*shape, **dtype, device="cpu")
        )
    in_form(block.to_empty(device="cpu"), trace)
    counts, saved = Counts(), {}
    weights = {parameter.untyped_storage().data_ptr() for parameter in block.parameters()}

    def keep(tensor: Tensor) -> Tensor:
        memory = tensor.untyped_storage()
        saved[memory.data_ptr()] = memory
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), Counting(counts):
        step(block, args, options, torch.empty)
    counts.saved = sum(memory.nbytes() for address, memory in saved.items() if address not in weights)
    return counts


def plot(results: dict[str, dict[str, Counts]], path: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "normkit", "font.size": 9}):
        figure = Figure(figsize=(8, 3), layout="constrained")
        axes = figure.subplots()
        for place, (form, colour) in enumerate(zip(FORMS, ("#d55e00", "#56b4e9", "#0072b2"), strict=True)):
            places = [column + 0.28 * (place - 1) for column in range(len(results))]
            heights = [counts[form].moved / 1e9 for counts in results.values()]
            axes.bar_label(axes.bar(places, heights, 0.27, label=form, color=colour), fmt="%.1f")
        axes.set_xticks(range(len(results)), list(results))
        axes.set(
            ylabel="GB, counted",
            title="Bytes moved outside matrix products and attention, in one block's step",
        )
        axes.margins(y=0.1)
        axes.legend(frameon=False)
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--blocks", choices=BLOCKS, nargs="+", default=list(BLOCKS))
    parser.add_argument(
        "--tokens", type=int, default=4096, help="image tokens; the text has an eighth as many"
    )
    parser.add_argument("--plot", help="an SVG or PNG file to draw the traffic in")
    args = parser.parse_args()
    if args.tokens < 16:
        parser.error(f"--tokens must be at least 16, got {args.tokens}")

    results, rows = {}, []
    for name in args.blocks:
        show_progress(name)
        check(name)
        results[name] = {form: count(name, args.tokens, trace) for form, trace in FORMS.items()}
        for form, counts in results[name].items():
            removed = 1 - counts.moved / results[name]["stock"].moved
            figures = (
                f"{counts.moved / 1e6:.0f}",
                f"{removed:.0%}",
                str(counts.launches),
                f"{counts.saved / 1e6:.0f}",
            )
            rows.append([name, form, *figures])
    show_progress("")
    print_table(["block", "form", "MB moved", "removed", "launches", "MB saved"], rows)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
