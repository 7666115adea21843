"""normkit.softmax and normkit.log_softmax."""

import math

import torch
from torch import Tensor

from normkit.ops import checks
from normkit.ops.registration import call
from normkit.ops.softmax import LOG_SOFTMAX_V2, SOFTMAX_V2


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """``exp(x) / sum(exp(x))`` along ``dim``, as ``torch.softmax`` gives it, infinities and NaN included."""
    operand, axis = _for_operator(x, dim)
    widens = checks.autocasts_to_float32(x)
    if widens and x.dtype != torch.float16:
        operand = checks.widened(operand)
    return _shaped_like(x, call(SOFTMAX_V2, operand, [axis], widens))


def log_softmax(x: Tensor, dim: int = -1) -> Tensor:
    """``x - log(sum(exp(x)))`` along ``dim``, as ``torch.log_softmax`` gives it."""
    operand, axis = _for_operator(x, dim)
    if checks.autocasts_to_float32(x):
        operand = checks.widened(operand)
    return _shaped_like(x, call(LOG_SOFTMAX_V2, operand, [axis]))


def _for_operator(x: Tensor, dim: int) -> tuple[Tensor, int]:
    """The operators take 1 to 8 axes, and PyTorch any number."""
    checks.check_is_tensor("x", x)
    checks.check_floats(x=x)
    if isinstance(dim, bool) or not isinstance(dim, (int, torch.SymInt)):
        raise TypeError(f"dim must be an int, got {type(dim).__name__}")
    axis = checks.wrap_axis("dim", dim, max(x.dim(), 1))
    if 1 <= x.dim() <= checks.MAX_RANK:
        return x, axis
    parts = x.shape[:axis], x.shape[axis : axis + 1], x.shape[axis + 1 :]
    return x.reshape([math.prod(part) for part in parts]), 1


def _shaped_like(x: Tensor, result: Tensor) -> Tensor:
    return result if result.dim() == x.dim() else result.view(x.shape)
