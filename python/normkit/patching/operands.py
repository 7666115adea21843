"""Which tensors the operators take. Eager mode and the graph pass ask the same questions."""

import torch
from torch import Tensor, nn

from normkit._torch_internals import surely
from normkit.ops.row_norm import MAX_ROW_RANK

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def is_ordinary(value: object) -> bool:
    """Whether this is a dense tensor and no subclass, such as DTensor, with rules of its own."""
    if type(value) not in (Tensor, nn.Parameter):
        return False
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def has_kernel(x: Tensor) -> bool:
    """Whether a kernel can take x. Elsewhere the operator is slower than what it would replace."""
    return x.dtype in KERNEL_DTYPES and x.device.type in ("cpu", "npu") and 1 <= x.dim() <= MAX_ROW_RANK


def keeps_whole_rows(index: object, x: Tensor) -> bool:
    """Whether the index is a tuple of slices that leaves x's last axis alone."""
    if not isinstance(index, tuple) or not all(type(part) is slice for part in index):
        return False
    return len(index) < x.dim() or index[-1] == slice(None)


def fits_rows(operand: Tensor, x: Tensor, *, whole_rows: bool = True) -> bool:
    """Whether ``x * operand`` has x's shape, and the operand a value for each column if it must."""
    shape, x_shape = operand.shape, x.shape
    if (
        operand.dtype not in KERNEL_DTYPES
        or operand.device != x.device
        or not 1 <= len(shape) <= len(x_shape)
    ):
        return False
    if whole_rows and not surely(shape[-1] == x_shape[-1]):
        return False
    return all(
        surely(size == 1) or surely(size == full)
        for size, full in zip(shape[::-1], x_shape[::-1], strict=False)
    )
