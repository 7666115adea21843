"""NkSyncBatchNormGatherStats, NkSyncBatchNormBackwardReduce and NkSyncBatchNormBackwardElemt."""

import math
from typing import Any

import torch
from torch import Tensor

from normkit.ops import checks
from normkit.ops.operator import Operator, Outputs
from normkit.ops.registration import register


def _widened(*tensors: Tensor) -> list[Tensor]:
    dtype = checks.compute_dtype(*tensors)
    return [tensor.to(dtype) for tensor in tensors]


def _allocate_statistics(*args: Any) -> Outputs:
    total_sum, total_square_sum, sample_count, mean, variance, momentum, eps = args
    checks.check_floats(total_sum=total_sum, total_square_sum=total_square_sum, mean=mean, variance=variance)
    if total_sum.dim() != 2:
        raise ValueError(f"total_sum must be [ranks, channels], got {list(total_sum.shape)}")
    ranks, channels = total_sum.shape
    checks.check_alike(total_sum=total_sum, total_square_sum=total_square_sum)
    checks.check_shape("sample_count", sample_count, (ranks,), "total_sum")
    checks.check_dtype("sample_count", sample_count, torch.int32)
    if sample_count.device != total_sum.device:
        raise ValueError(
            f"sample_count must be on {total_sum.device} like total_sum, got {sample_count.device}"
        )
    checks.check_shape("mean", mean, (channels,), "total_sum")
    checks.check_dtype("mean", mean, total_sum.dtype)
    checks.check_alike(mean=mean, variance=variance)
    if not -math.inf < momentum < math.inf:
        raise ValueError(f"momentum must be finite, got {momentum}")
    checks.check_epsilon("eps", eps)
    return tuple(total_sum.new_empty(channels) for _ in range(4))


def _gather_stats(*args: Any) -> Outputs:
    total_sum, total_square_sum, sample_count, mean, variance, momentum, eps = args
    total_sum, total_square_sum, mean, variance = _widened(total_sum, total_square_sum, mean, variance)
    count = sample_count.sum(dtype=torch.int64).to(mean.dtype)
    batch_mean, mean_square = (
        torch.where(count > 0, sums.sum(0) / count.clamp_min(1), 0) for sums in (total_sum, total_square_sum)
    )
    batch_variance = (mean_square - batch_mean * batch_mean).clamp_min(0)
    unbiased = batch_variance * (count / (count - 1).clamp_min(1))
    return (
        batch_mean,
        torch.rsqrt(batch_variance + eps),
        torch.where(count > 0, (1 - momentum) * mean + momentum * batch_mean, mean),
        torch.where(count > 1, (1 - momentum) * variance + momentum * unbiased, variance),
    )


def _allocate_sums(sum_dy: Tensor, sum_dy_dx_pad: Tensor, mean: Tensor, invert_std: Tensor) -> Outputs:
    operands = {"sum_dy": sum_dy, "sum_dy_dx_pad": sum_dy_dx_pad, "mean": mean, "invert_std": invert_std}
    checks.check_floats(**operands)
    checks.check_rank("sum_dy", sum_dy, 1)
    checks.check_alike(**operands)
    return sum_dy.new_empty(sum_dy.shape), sum_dy.new_empty(sum_dy.shape)


def _backward_reduce(*operands: Tensor) -> Outputs:
    sum_dy, sum_dy_dx_pad, mean, invert_std = _widened(*operands)
    sum_dy_xmu = sum_dy_dx_pad - mean * sum_dy
    return sum_dy_xmu, sum_dy_xmu * invert_std


def over_channels(vector: Tensor, data: Tensor) -> Tensor:
    """A per-channel vector with the data's rank. ``[C]`` lies along axis 1."""
    return (
        vector if vector.dim() == data.dim() else vector.reshape(1, vector.shape[0], *[1] * (data.dim() - 2))
    )


def _is_per_channel(shape: torch.Size, data_shape: torch.Size) -> bool:
    if len(shape) != len(data_shape):
        return len(shape) == 1 and shape[0] == data_shape[1]
    varying = [axis for axis, size in enumerate(shape) if size != 1]
    return not varying or shape[varying[0] : varying[-1] + 1] == data_shape[varying[0] : varying[-1] + 1]


def _stores_channels_last(data: Tensor, vector: Tensor) -> bool:
    """Whether the channels are axis 1 of the shape but the last axis in memory."""
    if data.dim() < 2 or data.is_contiguous() or not data.movedim(1, -1).is_contiguous():
        return False
    return over_channels(vector, data).shape == (1, data.shape[1], *[1] * (data.dim() - 2))


def _check_elemt(grad_output: Tensor, save_input: Tensor, *per_channel: Tensor) -> None:
    vectors = dict(zip(("mean", "invstd", "weight", "mean_dy", "mean_dy_xmu"), per_channel, strict=True))
    mean = per_channel[0]
    checks.check_floats(grad_output=grad_output, save_input=save_input, **vectors)
    checks.check_rank("grad_output", grad_output, 1)
    checks.check_alike(grad_output=grad_output, save_input=save_input)
    if not _is_per_channel(mean.shape, grad_output.shape):
        raise ValueError(
            f"mean must be as long as axis 1 of grad_output {list(grad_output.shape)}, or have that shape "
            f"with 1 on the axes before and after the channels, got {list(mean.shape)}"
        )
    checks.check_dtype("mean", mean, grad_output.dtype, torch.float32)
    checks.check_alike(**vectors)


def _allocate_grad_input(*operands: Tensor) -> Outputs:
    _check_elemt(*operands)
    _, save_input, mean = operands[:3]
    if _stores_channels_last(save_input, mean):
        return (save_input.new_empty(save_input.movedim(1, -1).shape).movedim(-1, 1).detach(),)
    return (save_input.new_empty(save_input.shape),)


def _backward_elemt(*operands: Tensor) -> Outputs:
    dy, x, *vectors = _widened(*operands)
    mean, invstd, weight, mean_dy, mean_dy_xmu = (over_channels(vector, x) for vector in vectors)
    return ((dy - mean_dy - (x - mean) * (mean_dy_xmu * invstd * invstd)) * (weight * invstd),)


class _BackwardElemt(Operator):
    """Kernels take contiguous tensors, so channels-last data goes to them as the ``[N, ..., C]`` it is."""

    def run(self, *args: Any) -> Outputs:
        _check_elemt(*args)
        _, save_input, mean = args[:3]
        if not _stores_channels_last(save_input, mean):
            return super().run(*args)
        (grad_input,) = super().run(*(over_channels(arg, save_input).movedim(1, -1) for arg in args))
        # Autograd forbids writing to a view that a custom function returns.
        return (grad_input.movedim(-1, 1).detach(),)


GATHER_STATS = register(
    Operator(
        name="sync_batch_norm_gather_stats",
        schema="(Tensor total_sum, Tensor total_square_sum, Tensor sample_count, Tensor mean, "
        "Tensor variance, float momentum=0.1, float eps=1e-5) "
        "-> (Tensor batch_mean, Tensor batch_invstd, Tensor new_mean, Tensor new_variance)",
        allocate=_allocate_statistics,
        reference=_gather_stats,
        zero_if_empty=False,
    )
)

BACKWARD_REDUCE = register(
    Operator(
        name="sync_batch_norm_backward_reduce",
        schema="(Tensor sum_dy, Tensor sum_dy_dx_pad, Tensor mean, Tensor invert_std) "
        "-> (Tensor sum_dy_xmu, Tensor y)",
        allocate=_allocate_sums,
        reference=_backward_reduce,
    )
)

BACKWARD_ELEMT = register(
    _BackwardElemt(
        name="sync_batch_norm_backward_elemt",
        schema="(Tensor grad_output, Tensor save_input, Tensor mean, Tensor invstd, Tensor weight, "
        "Tensor mean_dy, Tensor mean_dy_xmu) -> Tensor grad_input",
        allocate=_allocate_grad_input,
        reference=_backward_elemt,
    )
)
