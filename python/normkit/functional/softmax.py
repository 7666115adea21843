"""normkit.softmax and normkit.log_softmax."""

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normkit._torch_internals import BEFORE_2_7
from normkit.backend import current_backend
from normkit.functional import arguments, plain
from normkit.native import SHORTCUTS
from normkit.ops import Operator, checks
from normkit.ops.softmax import LOG_SOFTMAX_V2, SOFTMAX_V2


@plain.scripted_as(plain.softmax)
def softmax(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """``exp(x) / sum(exp(x))`` along ``dim``, as ``torch.softmax`` gives it, infinities and NaN included."""
    usual = dtype is None and not is_dynamo_compiling() and SHORTCUTS.is_usual(x) and not x.is_cpu
    if usual and (y := SHORTCUTS.operators["softmax_v2"](False, x, [dim], False)):
        return y[0]  # type: ignore[no-any-return]
    return plain.softmax(x, dim, dtype) if plain.needs_plain_pytorch(x) else _run(SOFTMAX_V2, x, dim, dtype)


@plain.scripted_as(plain.log_softmax)
def log_softmax(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """``x - log(sum(exp(x)))`` along ``dim``, as ``torch.log_softmax`` gives it."""
    usual = dtype is None and not is_dynamo_compiling() and SHORTCUTS.is_usual(x) and not x.is_cpu
    if usual and (y := SHORTCUTS.operators["log_softmax_v2"](False, x, [dim])):
        return y[0]  # type: ignore[no-any-return]
    if plain.needs_plain_pytorch(x):
        return plain.log_softmax(x, dim, dtype)
    return _run(LOG_SOFTMAX_V2, x, dim, dtype)


def _pytorch_serves(operator: Operator, x: Tensor, axis: int) -> bool:
    """Whether PyTorch's CPU kernel is right for this call. It costs far less to reach than the operator.

    Its softmax along an inner axis has bits that depend on the batch. In 16 bits that one, and log_softmax
    along the last axis, round early and miss the accuracy rule, as every gradient does before 2.7.
    """
    if not x.is_cpu or torch.compiler.is_compiling() or type(x) is not Tensor or current_backend() != "cpu":
        return False
    is_last, is_narrow = axis >= x.dim() - 1, x.element_size() == 2
    if is_narrow and BEFORE_2_7:
        return False
    return is_last if operator is SOFTMAX_V2 else not (is_last and is_narrow)


def _run(operator: Operator, x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    arguments.check_type("x", x, Tensor)
    arguments.check_type("dim", dim, int)
    if dtype is None:
        dtype = arguments.autocast_dtype(x)
    else:
        checks.check_float_dtype("dtype", dtype)
    axis = checks.wrap_axis("dim", int(dim), max(x.dim(), 1))
    half_to_float = operator is SOFTMAX_V2 and x.dtype == torch.float16 and dtype == torch.float32
    operand = x if half_to_float else arguments.cast("x", x, dtype)
    checks.check_float_dtype("x", operand.dtype)
    if plain.only_has_reference(x) or _pytorch_serves(operator, operand, axis):
        checks.check_storage(x=x)
        return (torch.softmax if operator is SOFTMAX_V2 else torch.log_softmax)(operand, axis, dtype=dtype)
    options = [True] if half_to_float else []
    if 1 <= x.dim() <= checks.MAX_RANK:
        return operator(operand, [axis], *options)[0]
    # The operators take 1 to 8 axes, and PyTorch any number.
    checks.check_storage(x=operand)
    sizes = [math.prod(part) for part in (x.shape[:axis], x.shape[axis : axis + 1], x.shape[axis + 1 :])]
    return operator(operand.reshape(sizes), [1], *options)[0].view(x.shape)
