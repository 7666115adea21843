"""Cases of norm_rope and norm_rope_grad."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from normkit.declarations.norm_rope import MAX_HEAD
from normkit.functional.norm_rope import norm_rope
from normkit.ops.norm_rope import NORM_ROPE, NORM_ROPE_GRAD
from normkit.tools.cases import ada_layer_norm as ada
from normkit.tools.cases.ada_layer_norm import EPSILON
from normkit.tools.cases.case import Args, Case, PeerRun, Sampler, Shape, Step, as_leaf, gradients


def eager(*args: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """norm_rope's results as a model computes them without normkit."""
    call = NORM_ROPE.arguments(*args)
    x, mean, rstd = call.x, None, None
    if call.norm != "none":
        rows = x.flatten(-2) if call.across_heads else x
        rows, mean, rstd = ada.eager(rows, None, None, call.weight, call.bias, call.epsilon, call.norm)
        x = rows.view_as(x)
        if call.across_heads:
            mean, rstd = None if mean is None else mean.unsqueeze(-1), rstd.unsqueeze(-1)
    width = x.shape[-1] if call.rotary_dim == -1 else call.rotary_dim
    cos, sin, head = call.cos, call.sin, x[..., :width]
    if call.interleaved:
        first, second = torch.unflatten(head, -1, (width // 2, 2)).unbind(-1)
        turned = torch.stack([-second, first], -1).flatten(-2)
    else:
        turned = torch.cat([-head[..., width // 2 :], head[..., : width // 2]], -1)
    if cos.shape[-1] != width:
        cos, sin = (
            t.repeat_interleave(2, -1) if call.interleaved else torch.cat([t, t], -1) for t in (cos, sin)
        )
    out = (head * cos + turned * sin).to(x.dtype)
    return out if width == x.shape[-1] else torch.cat([out, x[..., width:]], -1), mean, rstd


@dataclass(frozen=True)
class Site:
    """How a model normalises and turns its queries. A shape is ``[B, S, N, D]``, as it lies in memory."""

    bench_shapes: tuple[Shape, ...] = ()
    norm: str = "rms"
    layout: str = "dense"
    heads_first: bool = False
    """Whether a transposed x is copied, so that it is ``[B, N, S, D]`` in memory too."""
    interleaved: bool = True
    across_heads: bool = False
    partial: bool = False
    tables: str = "position"
    """They have a row for each "position", each "token" of each sample, or each "head" of those."""
    complex_tables: bool = False
    """Whether they have an entry for each pair, in turns with the other table's."""
    table_dtype: torch.dtype | None = torch.float32

    def forward_args(self, sampler: Sampler) -> Any:
        *leading, head = (1, *sampler.shape)[-max(len(sampler.shape), 2) :]
        shape = (*leading, head // 128, 128) if head > MAX_HEAD else (*leading, head + head % 2)
        x = sampler.activation(shape, self.layout)
        x = x.contiguous() if self.heads_first else x
        *rows, head = x.shape
        width = max(head // 8 * 2, 2) if self.partial and head else head
        heads_axis = len(rows) - (2 if self.layout == "transposed" and len(rows) > 1 else 1)
        tokens_axis = len(rows) - (1 if self.layout == "transposed" else 2)
        varying = {
            "position": {tokens_axis},
            "token": {*range(len(rows))} - {heads_axis},
            "head": range(len(rows)),
        }
        table_rows = [size if axis in varying[self.tables] else 1 for axis, size in enumerate(rows)]
        angles = sampler.normal((*table_rows, width // (1 + self.complex_tables)), torch.float32, std=3.0)
        tables = torch.stack([angles.cos(), angles.sin()], -1 if self.complex_tables else 0)
        cos, sin = tables.to(self.table_dtype or sampler.dtype).unbind(-1 if self.complex_tables else 0)
        parameters = (rows[-1] * head if self.across_heads else head,)
        weight = sampler.normal(parameters, mean=1.0, std=0.3) if self.norm != "none" else None
        bias = sampler.normal(parameters, std=0.3) if self.norm == "layer" else None
        rotary_dim = width if width < head else -1
        return NORM_ROPE.arguments(
            x, cos, sin, weight, bias, EPSILON, self.norm, self.interleaved, rotary_dim, self.across_heads
        )

    def backward_args(self, sampler: Sampler) -> Args:
        call = self.forward_args(sampler)
        saved: Args = (None, None, None)
        if self.norm != "none":
            saved = call.x, *ada.statistics(call.x, self.norm, 1 + self.across_heads)
        bias_dtype = None if call.bias is None else call.bias.dtype
        return (
            sampler.normal(call.x.shape),
            call.cos,
            call.sin,
            *saved,
            call.weight,
            *call[7:],
            bias_dtype,
            [True] * 3,
        )


def _backward_peer(*args: Any) -> PeerRun:
    call = NORM_ROPE_GRAD.arguments(*args)
    x = as_leaf(torch.zeros_like(call.grad) if call.x is None else call.x)
    weight = None if call.weight is None else as_leaf(call.weight)
    width = x.shape[-1] * (x.shape[-2] if call.across_heads else 1)
    bias = None if call.bias_dtype is None else as_leaf(x.new_zeros(width))
    norm = "none" if call.x is None else "rms" if call.mean is None else "layer"
    out, _, _ = eager(x, call.cos, call.sin, weight, bias, EPSILON, norm, *call[7:10])
    return gradients(out, (x, weight, bias), call.grad, call.output_mask)


def _fused_step(*args: Any) -> Tensor:
    call = NORM_ROPE.arguments(*args)
    return norm_rope(
        *args[:6],
        norm=None if call.norm == "none" else call.norm,
        interleaved=call.interleaved,
        rotary_dim=None if call.rotary_dim == -1 else call.rotary_dim,
        across_heads=call.across_heads,
    )


def _eager_step(*args: Any) -> Tensor:
    return eager(*args)[0]


def _npu_step(*args: Any) -> Any:
    """The fastest pair that torch_npu has. It rounds the tables to x's dtype, so it is less accurate."""
    call = NORM_ROPE.arguments(*args)
    rows = call.x.flatten(-2) if call.across_heads else call.x
    heads = torch.ops.npu.npu_rms_norm(rows, call.weight, call.epsilon)[0].view(call.x.shape)
    return torch.ops.npu.npu_rotary_mul(
        heads, call.cos, call.sin, "interleave" if call.interleaved else "half"
    )


def _cases_at(variant: str, site: Site) -> list[Case]:
    shapes: tuple[Shape, ...] = ((2, 19, 3, 128), (3, 25, 2, 34))
    shapes += ((1, 3, 160, 128), (1, 2, 3, MAX_HEAD)) * (variant in ("per-head", "across-heads"))
    shapes += ((1, 400, 3, 128),) * site.heads_first
    case = partial(Case, verify_shapes=shapes, bench_shapes=site.bench_shapes, bench_dtypes=("bf16",))
    npu_has_it = (
        site.norm == "rms" and site.tables == "position" and not (site.partial or site.complex_tables)
    )
    step = Step(
        _fused_step,
        _eager_step,
        site.bench_shapes,
        constants=("cos", "sin"),
        npu_peer=_npu_step if npu_has_it else None,
    )
    return [
        case(
            NORM_ROPE,
            variant,
            site.forward_args,
            lambda *args: partial(eager, *args),
            step=step if site.bench_shapes else None,
        ),
        case(NORM_ROPE_GRAD, variant, site.backward_args, _backward_peer),
    ]


SITES = {
    "per-head": Site(((1, 4608, 24, 128), (2, 4096, 24, 64), (1, 4096, 24, 96))),  # Flux, and shorter heads
    "qkv": Site(((1, 4608, 24, 128),), layout="qkv"),  # Flux.2
    "half-split": Site(
        ((2, 4096, 32, 128), (4, 4096, 2, 128)), interleaved=False
    ),  # Qwen3's queries and keys
    "across-heads": Site(((1, 4096, 40, 128), (1, 4096, 64, 128)), across_heads=True),  # Wan, and wider
    "table-per-head": Site(((1, 4096, 32, 64),), across_heads=True, tables="head"),  # LTX
    "complex": Site(((2, 4096, 24, 96),), tables="token", complex_tables=True),  # Lumina 2, Z-Image
    # CogVideoX. Its x is transposed, and normkit.norm_rope hands the operator the dense tensor beneath.
    "layer-norm": Site(((1, 4096, 48, 64),), norm="layer"),
    "transposed": Site(norm="layer", layout="transposed"),
    "heads-first": Site(((1, 4608, 24, 128),), layout="transposed", heads_first=True),
    "partial": Site(interleaved=False, partial=True, table_dtype=None),
    "no-norm": Site(((1, 4608, 24, 128),), norm="none"),
}

CASES = [case for variant, site in SITES.items() for case in _cases_at(variant, site)]
