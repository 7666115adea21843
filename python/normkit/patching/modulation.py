"""What eager mode and the graph pass share: which operands the operator takes, and the call."""

import torch
from torch import Tensor

from normkit.functional.ada_layer_norm import ada_layer_norm
from normkit.ops.checks import MAX_RANK
from normkit.patching.torch_internals import surely_equal

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def has_kernel(x: Tensor) -> bool:
    """Whether a kernel can normalise x. Elsewhere the operator is slower than what it would replace."""
    return x.dtype in KERNEL_DTYPES and x.device.type in ("cpu", "npu") and 2 <= x.dim() <= MAX_RANK


def keeps_whole_rows(index: object, x: Tensor) -> bool:
    """Whether the index is a tuple of slices that leaves x's last axis alone."""
    return isinstance(index, tuple) and len(index) < x.dim() and all(type(part) is slice for part in index)


def fits_rows(operand: Tensor, x: Tensor) -> bool:
    """Whether ``x * operand`` has x's shape, with a value for each column and a row a sample or token."""
    if operand.dtype not in KERNEL_DTYPES or operand.device != x.device or not 1 <= operand.dim() <= x.dim():
        return False
    shape = (1,) * (x.dim() - operand.dim()) + tuple(operand.shape)
    full = [surely_equal(size, x_size) for size, x_size in zip(shape, x.shape, strict=True)]
    broadcasts = all(is_full or surely_equal(size, 1) for is_full, size in zip(full, shape, strict=True))
    # A per-token operand that is shared by the batch would have to be expanded to x's size.
    return all(full) or (broadcasts and full[-1] and not _is_per_token(operand))


def fits_as_shift(shift: Tensor, scale: Tensor, x: Tensor) -> bool:
    return fits_rows(shift, x) and _is_per_token(shift) == _is_per_token(scale)


def _is_per_token(operand: Tensor) -> bool:
    return operand.dim() > 1 and not surely_equal(operand.shape[-2], 1)


def norm_and_modulate(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    norm: str,
    scale_offset: float,
    out_dtype: torch.dtype,
) -> Tensor:
    """``ada_layer_norm`` with PyTorch's broadcasting, where a scale of [S, H] does not mean [B, H]."""
    scale, shift = _with_rank_of(x, scale), None if shift is None else _with_rank_of(x, shift)
    return ada_layer_norm(
        x, scale, shift, weight, bias, eps, norm=norm, scale_offset=scale_offset, out_dtype=out_dtype
    )


def _with_rank_of(x: Tensor, operand: Tensor) -> Tensor:
    return operand if operand.dim() == x.dim() else operand[(None,) * (x.dim() - operand.dim())]
