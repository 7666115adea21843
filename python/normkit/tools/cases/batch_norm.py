"""Cases of the three SyncBatchNorm operators.

PyTorch has these steps as operators on CUDA only, so the peers are its element-wise operators.
"""

from functools import partial

import torch
from torch import Tensor

from normkit.ops.batch_norm import BACKWARD_ELEMT, BACKWARD_REDUCE, GATHER_STATS
from normkit.tools.cases.case import Args, Case, Sampler, Shape

MOMENTUM = 0.1
EPSILON = 1e-5


def _gather_stats_args(sampler: Sampler) -> Args:
    """The last axis of the shape is the channels, and the others are the ranks."""
    ranks, channels = torch.Size(sampler.shape[:-1]).numel(), sampler.shape[-1]
    counts = torch.arange(ranks, dtype=torch.int32) % 5 + 2
    means, deviations = (sampler.normal((ranks, channels), torch.float32, mean, 0.2) for mean in (0.3, 1.0))
    sums = (counts[:, None] * moment for moment in (means, deviations**2 + means**2))
    running = sampler.normal((channels,)), sampler.normal((channels,)).abs()
    return *(t.to(sampler.dtype) for t in sums), counts, *running, MOMENTUM, EPSILON


def _gather_stats(
    sums: Tensor, squares: Tensor, counts: Tensor, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    count = counts.sum()
    batch_mean = sums.sum(0) / count
    spread = squares.sum(0) / count - batch_mean**2
    unbiased = spread + spread / (count - 1)
    return (
        batch_mean,
        (spread + eps) ** -0.5,
        mean.lerp(batch_mean, momentum),
        variance.lerp(unbiased, momentum),
    )


def _backward_reduce_args(sampler: Sampler) -> Args:
    return sampler.normal(std=5), sampler.normal(std=5), sampler.normal(), sampler.normal(mean=1, std=0.2)


def _backward_reduce(sum_dy: Tensor, sum_dy_x: Tensor, mean: Tensor, invstd: Tensor) -> tuple[Tensor, ...]:
    centred = torch.addcmul(sum_dy_x, mean, sum_dy, value=-1)
    return centred, centred * invstd


def _backward_elemt_args(sampler: Sampler, *, channels_last: bool, vector_dtype: torch.dtype | None) -> Args:
    """The shape is ``[N, C, ...]`` in both layouts."""
    data = sampler.normal(), sampler.normal(mean=0.3, std=2.0)
    draw = partial(sampler.normal, sampler.shape[1:2], vector_dtype, std=0.1)
    vectors = (draw(mean=mean) for mean in (0.3, 0.5, 1.0, 0.0, 0.0))
    return *(t.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else t for t in data), *vectors


def _backward_elemt(dy: Tensor, x: Tensor, *vectors: Tensor) -> tuple[Tensor]:
    mean, invstd, weight, mean_dy, mean_dy_xmu = (t.view(-1, *[1] * (x.dim() - 2)) for t in vectors)
    x_hat = (x - mean) * invstd
    return (((dy - mean_dy - x_hat * (invstd * mean_dy_xmu)) * (invstd * weight)).to(dy.dtype),)


def _elemt_case(
    variant: str,
    bench_shapes: tuple[Shape, ...],
    *,
    channels_last: bool = False,
    vector_dtype: torch.dtype | None = torch.float32,
) -> Case:
    return Case(
        BACKWARD_ELEMT,
        variant,
        partial(_backward_elemt_args, channels_last=channels_last, vector_dtype=vector_dtype),
        lambda *args: partial(_backward_elemt, *args),
        verify_shapes=((4, 37, 7, 7), (600, 3, 5, 11), (2, 3, 20001), (3, 5000, 2)),
        bench_shapes=bench_shapes,
    )


# The first and last stages of ResNet-50, and a plane of nine elements.
_FEATURE_MAPS = ((16, 256, 56, 56), (128, 2048, 7, 7), (1024, 1024, 3, 3))

CASES = [
    Case(
        GATHER_STATS,
        "ranks",
        _gather_stats_args,
        lambda *args: partial(_gather_stats, *args),
        verify_shapes=((8, 2048), (37, 33), (2, 20001)),
        bench_shapes=((8, 2048),),
    ),
    Case(
        BACKWARD_REDUCE,
        "channels",
        _backward_reduce_args,
        lambda *args: partial(_backward_reduce, *args),
        verify_shapes=((2048,), (333,), (3, 20001)),
        bench_shapes=((2048,),),
    ),
    _elemt_case("channels-first", _FEATURE_MAPS),
    _elemt_case("channels-last", _FEATURE_MAPS, channels_last=True),
    _elemt_case("one-dtype", (), vector_dtype=None),
]
