"""Batch norm over all ranks of a process group, with one collective each way.

The operators work on sums of squares, which cancel badly when a channel's mean is many deviations. So every
sum here is taken about a pivot near the mean, and the mean is kept as pivot + offset.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from normkit.ops import checks
from normkit.ops.sync_batch_norm import BACKWARD_ELEMT, BACKWARD_REDUCE, GATHER_STATS, over_channels

# A count travels among float32 statistics as two digits of this base, each of which is exact.
_COUNT_BASE = 4096
_MAX_RANK_COUNT = 2**31 - 1


class BatchStatistics(NamedTuple):
    """Of the whole batch, and the same on every rank."""

    pivot: Tensor
    offset: Tensor
    invstd: Tensor
    samples: Tensor


def _sample_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _measure_rank(x: Tensor) -> Tensor:
    """This rank's pivot, offset and variance for each channel, then its count, as one message."""
    dtype, channels = checks.compute_dtype([x]), x.shape[1]
    count = x.numel() // channels
    if count > _MAX_RANK_COUNT:
        raise ValueError(f"input may have at most 2^31 - 1 values a channel on one rank, got {count}")
    if count == 0:
        return x.new_zeros(3 * channels + 2, dtype=dtype)
    first_sample: tuple[Any, ...] = (0, slice(None), *[0] * (x.dim() - 2))
    pivot = x[first_sample].to(dtype)
    variance, offset = torch.var_mean(x - over_channels(pivot, x), _sample_axes(x), correction=0)
    digits = (pivot.new_full((1,), digit) for digit in (count // _COUNT_BASE, count % _COUNT_BASE))
    return torch.cat([pivot, offset, variance, *digits])


def gather_statistics(
    x: Tensor, running: tuple[Tensor, Tensor] | None, momentum: float, eps: float, group: Any
) -> BatchStatistics:
    """One all-gather. Updates the running mean and variance, if given."""
    message = _measure_rank(x.detach())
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
    offset, invstd, mean, variance = GATHER_STATS.overload(
        sums, weights * variances + sums * means, counts, *old, momentum, eps
    )
    if running:
        # The operator moved the mean towards the offset alone.
        running[0].copy_(mean + momentum * pivot)
        running[1].copy_(variance)
    return BatchStatistics(pivot, offset, invstd, count)


class Normalise(torch.autograd.Function):
    """Normalises by the batch's statistics. The backward knows that they depend on every rank's x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
        pivot, offset, invstd, count, ctx.group = rest
        ctx.save_for_backward(x, weight, pivot, offset, invstd, count)
        gain = invstd if weight is None else invstd * weight.to(invstd.dtype)
        addend = -offset * gain if bias is None else bias.to(invstd.dtype) - offset * gain
        y = (x - over_channels(pivot, x)).mul_(over_channels(gain, x)).add_(over_channels(addend, x))
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "SyncBatchNorm across ranks has no second derivative: create_graph must be False"
            )
        x, weight, pivot, offset, invstd, count = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        sum_dy = dy.sum(_sample_axes(x), dtype=invstd.dtype)
        grad_x = grad_weight = None
        if needs_x or needs_weight:
            sum_dy_x = (x - over_channels(pivot, x)).mul_(dy).sum(_sample_axes(x))
            sum_dy_xmu, grad_weight = BACKWARD_REDUCE.overload(sum_dy, sum_dy_x, offset, invstd)
        if needs_x:
            sums = torch.stack([sum_dy, sum_dy_xmu])
            dist.all_reduce(sums, group=ctx.group)
            mean_dy, mean_dy_xmu = sums / count
            # The operator subtracts the pivot alone from x. The offset's term is constant, as mean_dy is.
            mean_dy = mean_dy - offset * invstd * (invstd * mean_dy_xmu)
            weight = torch.ones_like(invstd) if weight is None else weight.to(invstd.dtype)
            grad_x = BACKWARD_ELEMT.overload(dy, x, pivot, invstd, weight, mean_dy, mean_dy_xmu)
        return grad_x, grad_weight if needs_weight else None, sum_dy if needs_bias else None, *[None] * 5
