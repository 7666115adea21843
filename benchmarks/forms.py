"""The forms in which the benchmarks count a model: stock, swapped by hand, and patched.

"by hand" stands in for the torch_npu operators that trainers swap in: npu_rms_norm everywhere, npu_rotary_mul
in Qwen and (in float32) in Wan, and cat with npu_swiglu in Qwen.
"""

import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import normkit  # isort: skip (first, so that torch starts where torch_npu is installed and CANN is not)

if "ASCEND_HOME_PATH" not in os.environ:
    sys.modules.setdefault("torch_npu", None)  # diffusers would import it, and that needs CANN.

import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.qwen2 import modeling_qwen2
from transformers.models.qwen3 import modeling_qwen3

from normkit.tools.compare.without_values import is_hollow

HEAD = 128
LORA = " + LoRA"
SWAPS = ("norm", "rotary", "swiglu")


def qwen3_config(heads: int, **more: Any) -> Any:
    width = heads * HEAD
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_key_value_heads": max(heads // 4, 1)}
    return modeling_qwen3.Qwen3Config(
        **sizes, num_attention_heads=heads, head_dim=HEAD, attn_implementation="sdpa", **more
    )


def add_lora(model: nn.Module) -> None:
    layers = [name for name, part in model.named_modules() if type(part) is nn.Linear and name != "lm_head"]
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=16, lora_alpha=32, target_modules=layers, init_lora_weights=False), model
    )
    # As get_peft_model leaves them.
    for name, part in model.named_modules():
        if name.endswith(("lora_A", "lora_B")):
            part.float()


@torch.library.custom_op("by_hand::launch", mutates_args=())
def launch(operands_and_results: list[Tensor]) -> None:
    """Only to be counted."""


launch.register_fake(lambda _: None)


class OneLaunch(torch.autograd.Function):
    """Counts as one operator of torch_npu each way. It keeps its inputs, and its result is dense."""

    @staticmethod
    def forward(ctx: Any, width: int, *inputs: Tensor) -> Tensor:
        result = inputs[0].new_empty(*inputs[0].shape[:-1], width)
        ctx.save_for_backward(*inputs)
        launch([*inputs, result])
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        needed = zip(inputs, ctx.needs_input_grad[1:], strict=True)
        grads = [
            grad.new_empty(tensor.shape, dtype=tensor.dtype) if needs else None for tensor, needs in needed
        ]
        # A rotation keeps x, but we take it that only the tables' gradients would read it.
        read = inputs[1:] if len(inputs) == 3 else inputs
        launch([grad, *read, *(tensor for tensor in grads if tensor is not None)])
        return None, *grads


def swapped(formula: Callable[..., Tensor], x: Tensor, *others: Tensor, width: int = 0) -> Tensor:
    """The formula where there are values to check, and one launch where the step is counted."""
    return (
        OneLaunch.apply(width or x.shape[-1], x, *others) if is_hollow(x) else formula(x, *others).to(x.dtype)
    )


def swapped_norm(norm: Any, x: Tensor) -> Tensor:
    eps = getattr(norm, "eps", None) or norm.variance_epsilon
    return swapped(lambda x, weight: F.rms_norm(x, weight.shape, weight, eps), x, norm.weight)


def swapped_mlp(mlp: Any, x: Tensor) -> Tensor:
    both = torch.cat([mlp.gate_proj(x), mlp.up_proj(x)], -1)
    return mlp.down_proj(
        swapped(
            lambda both: F.silu(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1],
            both,
            width=mlp.intermediate_size,
        )
    )


def swapped_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return x * cos + modeling_qwen3.rotate_half(x) * sin

    return [swapped(rotated, x, cos[:, None], sin[:, None]) for x in (query, key)]


def swapped_wan_attention(attention: Any, x: Tensor, _: None, __: None, tables: Any) -> Tensor:
    """diffusers writes Wan's rotation inside the attention, so all of that must be replaced."""

    def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b, cos, sin = x[..., ::2], x[..., 1::2], cos[..., ::2], sin[..., 1::2]
        return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)

    rows = attention.norm_q(attention.to_q(x)), attention.norm_k(attention.to_k(x)), attention.to_v(x)
    query, key, value = (tensor.unflatten(-1, (-1, HEAD)) for tensor in rows)
    query, key = (swapped(rotated, t.float(), *tables).to(t.dtype) for t in (query, key))
    heads = F.scaled_dot_product_attention(*(tensor.transpose(1, 2) for tensor in (query, key, value)))
    return attention.to_out[0](heads.transpose(1, 2).flatten(2))


@contextmanager
def in_form(model: nn.Module, form: str, swaps: Collection[str] = SWAPS) -> Iterator[None]:
    with ExitStack() as stack:
        if form == "by hand":
            for family in (modeling_qwen2, modeling_qwen3) if "rotary" in swaps else ():
                stack.enter_context(mock.patch.object(family, "apply_rotary_pos_emb", swapped_rotary))
            for name, part in model.named_modules():
                kind, swap = _swap_of(name, type(part).__name__)
                if kind in swaps:
                    stack.enter_context(mock.patch.object(part, "forward", partial(swap, part)))
        elif form != "stock":
            normkit.patch(model, trace=form != "trace=False", strict=True)
            stack.callback(normkit.unpatch, model)
        yield


def _swap_of(name: str, class_name: str) -> tuple[str | None, Any]:
    if class_name.endswith("RMSNorm"):
        return "norm", swapped_norm
    if class_name in ("Qwen2MLP", "Qwen3MLP"):
        return "swiglu", swapped_mlp
    return ("rotary", swapped_wan_attention) if name.endswith("attn1") else (None, None)
