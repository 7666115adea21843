"""Cases of row_norm and row_norm_grad: rms_norm, layer_norm, ada_layer_norm and the residuals."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from normkit.functional.ada_layer_norm import ada_layer_norm
from normkit.functional.residual import gated_residual, residual_norm
from normkit.functional.rms_norm import rms_norm
from normkit.ops.row_norm import ROW_NORM, ROW_NORM_GRAD
from normkit.ops.rules import Operand, shared_along
from normkit.tools.cases import ada_layer_norm as ada
from normkit.tools.cases.ada_layer_norm import EPSILON, MODEL_SHAPES, OTHER_SHAPES
from normkit.tools.cases.case import Case, PeerRun, Sampler, Shape, Step, as_leaf, gradients

# Flux's queries, the keys of a grouped-query model, Wan's norm across heads, then SD3's and Lumina's heads.
HEAD_SHAPES = ((1, 4608, 24, 128), (4, 4096, 2, 128), (1, 4096, 5120), (2, 4096, 24, 64), (1, 4096, 24, 96))
BLOCK_SHAPES = tuple(MODEL_SHAPES[name] for name in ("Flux", "DiT", "SD3", "Wan"))


def eager(*args: Any, stored: Tensor | None = None) -> tuple[Tensor | None, ...]:
    """row_norm's results as a model computes them without normkit. ``stored`` is total as it was rounded."""
    call = ROW_NORM.arguments(*args)
    rows, total = call.x, None
    if call.y is not None:
        rows = total = _residual(call.x, call.y, call.gate)
        if stored is not None:
            rows = total + (stored.to(total) - total).detach()
    if call.norm == "none":
        return None, total, None, None
    # With a float32 scale, Wan normalises x.float() and casts the result back.
    rows = rows if call.scale is None else rows.to(torch.promote_types(rows.dtype, call.scale.dtype))
    out, mean, rstd = ada.eager(rows, *args[3:10])
    return out if out.dtype == torch.float64 else out.to(call.out_dtype or call.x.dtype), total, mean, rstd


def _residual(x: Tensor, y: Tensor, gate: Tensor | None) -> Tensor:
    return (x + (y if gate is None else gate * y)).to(x.dtype)


@dataclass(frozen=True)
class Site:
    """How a model calls one of the functions.

    ``gate``, ``scale`` and ``shift`` say what an operand has a row for: each "sample", each "token" of each
    sample, each "position" that the samples share, or "all" of x. A gate may also be one "number" for a row.
    """

    bench_shapes: tuple[Shape, ...] = ()
    norm: str = "layer"
    layout: str = "dense"
    residual: bool = False
    gate: str | None = None
    scale: str | None = None
    shift: str | None = None
    weight: bool = False
    bias: bool = False
    scale_offset: float = 1.0
    x_dtype: torch.dtype | None = None
    modulation_dtype: torch.dtype | None = None

    def _modulation(self, sampler: Sampler, x: Tensor, kind: str | None) -> Tensor | None:
        if kind is None:
            return None
        *rows, width = x.shape
        if kind == "like x":
            return sampler.normal(x.shape)
        if kind == "number":
            return sampler.normal((*rows, 1), self.modulation_dtype)
        varying = {"sample": range(len(rows) - 1), "token": range(len(rows)), "position": [len(rows) - 1]}
        shape = [size if axis in varying.get(kind, ()) else 1 for axis, size in enumerate(rows)]
        # Models cut these out of one projection, so they are not contiguous.
        return sampler.normal((*shape, 2 * width), self.modulation_dtype, std=0.5)[..., width:]

    def forward_args(self, sampler: Sampler) -> Any:
        x = sampler.activation(sampler.shape, self.layout, self.x_dtype)
        return ROW_NORM.arguments(
            x,
            sampler.normal(x.shape) if self.residual else None,
            self._modulation(sampler, x, self.gate),
            self._modulation(sampler, x, self.scale),
            self._modulation(sampler, x, self.shift),
            weight=sampler.normal(x.shape[-1:], mean=1.0, std=0.3) if self.weight else None,
            bias=sampler.normal(x.shape[-1:], std=0.3) if self.bias else None,
            epsilon=EPSILON,
            norm=self.norm,
            scale_offset=self.scale_offset,
            out_dtype=self.x_dtype and sampler.dtype,
        )

    def backward_args(self, sampler: Sampler) -> Any:
        """What autograd asks for when every operand is trained."""
        x, y, gate, scale, shift, weight, bias, *_ = self.forward_args(sampler)
        normalises = self.norm != "none"
        rstd, mean = ada.statistics(x, self.norm) if normalises else (None, None)
        want_y = y is not None and (gate is not None or y.dtype != x.dtype)
        mask = [normalises, want_y, True, True, self.shift != "like x", True, True]
        return ROW_NORM_GRAD.arguments(
            sampler.normal(x.shape),
            grad_total=sampler.normal(x.shape, x.dtype) if self.residual and normalises else None,
            x=x if normalises else None,
            rstd=rstd,
            mean=mean,
            y=None if gate is None else y,
            gate=gate,
            scale=scale,
            weight=weight,
            bias=bias,
            scale_offset=self.scale_offset,
            shift_shared_axes=[] if shift is None else [a for a in range(x.dim() - 1) if shift.shape[a] == 1],
            shift_dtype=None if shift is None else shift.dtype,
            y_dtype=None if y is None else y.dtype,
            output_mask=mask,
        )


def _backward_peer(*args: Any) -> PeerRun:
    call = ROW_NORM_GRAD.arguments(*args)
    grad, (want_x, want_y, want_gate, *want_others) = call.grad, call.output_mask
    gate, scale, weight, bias = (t if t is None else as_leaf(t) for t in (call.gate, *call[7:10]))
    through_norm: PeerRun = lambda: [grad, None, None, None, None]  # noqa: E731
    if call.x is not None:
        x, shift = (
            as_leaf(call.x),
            None
            if call.shift_dtype is None
            else as_leaf(grad.new_zeros(shared_along(Operand("grad", grad.shape), call.shift_shared_axes))),
        )
        norm = "rms" if call.mean is None else "layer"
        out: Any = eager(
            x, None, None, scale, shift, weight, bias, EPSILON, norm, call.scale_offset, grad.dtype
        )[0]
        through_norm = gradients(out, (x, scale, shift, weight, bias), grad, [True, *want_others])

    def run() -> list[Tensor | None]:
        pd_x: Any
        pd_x, *others = through_norm()
        pd_x = pd_x if call.grad_total is None else pd_x + call.grad_total
        pd_y = (pd_x if gate is None else pd_x * call.gate) if want_y and call.y_dtype else None
        has_gate = want_gate and gate is not None and call.y is not None
        pd_gate = (pd_x * call.y).sum_to_size(gate.shape) if has_gate and gate is not None else None
        return [pd_x if want_x else None, pd_y, pd_gate, *others]

    return run


def _fused_step(*args: Any) -> Tensor | tuple[Tensor, Tensor]:
    call = ROW_NORM.arguments(*args)
    options: dict[str, Any] = {
        "norm": call.norm,
        "scale_offset": call.scale_offset,
        "out_dtype": call.out_dtype,
    }
    if call.norm == "none":
        return gated_residual(*args[:3])
    if call.y is not None:
        return residual_norm(*args[:8], **options)
    if call.scale is not None:
        return ada_layer_norm(call.x, *args[3:8], **options)
    return rms_norm(call.x, call.x.shape[-1:], call.weight, call.epsilon)


def _eager_step(*args: Any, stored: Tensor | None = None) -> Any:
    call = ROW_NORM.arguments(*args)
    if call.y is None and call.scale is None:
        return torch.nn.functional.rms_norm(call.x, call.x.shape[-1:], call.weight, call.epsilon)
    out, total, _, _ = eager(*args, stored=stored)
    return total if out is None else out if total is None else (out, total)


def _npu_rms_norm(*args: Any) -> Any:
    call = ROW_NORM.arguments(*args)
    return torch.ops.npu.npu_rms_norm(call.x, call.weight, call.epsilon)[0]


def _cases_at(variant: str, site: Site) -> list[Case]:
    stored = 1 if site.residual and site.norm != "none" else None
    wide = variant in ("rms", "ada-affine", "residual", "gated")
    shapes = ((2, 19, 3, 128) if variant.startswith("rms") else (2, 37, 384), (3, 50, 33), (1, 3, 20001))
    case = partial(
        Case, verify_shapes=shapes[: 2 + wide], bench_shapes=site.bench_shapes, bench_dtypes=("bf16",)
    )
    step = None
    # The steps of ada_layer_norm and layer_norm go by the names of their own operators.
    if site.bench_shapes and not variant.startswith(("ada", "layer")):
        npu_peer = _npu_rms_norm if variant.startswith("rms") else None
        step = Step(_fused_step, _eager_step, site.bench_shapes, npu_peer=npu_peer)
    return [
        case(
            ROW_NORM,
            variant,
            site.forward_args,
            lambda *a, **k: partial(eager, *a, **k),
            step=step,
            stored=stored,
        ),
        case(ROW_NORM_GRAD, variant, site.backward_args, _backward_peer),
    ]


_rms = partial(Site, norm="rms", weight=True)
_ada = partial(Site, scale="sample", shift="sample")
_residual_norm = partial(_ada, residual=True, gate="sample")
_gated = partial(Site, norm="none", residual=True, gate="sample")
_FLUX, _SD3, _WAN = ((MODEL_SHAPES[name],) for name in ("Flux", "SD3", "Wan"))
_SHORT_ODD_ROWS, _SMALL_GROUPS = (8, 16384, 100), (4096, 4, 768)

SITES = {
    "residual": _residual_norm(BLOCK_SHAPES),
    "residual-fp32-gate": _residual_norm(_WAN, modulation_dtype=torch.float32),
    "residual-fp32-stream": _residual_norm(_FLUX, x_dtype=torch.float32),
    "residual-ungated": _rms(((2, 4096, 4096),), residual=True),
    "gated": _gated(BLOCK_SHAPES),
    "gated-fp32-gate": _gated(_WAN, modulation_dtype=torch.float32),
    "gated-by-row": _gated(gate="number"),
    "gated-per-position": _gated(_SD3, gate="position"),
    "rms": _rms(HEAD_SHAPES),
    "rms-transposed": _rms(HEAD_SHAPES[:2] + HEAD_SHAPES[3:4], layout="transposed"),
    "rms-qkv": _rms(HEAD_SHAPES[:3], layout="qkv"),
    "layer": Site(_FLUX, weight=True, bias=True),
    "ada": _ada((*MODEL_SHAPES.values(), *OTHER_SHAPES.values(), _SHORT_ODD_ROWS, _SMALL_GROUPS)),
    "ada-affine": _ada(_FLUX, weight=True, bias=True),
    "ada-fp32-scale": _ada(_WAN, modulation_dtype=torch.float32),
    "ada-per-token": Site(_FLUX, scale="token", shift="token"),
    "ada-per-position": Site((*_SD3, MODEL_SHAPES["DiT"]), scale="position", shift="position"),
    "ada-shared": Site(((2048, 1, 4096),), scale="all", shift="all"),
    "ada-token-slice": _ada(_SD3, layout="token-slice"),
    # Lumina 2 and Z-Image: x + tanh(gate) * RMS(y), with x as the shift.
    "sandwich": _rms(((1, 4096, 3840),), scale="sample", shift="like x", scale_offset=0.0),
}

CASES = [case for variant, site in SITES.items() for case in _cases_at(variant, site)]
