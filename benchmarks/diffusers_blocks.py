"""Memory traffic, launches and kept bytes of full-width blocks: stock, swapped by hand, and patched.

A step is a forward and a backward in bfloat16. Every parameter is trained, or else peft's float32 adapters of
rank 16 on every linear layer, under autocast. Each operator but the matrix products and attention counts as
one launch, which reads its operands and writes its results once. Views are free, and no cache is assumed. The
counts need no values, so no kernel runs for them. Before they are taken, the results of a narrow block of the
same class are compared with the stock ones.

"by hand" stands in for the torch_npu operators that trainers swap in: npu_rms_norm everywhere, npu_rotary_mul
in Qwen3 and (in float32) in Wan, and cat with npu_swiglu in Qwen3.

--step also models the time of a whole checkpointed step of Qwen3 8B with LoRA, on 8,192 tokens. Products run
at 300 TFLOPS, attention at 150, and nothing faster than 1.5 TB/s allows. Each launch adds 6 us.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any
from unittest import mock

import normkit  # isort: skip (first, so that torch starts where torch_npu is installed and CANN is not)

if "ASCEND_HOME_PATH" not in os.environ:
    sys.modules.setdefault("torch_npu", None)  # diffusers would import it, and that needs CANN.

import peft
import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.models.qwen3 import modeling_qwen3

from normkit.tools.cli.common import print_table, show_progress

HEAD = 128
FORMS = {"stock": "#d55e00", "by hand": "#e69f00", "trace=False": "#56b4e9", "patch(model)": "#0072b2"}
"""Each with its colour in the plot."""
LORA = " + LoRA"
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_NOT_COUNTED = ("empty", "empty_like", "empty_strided")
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


def qwen3_config(heads: int, **more: Any) -> Any:
    width = heads * HEAD
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_key_value_heads": max(heads // 4, 1)}
    return modeling_qwen3.Qwen3Config(
        **sizes, num_attention_heads=heads, head_dim=HEAD, attn_implementation="sdpa", **more
    )


def qwen3(heads: int, tokens: int, make: Make) -> Built:
    block = modeling_qwen3.Qwen3DecoderLayer(qwen3_config(heads), 0).bfloat16()
    tables = tuple(make(1, tokens, HEAD, dtype=torch.bfloat16) for _ in range(2))
    options = {"position_embeddings": tables, "attention_mask": None}
    return block, [activation(make, 1, tokens, heads * HEAD)], options


def add_lora(model: nn.Module) -> None:
    layers = [name for name, part in model.named_modules() if type(part) is nn.Linear and name != "lm_head"]
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=16, lora_alpha=32, target_modules=layers, init_lora_weights=False), model
    )
    # As get_peft_model leaves them.
    for name, part in model.named_modules():
        if name.endswith(("lora_A", "lora_B")):
            part.float()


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
    kept: int = 0
    seconds: float = 0.0


class Counting(TorchDispatchMode):
    """Gives each operator's results their shapes, in memory that is never touched."""

    counts: Counts | None = None
    """None while nothing is counted, as inside a stand-in."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        given = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        # A model branches on the values of its positions.
        is_index = name == "arange" or (given and not any(tensor.is_floating_point() for tensor in given))
        if func.is_view or name in ("_unsafe_view", "detach", "_local_scalar_dense") or is_index:
            return func(*args, **kwargs)
        if name.endswith("_"):
            results = args[0]
        else:
            meta = {"device": "meta"} if "device" in kwargs else {}
            on_meta = tree_map_only(Tensor, lambda tensor: like(tensor, "meta"), (args, kwargs | meta))
            results = tree_map_only(
                Tensor, lambda tensor: like(tensor, "cpu"), func(*on_meta[0], **on_meta[1])
            )
        read = [] if name in _READ_NOTHING else args[1:] if name == "copy_" else (args, kwargs)
        tensors = [leaf for leaf in tree_leaves((read, results)) if isinstance(leaf, Tensor)]
        if name in _PRODUCTS:
            launch(tensors, 2 * results.numel() * args[-1].shape[-2] / 300e12)
        elif "attention" in name:
            query, key = given[1:3] if "backward" in name else given[:2]
            share = (2.5 if "backward" in name else 1) / (2 if any(flag is True for flag in args) else 1)
            launch(tensors, share * 4 * query.numel() * key.shape[-2] / 150e12)
        elif name not in _NOT_COUNTED:
            launch(tensors)
            # CANN copies an operand of normkit's whose rows are not dense. The tables may have a stride of 2.
            for tensor in tensors if func.namespace == "normkit" else ():
                if tensor.numel() > 1 and tensor.stride(-1) > 2:
                    launch([tensor, tensor])
        return results


def launch(tensors: list[Tensor], arithmetic_seconds: float = 0.0) -> None:
    if (counts := Counting.counts) is not None:
        moved = sum(map(distinct_bytes, tensors))
        counts.seconds += max(moved / 1.5e12, arithmetic_seconds) + 6e-6
        if not arithmetic_seconds:
            counts.moved += moved
            counts.launches += 1


def like(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


class OneKernel(torch.autograd.Function):
    """A formula, counted as one operator of torch_npu. It keeps its inputs, and its result is dense."""

    @staticmethod
    def forward(ctx: Any, formula: Make, *inputs: Tensor) -> Tensor:
        with mock.patch.object(Counting, "counts", None):
            result = formula(*inputs).to(inputs[0].dtype).contiguous()
        ctx.formula = formula
        ctx.save_for_backward(*inputs)
        launch([*inputs, result])
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with mock.patch.object(Counting, "counts", None), torch.enable_grad():
            result = ctx.formula(*inputs).to(grad.dtype)
            grads = [tensor.contiguous() for tensor in torch.autograd.grad(result, inputs, grad)]
        needed = [
            tensor if needs else None for tensor, needs in zip(grads, ctx.needs_input_grad[1:], strict=True)
        ]
        # A rotation keeps x, but we take it that only the tables' gradients would read it.
        read = inputs[1:] if len(inputs) == 3 else inputs
        launch([grad, *read, *(tensor for tensor in needed if tensor is not None)])
        return None, *needed


def swapped_norm(norm: Any, x: Tensor) -> Tensor:
    eps = getattr(norm, "eps", None) or norm.variance_epsilon
    return OneKernel.apply(lambda x, weight: F.rms_norm(x, weight.shape, weight, eps), x, norm.weight)


def swapped_mlp(mlp: Any, x: Tensor) -> Tensor:
    both = torch.cat([mlp.gate_proj(x), mlp.up_proj(x)], -1)
    return mlp.down_proj(
        OneKernel.apply(lambda both: F.silu(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1], both)
    )


def swapped_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return x * cos + modeling_qwen3.rotate_half(x) * sin

    return [OneKernel.apply(rotated, x, cos[:, None], sin[:, None]) for x in (query, key)]


def swapped_wan_attention(attention: Any, x: Tensor, _: None, __: None, tables: Any) -> Tensor:
    """diffusers writes Wan's rotation inside the attention, so all of that must be replaced."""

    def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b, cos, sin = x[..., ::2], x[..., 1::2], cos[..., ::2], sin[..., 1::2]
        return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)

    rows = attention.norm_q(attention.to_q(x)), attention.norm_k(attention.to_k(x)), attention.to_v(x)
    query, key, value = (tensor.unflatten(-1, (-1, HEAD)) for tensor in rows)
    query, key = (OneKernel.apply(rotated, t.float(), *tables).to(t.dtype) for t in (query, key))
    heads = F.scaled_dot_product_attention(*(tensor.transpose(1, 2) for tensor in (query, key, value)))
    return attention.to_out[0](heads.transpose(1, 2).flatten(2))


@contextmanager
def in_form(model: nn.Module, form: str) -> Iterator[None]:
    with ExitStack() as stack:
        if form == "by hand":
            stack.enter_context(mock.patch.object(modeling_qwen3, "apply_rotary_pos_emb", swapped_rotary))
            swaps = {
                nn.RMSNorm: swapped_norm,
                modeling_qwen3.Qwen3RMSNorm: swapped_norm,
                modeling_qwen3.Qwen3MLP: swapped_mlp,
            }
            for name, part in model.named_modules():
                if swap := swapped_wan_attention if name == "attn1" else swaps.get(type(part)):
                    stack.enter_context(mock.patch.object(part, "forward", partial(swap, part)))
        elif form != "stock":
            normkit.patch(model, trace=form != "trace=False", strict=True)
            stack.callback(normkit.unpatch, model)
        yield


def build(name: str, heads: int, tokens: int, make: Make) -> Built:
    block, *inputs = BLOCKS[name.removesuffix(LORA)][0](heads, tokens, make)
    if name.endswith(LORA):
        add_lora(block)
    return block, *inputs


def step(block: nn.Module, args: list[Any], options: dict[str, Any], make: Make) -> list[Tensor]:
    with torch.autocast("cpu", enabled=hasattr(block, "peft_config")):
        outputs = tree_leaves(block(*args, **options))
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
    heads = BLOCKS[name.removesuffix(LORA)][1]
    with torch.device("meta"):
        block, args, options = build(name, heads, tokens, partial(torch.empty, device="cpu"))
    counts, kept = Counts(), {}
    weights = {
        parameter.untyped_storage().data_ptr() for parameter in block.to_empty(device="cpu").parameters()
    }

    def keep(tensor: Tensor) -> Tensor:
        if Counting.counts is not None:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with in_form(block, form), hooks, mock.patch.object(Counting, "counts", counts), Counting():
        step(block, args, options, torch.empty)
    counts.kept = sum(memory.nbytes() for address, memory in kept.items() if address not in weights)
    return counts


def model_whole_step(form: str) -> float:
    """Its seconds, with the head and the loss. The second layer stands for all but the first of the 36."""
    seconds, tokens = [], torch.zeros(1, 8192, dtype=torch.long)
    for layers in (1, 2):
        with torch.device("meta"):
            model = modeling_qwen3.Qwen3ForCausalLM(qwen3_config(32, num_hidden_layers=layers)).bfloat16()
            add_lora(model)
        model.to_empty(device="cpu").activation_checkpointing_enable()
        with in_form(model, form), mock.patch.object(Counting, "counts", counts := Counts()), Counting():
            with torch.autocast("cpu"):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
        seconds.append(counts.seconds)
    return seconds[0] + 35 * (seconds[1] - seconds[0])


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
    parser.add_argument("--step", action="store_true", help="also model a whole step")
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
    if args.step:
        rows.append(["Qwen3 8B" + LORA, "modelled s", *(f"{model_whole_step(form):.2f}" for form in FORMS)])
    show_progress("")
    print_table(["block", "figure", *FORMS], rows)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
