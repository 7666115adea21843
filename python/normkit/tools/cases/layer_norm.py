"""Cases of the four LayerNorm operators."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from normkit.functional.layer_norm import layer_norm
from normkit.ops.layer_norm import LAYER_NORM, LAYER_NORM_GRAD, LAYER_NORM_GRAD_V3, LAYER_NORM_V3
from normkit.tools.cases.ada_layer_norm import EPSILON, MODEL_SHAPES
from normkit.tools.cases.case import Args, Case, PeerRun, Sampler, Shape, Step, as_leaf, gradients


def eager(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, norm_axis: int, params_axis: int, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """y, mean and rstd from PyTorch's layer norm, whose own parameters span the normalised axes."""
    if norm_axis % x.dim() == params_axis % x.dim():
        return torch.native_layer_norm(x, x.shape[norm_axis:], gamma, beta, epsilon)
    y, mean, rstd = torch.native_layer_norm(x, x.shape[norm_axis:], None, None, epsilon)
    y = y if gamma is None else y * gamma
    return y if beta is None else y + beta, mean, rstd


@dataclass(frozen=True)
class Site:
    """How a model calls layer norm."""

    bench_shapes: tuple[Shape, ...] = ()
    norm_axis: int = -1
    params_axis: int = -1
    affine: bool = True
    parameter_dtype: torch.dtype | None = None

    def forward_v3_args(self, sampler: Sampler) -> Args:
        draw = partial(sampler.normal, sampler.shape[self.params_axis :], self.parameter_dtype, std=0.3)
        gamma, beta = (draw(mean=1.0), draw()) if self.affine else (None, None)
        return sampler.normal(mean=0.3, std=2.0), gamma, beta, self.norm_axis, self.params_axis, EPSILON

    def forward_args(self, sampler: Sampler) -> Args:
        return *self.forward_v3_args(sampler), "high_performance"

    def backward_args(self, sampler: Sampler) -> Args:
        x, gamma, *_ = self.forward_v3_args(sampler)
        variance, mean = (statistic.float() for statistic in _variance_and_mean(x.double(), self.norm_axis))
        axes = self.norm_axis, self.params_axis
        return sampler.normal(), x, variance, mean, gamma, *axes, EPSILON, [True, self.affine, self.affine]

    def backward_v3_args(self, sampler: Sampler) -> Args:
        dy, x, variance, *middle, _, mask = self.backward_args(sampler)
        return dy, x, torch.rsqrt(variance.double() + EPSILON).float(), *middle, mask


def _variance_and_mean(x: Tensor, norm_axis: int) -> tuple[Tensor, Tensor]:
    return torch.var_mean(x, tuple(range(norm_axis % x.dim(), x.dim())), correction=0, keepdim=True)


def _forward_peer(*args: Any) -> PeerRun:
    def run() -> tuple[Tensor, ...]:
        y, mean, rstd = eager(*args[:6])
        # Undoing rstd is cheap enough to time, but cannot give the oracle a variance of exactly zero.
        exact = y.dtype == torch.float64
        return y, mean, _variance_and_mean(args[0], args[3])[0] if exact else rstd.pow(-2) - args[5]

    return run


def _forward_v3_peer(*args: Any) -> PeerRun:
    return partial(eager, *args)


def _backward_peer(*args: Any) -> PeerRun:
    dy, x, _, _, gamma, norm_axis, params_axis, *_, mask = args
    x, gamma = as_leaf(x), None if gamma is None else as_leaf(gamma)
    beta = as_leaf((x if gamma is None else gamma).new_zeros(x.shape[params_axis:])) if mask[2] else None
    y, _, _ = eager(x, gamma, beta, norm_axis, params_axis, EPSILON)
    return gradients(y, (x, gamma, beta), dy, mask)


_STEP = Step(
    lambda x, gamma, beta, *_: layer_norm(x, gamma.shape, gamma, beta, EPSILON),
    lambda x, gamma, beta, *_: torch.nn.functional.layer_norm(x, gamma.shape, gamma, beta, EPSILON),
    tuple(MODEL_SHAPES.values()),
    compile_peer=False,
)


def _cases_at(variant: str, site: Site) -> list[Case]:
    case = partial(Case, bench_shapes=site.bench_shapes)
    step = _STEP if variant == "affine" else None
    return [
        case(LAYER_NORM, variant, site.forward_args, _forward_peer),
        case(LAYER_NORM_V3, variant, site.forward_v3_args, _forward_v3_peer, step=step),
        case(LAYER_NORM_GRAD, variant, site.backward_args, _backward_peer),
        case(LAYER_NORM_GRAD_V3, variant, site.backward_v3_args, _backward_peer),
    ]


SITES = {
    "affine": Site((MODEL_SHAPES["Flux"],)),
    "plain": Site(affine=False),
    "fp32-parameters": Site(parameter_dtype=torch.float32),
    "parameters-before": Site(params_axis=-2),
    "parameters-after": Site(norm_axis=-2),
}

CASES = [case for variant, site in SITES.items() for case in _cases_at(variant, site)]
