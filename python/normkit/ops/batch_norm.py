"""The maths of the three SyncBatchNorm operators."""

from typing import Any

import torch
from torch import Tensor

from normkit.declarations import batch_norm as declared
from normkit.ops import checks
from normkit.ops.operator import Operator, Outputs, Results


def _widened(*tensors: Tensor) -> list[Tensor]:
    dtype = checks.compute_dtype(tensors)
    return [tensor.to(dtype) for tensor in tensors]


def over_channels(vector: Tensor, data: Tensor) -> Tensor:
    """A per-channel vector with the data's rank. ``[C]`` lies along axis 1."""
    return (
        vector if vector.dim() == data.dim() else vector.reshape(1, vector.shape[0], *[1] * (data.dim() - 2))
    )


def _gather_stats(call: Any) -> Results:
    *totals, mean, variance = _widened(call.total_sum, call.total_square_sum, call.mean, call.variance)
    count, momentum = call.sample_count.sum(dtype=torch.int64).to(mean.dtype), call.momentum
    batch_mean, mean_square = (torch.where(count > 0, sums.sum(0) / count.clamp_min(1), 0) for sums in totals)
    batch_variance = (mean_square - batch_mean * batch_mean).clamp_min(0)
    unbiased = batch_variance * (count / (count - 1).clamp_min(1))
    return (
        batch_mean,
        torch.rsqrt(batch_variance + call.eps),
        torch.where(count > 0, (1 - momentum) * mean + momentum * batch_mean, mean),
        torch.where(count > 1, (1 - momentum) * variance + momentum * unbiased, variance),
    )


def _backward_reduce(call: Any) -> Results:
    sum_dy, sum_dy_dx_pad, mean, invert_std = _widened(*call)
    sum_dy_xmu = sum_dy_dx_pad - mean * sum_dy
    return sum_dy_xmu, sum_dy_xmu * invert_std


def _backward_elemt(call: Any) -> Results:
    dy, x, *vectors = _widened(*call)
    mean, invstd, weight, mean_dy, mean_dy_xmu = (over_channels(vector, x) for vector in vectors)
    return ((dy - mean_dy - (x - mean) * (mean_dy_xmu * invstd * invstd)) * (weight * invstd),)


def _stores_channels_last(data: Tensor, vector: Tensor) -> bool:
    """Whether the channels are axis 1 of the shape but the last axis in memory."""
    if data.dim() < 2 or data.is_contiguous() or not data.movedim(1, -1).is_contiguous():
        return False
    return over_channels(vector, data).shape == (1, data.shape[1], *[1] * (data.dim() - 2))


class _TakesChannelsLast(Operator):
    """Kernels take contiguous tensors, so channels-last data goes to them as the ``[N, ..., C]`` it is."""

    def allocate(self, *args: Any) -> Outputs:
        outputs, x = super().allocate(*args), args[1]
        if _stores_channels_last(x, args[2]):
            return (x.new_empty(x.movedim(1, -1).shape).movedim(-1, 1).detach(),)
        return outputs

    def run(self, *args: Any) -> Outputs:
        if args[1].is_contiguous() or self.allocate(*args)[0].is_contiguous():
            return super().run(*args)
        # Through the dispatcher again, where the native path can now take the call.
        (grad_input,) = self.dispatch(*(over_channels(arg, args[1]).movedim(1, -1) for arg in args))
        # Autograd forbids writing to a view that a custom function returns.
        return (grad_input.movedim(-1, 1).detach(),)


GATHER_STATS = Operator(declared.GATHER_STATS, _gather_stats, zero_if_empty=False)
BACKWARD_REDUCE = Operator(declared.BACKWARD_REDUCE, _backward_reduce)
BACKWARD_ELEMT = _TakesChannelsLast(declared.BACKWARD_ELEMT, _backward_elemt)
