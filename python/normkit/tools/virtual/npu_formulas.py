"""The operators of torch_npu's own that models call, in plain PyTorch for the virtual NPU to run on the host.

Each computes in float32 and rounds once. torch_npu's autograd formulas call the gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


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


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)


FORMULAS: dict[str, Callable[..., Any]] = {
    # An older torch_npu makes every cast with these.
    **dict.fromkeys(("npu_dtype_cast", "_npu_dtype_cast"), _cast),
    **dict.fromkeys(("npu_dtype_cast_backward", "_npu_dtype_cast_backward"), _cast),
    "npu_rms_norm": _rms_norm,
    "npu_rms_norm_backward": _rms_norm_backward,
    "npu_rotary_mul": _rotary_mul,
    "npu_rotary_mul_backward": _rotary_mul_backward,
}
