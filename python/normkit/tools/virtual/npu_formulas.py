"""The operators of torch_npu's own that models call, in plain PyTorch for the virtual NPU to run on the host.

Each computes in float32 and rounds once. torch_npu's autograd formulas call the gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from normkit.tools.virtual.npu_attention import fusion_attention, fusion_attention_grad

_MOST_LOSS_ROWS = 200_000


def _rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    wide = x.float()
    rstd = torch.rsqrt(wide.square().mean(_normalised_axes(x, gamma), keepdim=True) + epsilon)
    return (wide * rstd * gamma).to(x.dtype), rstd


def _rms_norm_backward(grad: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    normed, weighted = x * rstd, grad.float() * gamma
    along_x = (weighted * normed).mean(_normalised_axes(x, gamma), keepdim=True)
    return (rstd * (weighted - normed * along_x)).to(x.dtype), (grad * normed).sum_to_size(gamma.shape)


def _normalised_axes(x: Tensor, gamma: Tensor) -> list[int]:
    if x.shape[-gamma.dim() :] != gamma.shape:
        raise RuntimeError(f"gamma must have the last axes of x {list(x.shape)}, got {list(gamma.shape)}")
    return list(range(-gamma.dim(), 0))


def _rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half", rotate: Any = None) -> Tensor:
    if rotate is not None:
        raise NotImplementedError("the virtual NPU's npu_rotary_mul takes no rotate matrix")
    wide = x.float()
    # torch_npu rounds the tables to x's dtype.
    return (wide * cos.to(x.dtype) + _turned(wide, mode) * sin.to(x.dtype)).to(x.dtype)


def _rotary_mul_backward(
    grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half"
) -> tuple[Tensor, ...]:
    wide = grad.float()
    grads = (
        wide * cos.to(x.dtype) - _turned(wide * sin.to(x.dtype), mode),
        (wide * x).sum_to_size(cos.shape),
        (wide * _turned(x, mode)).sum_to_size(sin.shape),
    )
    return tuple(result.to(x.dtype) for result in grads)


def _turned(x: Tensor, mode: str) -> Tensor:
    """Each pair (a, b) as (-b, a)."""
    if mode == "half":
        first, second = x.chunk(2, -1)
        return torch.cat([-second, first], -1)
    if mode == "interleave":
        return torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
    raise RuntimeError(f"rotary_mode must be 'half' or 'interleave', got {mode!r}")


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    if x.shape[dim] % 2:
        raise RuntimeError(f"npu_swiglu needs an even size on axis {dim}, got {list(x.shape)}")
    return x.float().tensor_split(2, dim)


def _swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, values = _halves(x, dim)
    return (functional.silu(gate) * values).to(x.dtype).contiguous()


def _swiglu_backward(grad: Tensor, x: Tensor, dim: int = -1) -> Tensor:
    gate, values = _halves(x, dim)
    grads = torch.ops.aten.silu_backward(grad * values, gate), grad * functional.silu(gate)
    return torch.cat(grads, dim).to(x.dtype).contiguous()


def _target_shares(
    like: Tensor, target: Tensor, weight: Tensor | None, reduction: str, ignore_index: int, smoothing: float
) -> Tensor:
    """[N, C]: a token's loss is minus the sum of these times its log-probabilities."""
    if like.dim() != 2 or not 0 < len(like) <= _MOST_LOSS_ROWS or target.dtype != torch.int64:
        raise RuntimeError(
            f"npu_cross_entropy_loss takes [N, C] with N from 1 to {_MOST_LOSS_ROWS}, and int64 targets, "
            f"got {list(like.shape)} and {target.dtype}"
        )
    counted = (target != ignore_index)[:, None]
    shares = counted * (1.0 if weight is None else weight.float())
    hits = torch.zeros_like(like, dtype=torch.float32).scatter(1, target[:, None] * counted, 1.0) * shares
    shares = (1 - smoothing) * hits + smoothing / like.shape[1] * shares
    return shares / hits.sum() if reduction == "mean" else shares


def _cross_entropy_loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    smoothing: float = 0.0,
    *z_loss: Any,
) -> tuple[Tensor, ...]:
    if any(z_loss):
        raise NotImplementedError("npu_cross_entropy_loss has no z-loss")
    shares = _target_shares(logits, target, weight, reduction, ignore_index, smoothing)
    log_probs = logits.float().log_softmax(-1)
    loss = -(shares * log_probs.masked_fill(shares == 0, 0)).sum(-1)
    loss = loss if reduction == "none" else loss.sum(0, keepdim=True)
    return loss.to(logits.dtype), log_probs.to(logits.dtype), logits.new_empty(0), logits.new_empty(0)


def _cross_entropy_loss_backward(
    grad: Tensor,
    log_probs: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    grad_z_loss: Tensor | None = None,
    lse: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Tensor:
    shares = _target_shares(log_probs, target, weight, reduction, ignore_index, smoothing)
    of_logits = log_probs.float().exp() * shares.sum(-1, keepdim=True) - shares
    return (grad.reshape(-1, 1) * of_logits).to(grad.dtype)


def _histc(x: Tensor, *args: Any) -> Tensor:
    return torch.histc(x if x.is_floating_point() else x.double(), *args).to(x.dtype)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)


FORMULAS: dict[str, Callable[..., Any]] = {
    # An older torch_npu makes every cast with these.
    **dict.fromkeys(("npu_dtype_cast", "_npu_dtype_cast"), _cast),
    **dict.fromkeys(("npu_dtype_cast_backward", "_npu_dtype_cast_backward"), _cast),
    "npu_cross_entropy_loss": _cross_entropy_loss,
    "npu_cross_entropy_loss_backward": _cross_entropy_loss_backward,
    "npu_fusion_attention": fusion_attention,
    "npu_fusion_attention_grad": fusion_attention_grad,
    "npu_rms_norm": _rms_norm,
    "npu_rms_norm_backward": _rms_norm_backward,
    "npu_rotary_mul": _rotary_mul,
    "npu_rotary_mul_backward": _rotary_mul_backward,
    "npu_swiglu": _swiglu,
    "npu_swiglu_backward": _swiglu_backward,
}
# Operators whose CPU kernel takes fewer dtypes than CANN's. transformers counts its experts' tokens in int32.
WIDER_THAN_CPU: dict[str, Callable[..., Any]] = {"histc": _histc}
