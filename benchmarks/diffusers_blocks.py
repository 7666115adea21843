"""Memory traffic, launches and kept bytes of full-width blocks: stock, swapped by hand, and patched.

A step is a forward and a backward in bfloat16. Every parameter is trained, or else peft's float32 adapters of
rank 16 on every linear layer, under autocast. The counts are those of normkit.compare on the meta device,
without the matrix products and attention. Before they are taken, the results of a narrow block of the same
class are compared with the stock ones.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from forms import HEAD, LORA, add_lora, in_form, qwen3_config  # isort: skip (it starts torch)

import torch
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn
from transformers.models.qwen3 import modeling_qwen3

from normkit.tools.cli.common import print_table, show_progress
from normkit.tools.compare import modelled_costs
from normkit.tools.compare.dispatcher import tensors_in

FORMS = {"stock": "#d55e00", "by hand": "#e69f00", "trace=False": "#56b4e9", "patch(model)": "#0072b2"}
"""Each with its colour in the plot."""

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
    block = modeling_qwen3.Qwen3DecoderLayer(qwen3_config(heads), 0).bfloat16()
    tables = tuple(make(1, tokens, HEAD, dtype=torch.bfloat16) for _ in range(2))
    options = {"position_embeddings": tables, "attention_mask": None}
    return block, [activation(make, 1, tokens, heads * HEAD)], options


# With the heads of Flux.1, Wan 14B and Qwen3 8B.
BLOCKS = {
    "Flux dual": (flux(FluxTransformerBlock), 24),
    "Flux single": (flux(FluxSingleTransformerBlock), 24),
    "Wan": (wan, 40),
    "Qwen3": (qwen3, 32),
}


class Counts(NamedTuple):
    moved: int
    launches: int
    kept: int


def build(name: str, heads: int, tokens: int, make: Make) -> Built:
    block, *inputs = BLOCKS[name.removesuffix(LORA)][0](heads, tokens, make)
    if name.endswith(LORA):
        add_lora(block)
    return block, *inputs


def step(block: nn.Module, args: list[Any], options: dict[str, Any], make: Make) -> list[Tensor]:
    with torch.autocast("cpu", enabled=hasattr(block, "peft_config")):
        outputs = tensors_in(block(*args, **options))
    torch.manual_seed(0)
    incoming = [make(output.shape, dtype=output.dtype) for output in outputs]
    inputs = [given for given in args if isinstance(given, Tensor)]
    trained = [parameter for parameter in block.parameters() if parameter.requires_grad]
    grads = torch.autograd.grad(outputs, [*inputs, *trained], incoming)
    return [*outputs, *grads[: len(inputs)]]


def check(name: str) -> None:
    torch.manual_seed(0)
    block, *inputs = build(name, 1, 16, torch.randn)
    expected = step(block, *inputs, torch.randn)
    for form in FORMS:
        with in_form(block, form):
            results = step(block, *inputs, torch.randn)
        for ours, stock in zip(results, expected, strict=True):
            error = float((ours - stock).detach().double().norm() / stock.detach().double().norm())
            if not error <= 4 * torch.finfo(torch.bfloat16).eps:
                sys.exit(f"{name} with {form} differs from the stock block by {error:.2g}")


def count(name: str, tokens: int, form: str) -> Counts:
    with torch.device("meta"):
        block, *inputs = build(name, BLOCKS[name.removesuffix(LORA)][1], tokens, torch.empty)
    kept = {}

    def counted_step(block: nn.Module) -> Tensor:
        kept.clear()  # The step runs more than once.

        def keep(tensor: Tensor) -> Tensor:
            kept[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            step(block, *inputs, next(block.parameters()).new_empty)
        for parameter in block.parameters():
            kept.pop(parameter.untyped_storage(), None)
        return torch.tensor(0.0)

    with in_form(block, form):
        glue = [
            launch for launch in modelled_costs(block, counted_step).each_launch if launch.kind == "other"
        ]
    return Counts(sum(launch.bytes_moved for launch in glue), len(glue), sum(kept.values()))


def plot(results: dict[str, dict[str, Counts]], path: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "normkit", "font.size": 9}):
        figure = Figure(figsize=(10, 3.2), layout="constrained")
        axes = figure.subplots()
        for place, (form, colour) in enumerate(FORMS.items()):
            places = [column + 0.22 * (place - 1.5) for column in range(len(results))]
            heights = [counts[form].moved / 1e9 for counts in results.values()]
            axes.bar_label(axes.bar(places, heights, 0.21, label=form, color=colour), fmt="%.1f", fontsize=7)
        axes.set_xticks(range(len(results)), [name.replace(LORA, "\n" + LORA) for name in results])
        axes.set(
            ylabel="GB, counted",
            title="Bytes moved outside matrix products and attention, in one block's step",
        )
        axes.margins(y=0.1)
        axes.legend(frameon=False)
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [name + adapters for adapters in ("", LORA) for name in BLOCKS]
    parser.add_argument("--blocks", choices=names, nargs="*", default=names)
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
        results[name] = {form: count(name, args.tokens, form) for form in FORMS}
        for figure, field, unit in (
            ("MB moved", "moved", 1e6),
            ("launches", "launches", 1),
            ("MB kept", "kept", 1e6),
        ):
            rows.append(
                [name, figure, *(f"{getattr(counts, field) / unit:.0f}" for counts in results[name].values())]
            )
    show_progress("")
    print_table(["block", "figure", *FORMS], rows)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
