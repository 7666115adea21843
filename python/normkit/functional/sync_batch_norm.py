"""Batch norm over all ranks of a process group, with one collective each way.

The operators work on sums of squares, which cancel badly when a channel's mean is many deviations. So every
sum here is taken about a pivot near the mean, and the mean is kept as pivot + offset. The passes over a
rank's own samples run on the device's fused batch-norm operators.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from normkit.ops import checks
from normkit.ops.batch_norm import BACKWARD_ELEMT, BACKWARD_REDUCE, GATHER_STATS, over_channels

# A count travels among float32 statistics as two digits of this base, each of which is exact.
_COUNT_BASE = 4096
_MAX_RANK_COUNT = 2**31 - 1
_KEEPS_INVSTD_FINITE = 1e-30


class BatchStatistics(NamedTuple):
    """The first four are of the whole batch, and the same on every rank."""

    pivot: Tensor
    offset: Tensor
    invstd: Tensor
    samples: Tensor
    centred: Tensor
    """This rank's x, less a value for each channel."""
    centred_mean: Tensor
    """The batch's mean, less the same."""


def _sample_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _centre(x: Tensor) -> tuple[Tensor, Tensor]:
    """x less a pivot for each channel, and that pivot.

    The fused operators keep a mean in float32. That is ample for a 16-bit x, but too coarse for a float32 one
    whose mean is many deviations.
    """
    if x.element_size() == 2 or x.numel() == 0:
        return x, x.new_zeros(x.shape[1], dtype=checks.compute_dtype([x]))
    pivot = x.mean(_sample_axes(x))
    return x - over_channels(pivot, x), pivot


def _moments(x: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance, in the dtype of ``like``."""
    if x.numel() == 0:
        return torch.zeros_like(like), torch.zeros_like(like)
    # A compiler has no rule for the two fused operators, and fuses the plain form itself.
    if torch.compiler.is_compiling() or x.device.type not in ("cpu", "npu", "cuda"):
        variance, mean = torch.var_mean(x.to(like.dtype), _sample_axes(x), correction=0)
        return mean, variance
    if x.is_cpu:
        return torch.batch_norm_update_stats(x, torch.zeros_like(like), torch.zeros_like(like), 0.0)
    mean, invstd = torch.batch_norm_stats(x, _KEEPS_INVSTD_FINITE)
    return mean.to(like.dtype), invstd.to(like.dtype).pow(-2)


def with_plain_strides(x: Tensor) -> Tensor:
    """If x has axes of size 1, a view in which they have the strides that a dense layout implies.

    PyTorch's CPU backward guesses from those strides whether x and dy have one layout, and is wrong if not.
    """
    if not x.is_cpu or x.dim() < 4 or torch.compiler.is_compiling() or 1 not in x.shape:
        return x
    if x.is_contiguous():
        return x.view(-1).view(x.shape)
    last = x.movedim(1, -1)
    return (last.view(-1).view(last.shape) if last.is_contiguous() else last).movedim(-1, 1)


def _gradient_sums(dy: Tensor, x: Tensor, pivot: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's sums of ``dy * (x - pivot)`` and of dy: the parameter gradients of a unit batch norm."""
    if x.numel() == 0:
        return torch.zeros_like(pivot), torch.zeros_like(pivot)
    checks.check_storage(grad_output=dy, input=x)
    ones, mask = torch.ones_like(pivot), [False, True, True]
    _, sum_dy_x, sum_dy = torch.ops.aten.native_batch_norm_backward(
        with_plain_strides(dy), with_plain_strides(x), ones, pivot, ones, pivot, ones, True, 0.0, mask
    )
    return sum_dy_x, sum_dy


def gather_statistics(
    x: Tensor, running: tuple[Tensor, Tensor] | None, momentum: float, eps: float, group: Any
) -> BatchStatistics:
    """One all-gather. Updates the running mean and variance, if given."""
    own_count = x.numel() // x.shape[1]
    if own_count > _MAX_RANK_COUNT:
        raise ValueError(f"input may have at most 2^31 - 1 values a channel on one rank, got {own_count}")
    centred, own_pivot = _centre(x.detach())
    digits = (
        own_pivot.new_full((1,), digit) for digit in (own_count // _COUNT_BASE, own_count % _COUNT_BASE)
    )
    message = torch.cat([own_pivot, *_moments(centred, own_pivot), *digits])
    messages = [torch.empty_like(message) for _ in range(dist.get_world_size(group))]
    dist.all_gather(messages, message, group)
    table = torch.stack(messages)
    pivots, offsets, variances = table[:, :-2].chunk(3, dim=1)
    counts = table[:, -2].int() * _COUNT_BASE + table[:, -1].int()

    weights = counts.to(table.dtype)[:, None]
    count = weights.sum().clamp_min(1)
    pivot = ((pivots + offsets) * (weights / count)).sum(0)
    means = (pivots - pivot) + offsets
    sums = weights * means
    old = [t.to(table.dtype) for t in running] if running else [torch.zeros_like(pivot)] * 2
    offset, invstd, mean, variance = GATHER_STATS(
        sums, weights * variances + sums * means, counts, *old, momentum, eps
    )
    if running:
        # The operator moved the mean towards the offset alone.
        running[0].copy_(mean + momentum * pivot)
        running[1].copy_(variance)
    return BatchStatistics(pivot, offset, invstd, count, centred, (pivot - own_pivot) + offset)


class Normalise(torch.autograd.Function):
    """Normalises by the batch's statistics. The backward knows that they depend on every rank's x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
        pivot, offset, invstd, count, centred, centred_mean, ctx.group = rest
        ctx.save_for_backward(x, weight, pivot, offset, invstd, count)
        gain = invstd if weight is None else invstd * weight.to(invstd.dtype)
        addend = torch.zeros_like(gain) if bias is None else bias.to(gain.dtype)
        return torch.batch_norm(
            centred, gain, addend, centred_mean, torch.ones_like(gain), False, 0.0, 0.0, False
        )

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "SyncBatchNorm across ranks has no second derivative: create_graph must be False"
            )
        x, weight, pivot, offset, invstd, count = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        sum_dy_x, sum_dy = _gradient_sums(dy, x, pivot)
        grad_x = grad_weight = None
        if needs_x or needs_weight:
            sum_dy_xmu, grad_weight = BACKWARD_REDUCE(sum_dy, sum_dy_x, offset, invstd)
        if needs_x:
            sums = torch.stack([sum_dy, sum_dy_xmu])
            dist.all_reduce(sums, group=ctx.group)
            mean_dy, mean_dy_xmu = sums / count
            # The operator subtracts the pivot alone from x. The offset's term is constant, as mean_dy is.
            mean_dy = mean_dy - offset * invstd * (invstd * mean_dy_xmu)
            weight = torch.ones_like(invstd) if weight is None else weight.to(invstd.dtype)
            (grad_x,) = BACKWARD_ELEMT(dy, x, pivot, invstd, weight, mean_dy, mean_dy_xmu)
        return grad_x, grad_weight if needs_weight else None, sum_dy if needs_bias else None, *[None] * 7
