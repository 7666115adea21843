"""Cases of ada_layer_norm and ada_layer_norm_grad."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from normkit.functional.ada_layer_norm import ada_layer_norm
from normkit.ops.ada_layer_norm import ADA_LAYER_NORM, ADA_LAYER_NORM_GRAD
from normkit.tools.cases.case import DTYPES, Args, Case, PeerRun, Sampler, Shape, Step, as_leaf, gradients

EPSILON = 1e-6
MODEL_SHAPES: dict[str, Shape] = {
    "DiT": (32, 256, 1152),
    "SD3": (2, 4096, 1536),
    "Flux": (1, 4608, 3072),
    "Wan": (1, 4096, 5120),
    "Flux.2": (1, 4096, 6144),
}
OTHER_SHAPES: dict[str, Shape] = {"text": (1, 77, 3072), "narrow": (64, 1024, 64), "wide": (1, 64, 65536)}


def eager(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = EPSILON,
    norm: str = "layer",
    scale_offset: float = 1.0,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """out, mean and rstd as a model computes them without normkit."""
    mean = None
    if norm == "layer":
        weight, bias = (None if t is None else t.to(x.dtype) for t in (weight, bias))
        out, mean, rstd = torch.native_layer_norm(x, x.shape[-1:], weight, bias, epsilon)
    else:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        rstd = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + epsilon)
        out = (wide * rstd).to(x.dtype)
        out = out if weight is None else out * weight
        out = out if bias is None else out + bias
    if scale is not None and scale.dim() < x.dim():
        scale, shift = scale.unsqueeze(-2), None if shift is None else shift.unsqueeze(-2)
    out = out if scale is None else out * (scale_offset + scale if scale_offset else scale)
    return out if shift is None else out + shift, mean, rstd


def statistics(x: Tensor, norm: str, axes: int = 1) -> tuple[Tensor, Tensor | None]:
    """rstd and mean of the last axes, as a forward would have saved them."""
    x, row = x.double().contiguous(), list(range(-axes, 0))
    mean = x.mean(row, keepdim=True) if norm == "layer" else None
    spread = (x if mean is None else x - mean).square().mean(row, keepdim=True)
    return torch.rsqrt(spread + EPSILON).float(), None if mean is None else mean.float()


@dataclass(frozen=True)
class Site:
    """How a model calls adaptive layer norm."""

    bench_shapes: tuple[Shape, ...] = ()
    bench_dtypes: tuple[str, ...] = tuple(DTYPES)
    norm: str = "layer"
    shift: bool = True
    weight: bool = False
    bias: bool = False
    per_token: bool = False
    scale_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None

    def forward_args(self, sampler: Sampler) -> Args:
        *batch, tokens, width = sampler.shape
        x = sampler.normal(mean=0.3, std=2.0)
        # Models cut scale and shift out of one projection, so neither is contiguous.
        both = sampler.normal((*batch, tokens if self.per_token else 1, 2 * width), self.scale_dtype, std=0.5)
        scale, shift = both[..., :width], both[..., width:] if self.shift else None
        weight = sampler.normal((width,), mean=1.0, std=0.3) if self.weight else None
        bias = sampler.normal((width,), std=0.3) if self.bias else None
        return x, scale, shift, weight, bias, EPSILON, self.norm, 1.0, self.out_dtype

    def backward_args(self, sampler: Sampler) -> Args:
        x, scale, _, weight, bias, *_ = self.forward_args(sampler)
        dy, mask = sampler.normal(dtype=self.out_dtype), [True, True, self.shift, True, True]
        return dy, x, *statistics(x, self.norm), scale, weight, bias, 1.0, mask


def _forward_peer(*args: Any) -> PeerRun:
    return partial(eager, *args[:-1])


def _backward_peer(*args: Any) -> PeerRun:
    dy, x, _, mean, scale, gamma, beta, scale_offset, mask = args
    leaves: list[Any] = [None if t is None else as_leaf(t) for t in (x, scale, scale, gamma, beta)]
    x, scale, shift, gamma, beta = leaves
    out, _, _ = eager(x, scale, shift, gamma, beta, EPSILON, "rms" if mean is None else "layer", scale_offset)
    return gradients(out, leaves, dy, mask)


def _fused_step(*args: Any) -> Tensor:
    *leading, norm, scale_offset, out_dtype = args
    return ada_layer_norm(*leading, norm=norm, scale_offset=scale_offset, out_dtype=out_dtype)


def _eager_step(x: Tensor, scale: Tensor, *rest: Any) -> Tensor:
    # With a float32 scale, Wan normalises x.float() and casts the result back.
    return eager(x.to(scale.dtype), scale, *rest[:-1])[0].to(x.dtype)


def _cases_at(variant: str, site: Site) -> list[Case]:
    case = partial(Case, bench_shapes=site.bench_shapes, bench_dtypes=site.bench_dtypes)
    step = Step(_fused_step, _eager_step, site.bench_shapes) if site.bench_shapes else None
    return [
        case(ADA_LAYER_NORM, variant, site.forward_args, _forward_peer, step=step),
        case(ADA_LAYER_NORM_GRAD, variant, site.backward_args, _backward_peer),
    ]


SITES = {
    "plain": Site((*MODEL_SHAPES.values(), *OTHER_SHAPES.values())),
    "affine": Site(tuple(MODEL_SHAPES.values()), weight=True, bias=True),
    "per-token": Site((MODEL_SHAPES["Flux"],), ("bf16",), per_token=True),
    "fp32-scale": Site((MODEL_SHAPES["Wan"],), ("bf16",), scale_dtype=torch.float32),
    "fp32-out": Site(out_dtype=torch.float32),
    "rms": Site((MODEL_SHAPES["Flux"],), ("bf16",), norm="rms", shift=False, weight=True),
}

CASES = [case for variant, site in SITES.items() for case in _cases_at(variant, site)]
