"""The maths of normalising rows, in plain PyTorch: what the row operators' references are made of.

So are the plain formulas, so TorchScript must be able to compile these.
"""

import math

import torch
from torch import Tensor


def row_mean(values: Tensor) -> Tensor:
    width = values.shape[-1]
    if width > 16384:
        # PyTorch would share so wide a row among its threads if it came alone, and sum it in another order.
        values = torch.stack([part.sum(-1) for part in torch.split(values, 16384, -1)], -1)
    return values.sum(-1, keepdim=True) / max(width, 1)


def centre(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row minus its mean, and that mean."""
    # A large mean is rounded by more than a small spread can bear; the second step takes that back.
    rough_mean = row_mean(x).detach()
    shifted = x - rough_mean
    remainder = row_mean(shifted)
    return shifted - remainder, rough_mean + remainder


def rstd_of(variance: Tensor, epsilon: float) -> Tensor:
    # A variance that overflowed would give 0, and so a row that is finite and wrong.
    return torch.rsqrt(variance + epsilon).masked_fill(variance.isinf(), math.nan)


def normalise(x: Tensor, epsilon: float, centred: bool) -> tuple[Tensor, Tensor | None, Tensor]:
    """x_hat, mean and rstd over the last axis. RMS (not centred) has no mean."""
    mean: Tensor | None = None
    deviation = x
    if centred:
        deviation, mean = centre(x)
    rstd = rstd_of(row_mean(deviation * deviation), epsilon)
    return deviation * rstd, mean, rstd


def normalise_grad(grad_x_hat: Tensor, x_hat: Tensor, rstd: Tensor, *, centred: bool) -> Tensor:
    """The gradient of x, given that of x_hat."""
    along_x_hat = x_hat * row_mean(grad_x_hat * x_hat)
    return rstd * ((grad_x_hat - row_mean(grad_x_hat) if centred else grad_x_hat) - along_x_hat)


def affine(values: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    """``values * weight + bias`` in the dtype of the values, leaving out what is absent."""
    if weight is not None:
        values = values * weight.to(values.dtype)
    return values if bias is None else values + bias.to(values.dtype)
