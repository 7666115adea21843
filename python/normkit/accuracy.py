"""The accuracy rule that every operator keeps on every backend."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

MAGNITUDE_SHARE = 1e-5
PEER_FACTOR = 4.0
TERM_SHARE = 4 * torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Error:
    """How far a result is from the exact one."""

    largest: float
    """The largest absolute error."""
    of_bound: float
    """The largest error as a share of what the rule allows at that element: 1 or less passes."""
    beyond_rounding: float = 0.0
    """The same without the one rounding, in both. Rounding alone takes ``of_bound`` close to 1."""

    @property
    def passed(self) -> bool:
        return self.of_bound <= 1.0


def measure_error(actual: Tensor, exact: Tensor, peer: Tensor | None = None, terms: float = 0.0) -> Error:
    """Judge ``actual`` against ``exact``, the float64 result on the same inputs.

    An element may be off by one rounding to its dtype, plus the largest of three: 1e-5 of the tensor's
    largest magnitude; four times the largest error of ``peer``, which is PyTorch's float32 result; and four
    float32 epsilons of ``terms``, the size of the largest term in the sums that make the result. It must be
    non-finite exactly where the exact result is, or where that overflows the dtype.
    """
    if actual.shape != exact.shape:
        return Error(math.inf, math.inf, math.inf)
    if actual.numel() == 0:
        return Error(0.0, 0.0)
    limits = torch.finfo(actual.dtype)
    actual, exact = actual.detach().cpu().double(), exact.detach().cpu().double()
    size = _finite_part(exact).abs_()
    slack = max(MAGNITUDE_SHARE * size.max().item(), TERM_SHARE * terms)
    if peer is not None:
        slack = max(slack, PEER_FACTOR * _finite_part(peer.detach().cpu() - exact).abs_().max().item())
    bound = size.clamp_min_(limits.smallest_normal).mul_(limits.eps / 2).add_(slack)
    error = (actual - exact).abs_()
    if not error.max().isfinite():
        overflows = (exact.abs() + bound > limits.max) & (actual == exact.sign() * math.inf)
        excused = overflows | ~(exact.isfinite() | actual.isfinite())
        error = error.masked_fill_(excused, 0.0).nan_to_num_(math.inf, math.inf)
    excess = (error - bound).max().item() + slack
    beyond_rounding = 0.0 if excess <= 0 else excess / slack if slack else math.inf
    return Error(
        error.max().item(), error.div_(bound).nan_to_num_(0.0, math.inf).max().item(), beyond_rounding
    )


def _finite_part(values: Tensor) -> Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0)
