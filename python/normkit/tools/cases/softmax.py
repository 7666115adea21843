"""Cases of the softmax family."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from normkit.ops.softmax import (
    CONFUSION_SOFTMAX_GRAD,
    LOG_SOFTMAX_GRAD,
    LOG_SOFTMAX_V2,
    SOFTMAX_GRAD,
    SOFTMAX_V2,
)
from normkit.tools.cases.case import Args, Case, PeerRun, Sampler, Shape

# Between them these reach each of the kernel's layouts, and an axis that several cores share.
LAST_AXIS_SHAPES = ((2, 37, 1152), (3, 500, 7), (1, 2, 70001))
OTHER_AXIS_SHAPES = ((2, 21, 1100), (300, 7, 3), (1, 30001, 3))
# Attention scores, and the logits of a vocabulary; then the classes of a segmentation map.
LAST_AXIS_BENCH = ((16, 512, 1024), (64, 151936))
OTHER_AXIS_BENCH = ((2, 21, 262144),)


def _logits(sampler: Sampler) -> Tensor:
    return sampler.normal(mean=1.0, std=3.0)


def _axes(sampler: Sampler, axis: int) -> list[int]:
    return [max(axis, -len(sampler.shape))]


def _softmax_args(axis: int, sampler: Sampler, half_to_float: bool = False) -> Args:
    return _logits(sampler), _axes(sampler, axis), half_to_float


def _log_softmax_args(axis: int, sampler: Sampler) -> Args:
    return _logits(sampler), _axes(sampler, axis)


def _forward_output(function: Callable[[Tensor, int], Tensor], axis: int, sampler: Sampler) -> Tensor:
    return function(_logits(sampler).float(), _axes(sampler, axis)[0]).to(sampler.dtype)


def _softmax_grad_args(axis: int, sampler: Sampler) -> Args:
    return _forward_output(torch.softmax, axis, sampler), sampler.normal(), _axes(sampler, axis)


def _log_softmax_grad_args(axis: int, sampler: Sampler) -> Args:
    return sampler.normal(), _forward_output(torch.log_softmax, axis, sampler), _axes(sampler, axis)


def _confusion_args(sampler: Sampler, shared_grad: bool = False) -> Args:
    grad_shape = sampler.shape[-1:] if shared_grad else sampler.shape
    return sampler.normal(grad_shape), _forward_output(torch.softmax, -1, sampler)


def _softmax_peer(x: Tensor, axes: Sequence[int], half_to_float: bool) -> PeerRun:
    dtype = torch.float32 if half_to_float and x.dtype == torch.float16 else None
    return lambda: [torch.softmax(x, axes[0], dtype=dtype)]


def _log_softmax_peer(logits: Tensor, axes: Sequence[int]) -> PeerRun:
    return lambda: [torch.log_softmax(logits, axes[0])]


def _softmax_grad_peer(softmax: Tensor, grad: Tensor, axes: Sequence[int]) -> PeerRun:
    return lambda: [torch.ops.aten._softmax_backward_data(grad, softmax, axes[0], grad.dtype)]


def _log_softmax_grad_peer(grad: Tensor, x: Tensor, axis: Sequence[int]) -> PeerRun:
    return lambda: [torch.ops.aten._log_softmax_backward_data(grad, x, axis[0], grad.dtype)]


def _confusion_peer(grad: Tensor, x: Tensor) -> PeerRun:
    def run() -> list[Tensor]:
        product = grad * x
        return [grad.expand_as(product) - product.sum(-1, keepdim=True)]

    return run


_AXES: dict[str, tuple[int, tuple[Shape, ...], tuple[Shape, ...]]] = {
    "last-axis": (-1, LAST_AXIS_SHAPES, LAST_AXIS_BENCH),
    "other-axis": (-2, OTHER_AXIS_SHAPES, OTHER_AXIS_BENCH),
}
_last_axis_case = partial(Case, verify_shapes=LAST_AXIS_SHAPES, bench_shapes=())

CASES = [
    *(
        Case(operator, variant, partial(sample, axis), peer, verify_shapes, bench_shapes, ("bf16", "fp32"))
        for variant, (axis, verify_shapes, bench_shapes) in _AXES.items()
        for operator, sample, peer in (
            (SOFTMAX_V2, _softmax_args, _softmax_peer),
            (SOFTMAX_GRAD, _softmax_grad_args, _softmax_grad_peer),
            (LOG_SOFTMAX_V2, _log_softmax_args, _log_softmax_peer),
            (LOG_SOFTMAX_GRAD, _log_softmax_grad_args, _log_softmax_grad_peer),
        )
    ),
    _last_axis_case(
        SOFTMAX_V2, "half-to-float", partial(_softmax_args, -1, half_to_float=True), _softmax_peer
    ),
    _last_axis_case(
        CONFUSION_SOFTMAX_GRAD,
        "same-shape",
        _confusion_args,
        _confusion_peer,
        bench_shapes=LAST_AXIS_BENCH,
        bench_dtypes=("bf16", "fp32"),
    ),
    _last_axis_case(
        CONFUSION_SOFTMAX_GRAD, "broadcast", partial(_confusion_args, shared_grad=True), _confusion_peer
    ),
]
