"""NkSyncBatchNormGatherStats, NkSyncBatchNormBackwardReduce and NkSyncBatchNormBackwardElemt."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._torch_internals import surely
from normkit.ops import checks
from normkit.ops.operator import Operator, Outputs, Results
from normkit.ops.registration import register


def _widened(*tensors: Tensor) -> list[Tensor]:
    dtype = checks.compute_dtype(tensors)
    return [tensor.to(dtype) for tensor in tensors]


class GatherStats(NamedTuple):
    total_sum: Tensor
    total_square_sum: Tensor
    sample_count: Tensor
    mean: Tensor
    variance: Tensor
    momentum: float = 0.1
    eps: float = 1e-5

    def allocate(self) -> Outputs:
        sums, counts = self.total_sum, self.sample_count
        if sums.dim() != 2:
            raise ValueError(f"total_sum must be [ranks, channels], got {list(sums.shape)}")
        ranks, channels = sums.shape
        checks.check_alike(total_sum=sums, total_square_sum=self.total_square_sum)
        checks.check_shape("sample_count", counts, (ranks,), "total_sum")
        checks.check_dtype("sample_count", counts, torch.int32)
        if counts.device != sums.device:
            raise ValueError(f"sample_count must be on {sums.device} like total_sum, got {counts.device}")
        checks.check_shape("mean", self.mean, (channels,), "total_sum")
        checks.check_dtype("mean", self.mean, sums.dtype)
        checks.check_alike(mean=self.mean, variance=self.variance)
        if not -math.inf < self.momentum < math.inf:
            raise ValueError(f"momentum must be finite, got {self.momentum}")
        return tuple(sums.new_empty(channels) for _ in range(4))

    def reference(self) -> Results:
        *totals, mean, variance = _widened(self.total_sum, self.total_square_sum, self.mean, self.variance)
        count, momentum = self.sample_count.sum(dtype=torch.int64).to(mean.dtype), self.momentum
        batch_mean, mean_square = (
            torch.where(count > 0, sums.sum(0) / count.clamp_min(1), 0) for sums in totals
        )
        batch_variance = (mean_square - batch_mean * batch_mean).clamp_min(0)
        unbiased = batch_variance * (count / (count - 1).clamp_min(1))
        return (
            batch_mean,
            torch.rsqrt(batch_variance + self.eps),
            torch.where(count > 0, (1 - momentum) * mean + momentum * batch_mean, mean),
            torch.where(count > 1, (1 - momentum) * variance + momentum * unbiased, variance),
        )


class BackwardReduce(NamedTuple):
    sum_dy: Tensor
    sum_dy_dx_pad: Tensor
    mean: Tensor
    invert_std: Tensor

    def allocate(self) -> Outputs:
        checks.check_rank("sum_dy", self.sum_dy, 1)
        checks.check_alike(**self._asdict())
        return checks.dense_like(self.sum_dy), checks.dense_like(self.sum_dy)

    def reference(self) -> Results:
        sum_dy, sum_dy_dx_pad, mean, invert_std = _widened(*self)
        sum_dy_xmu = sum_dy_dx_pad - mean * sum_dy
        return sum_dy_xmu, sum_dy_xmu * invert_std


def over_channels(vector: Tensor, data: Tensor) -> Tensor:
    """A per-channel vector with the data's rank. ``[C]`` lies along axis 1."""
    return (
        vector if vector.dim() == data.dim() else vector.reshape(1, vector.shape[0], *[1] * (data.dim() - 2))
    )


def _is_per_channel(shape: torch.Size, data_shape: torch.Size) -> bool:
    if len(shape) != len(data_shape):
        return len(shape) == 1 and checks.same_sizes(shape, data_shape[1:2])
    varying = [axis for axis, size in enumerate(shape) if not surely(size == 1)]
    channels = slice(varying[0], varying[-1] + 1) if varying else slice(0)
    return checks.same_sizes(shape[channels], data_shape[channels])


def _stores_channels_last(data: Tensor, vector: Tensor) -> bool:
    """Whether the channels are axis 1 of the shape but the last axis in memory."""
    if data.dim() < 2 or data.is_contiguous() or not data.movedim(1, -1).is_contiguous():
        return False
    return over_channels(vector, data).shape == (1, data.shape[1], *[1] * (data.dim() - 2))


class BackwardElemt(NamedTuple):
    grad_output: Tensor
    save_input: Tensor
    mean: Tensor
    invstd: Tensor
    weight: Tensor
    mean_dy: Tensor
    mean_dy_xmu: Tensor

    def allocate(self) -> Outputs:
        dy, x, mean = self[:3]
        checks.check_rank("grad_output", dy, 1)
        checks.check_alike(grad_output=dy, save_input=x)
        if not _is_per_channel(mean.shape, dy.shape):
            raise ValueError(
                f"mean must be as long as axis 1 of grad_output {list(dy.shape)}, or have that shape "
                f"with 1 on the axes before and after the channels, got {list(mean.shape)}"
            )
        checks.check_dtype("mean", mean, dy.dtype, torch.float32)
        checks.check_alike(**dict(zip(self._fields[2:], self[2:], strict=True)))
        if _stores_channels_last(x, mean):
            return (x.new_empty(x.movedim(1, -1).shape).movedim(-1, 1).detach(),)
        return (checks.dense_like(x),)

    def reference(self) -> Results:
        dy, x, *vectors = _widened(*self)
        mean, invstd, weight, mean_dy, mean_dy_xmu = (over_channels(vector, x) for vector in vectors)
        return ((dy - mean_dy - (x - mean) * (mean_dy_xmu * invstd * invstd)) * (weight * invstd),)


class _TakesChannelsLast(Operator):
    """Kernels take contiguous tensors, so channels-last data goes to them as the ``[N, ..., C]`` it is."""

    def run(self, *args: Any) -> Outputs:
        if args[1].is_contiguous() or self.allocate(*args)[0].is_contiguous():
            return super().run(*args)
        (grad_input,) = super().run(*(over_channels(arg, args[1]).movedim(1, -1) for arg in args))
        # Autograd forbids writing to a view that a custom function returns.
        return (grad_input.movedim(-1, 1).detach(),)


GATHER_STATS = register(
    Operator(
        "sync_batch_norm_gather_stats",
        GatherStats,
        ("batch_mean", "batch_invstd", "new_mean", "new_variance"),
        counts=("sample_count",),
        zero_if_empty=False,
    )
)
BACKWARD_REDUCE = register(Operator("sync_batch_norm_backward_reduce", BackwardReduce, ("sum_dy_xmu", "y")))
BACKWARD_ELEMT = register(
    _TakesChannelsLast("sync_batch_norm_backward_elemt", BackwardElemt, ("grad_input",))
)
