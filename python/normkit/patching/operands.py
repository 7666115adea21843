"""Which tensors the operators take. Eager mode and the graph pass ask the same questions."""

from typing import Any

import torch
from torch import Tensor, nn

from normkit._torch_internals.eager import surely
from normkit.declarations.row_norm import MAX_ROW_RANK

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
KERNEL_DEVICES = ("cpu", "npu", "meta")
"""On the meta device nothing is computed, so that a step can be counted."""
_ORDINARY = (Tensor, nn.Parameter)


def is_ordinary(value: Any) -> bool:
    """Whether this is a dense tensor and no subclass, such as DTensor, with rules of its own."""
    return type(value) in _ORDINARY and value.layout is torch.strided and not value.is_nested


def has_kernel(x: Tensor) -> bool:
    """Whether a kernel can take x. Elsewhere the operator is slower than what it would replace."""
    return x.dtype in KERNEL_DTYPES and x.device.type in KERNEL_DEVICES and 1 <= x.dim() <= MAX_ROW_RANK


def is_kept_anyway(x: Tensor) -> bool:
    """Whether a stock norm's backward surely keeps x itself, and no float32 copy of it."""
    return x.requires_grad and x.itemsize > 2


def keeps_whole_rows(index: object, x: Tensor) -> bool:
    """Whether the index is a tuple of slices that leaves x's last axis alone."""
    if not isinstance(index, tuple) or not all(type(part) is slice for part in index):
        return False
    return len(index) < x.dim() or index[-1] == slice(None)


def fits_rows(operand: Tensor, x: Tensor, *, whole_rows: bool = True) -> bool:
    """Whether ``x * operand`` has x's shape, and the operand a value for each column if it must."""
    if operand.dtype not in KERNEL_DTYPES or operand.device != x.device or not 1 <= operand.dim() <= x.dim():
        return False
    if whole_rows and not surely(operand.shape[-1] == x.shape[-1]):
        return False
    sizes = zip(operand.shape[::-1], x.shape[::-1], strict=False)
    return all(surely(size == 1) or surely(size == full) for size, full in sizes)
