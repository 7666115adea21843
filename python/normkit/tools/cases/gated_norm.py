"""Cases of gated_norm and gated_norm_grad."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from normkit.functional.gates import gated_activation, gated_rms_norm
from normkit.ops.gated_norm import GATED_NORM, GATED_NORM_GRAD
from normkit.tools.cases import ada_layer_norm as ada
from normkit.tools.cases.ada_layer_norm import EPSILON
from normkit.tools.cases.case import Args, Case, PeerRun, Sampler, Shape, Step, as_leaf, gradients

ACTIVATIONS: dict[str, Any] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def eager(*args: Any) -> tuple[Tensor, Tensor | None]:
    """gated_norm's results as a model computes them without normkit."""
    call = GATED_NORM.arguments(*args)
    x, gate, rstd = call.x, call.gate, None
    if gate is None:
        x, gate = x.tensor_split(2, -1)[:: -1 if call.gate_first else 1]
    if call.norm == "rms":
        x, _, rstd = ada.eager(x, None, None, call.weight, None, call.epsilon, "rms")
    return (x * ACTIVATIONS[call.activation](gate)).to(call.x.dtype), rstd


@dataclass(frozen=True)
class Site:
    """How a model gates. A shape is that of the result."""

    bench_shapes: tuple[Shape, ...] = ()
    activation: str = "silu"
    norm: str = "none"
    gate: str = "dense"
    """A layout of its own, or the "first" or "second" half of x."""

    def forward_args(self, sampler: Sampler) -> Any:
        *rows, width = sampler.shape
        joint = self.gate in ("first", "second")
        x = sampler.activation((*rows, width * (1 + joint)), "dense")
        gate = None if joint else sampler.activation(sampler.shape, self.gate)
        weight = sampler.normal((width,), mean=1.0, std=0.3) if self.norm == "rms" else None
        return GATED_NORM.arguments(
            x, gate, weight, EPSILON, self.norm, self.activation, self.gate != "second"
        )

    def backward_args(self, sampler: Sampler) -> Args:
        call = self.forward_args(sampler)
        rstd = ada.statistics(call.x, "rms")[0] if self.norm == "rms" else None
        grad = sampler.normal((*call.x.shape[:-1], sampler.shape[-1]))
        return grad, call.x, call.gate, rstd, call.weight, call.activation, call.gate_first, [True] * 3


def _backward_peer(*args: Any) -> PeerRun:
    call = GATED_NORM_GRAD.arguments(*args)
    leaves = [None if t is None else as_leaf(t) for t in (call.x, call.gate, call.weight)]
    norm = "none" if call.rstd is None else "rms"
    out, _ = eager(*leaves, EPSILON, norm, call.activation, call.gate_first)
    return gradients(out, leaves, call.grad, call.output_mask)


def _fused_step(*args: Any) -> Tensor:
    call = GATED_NORM.arguments(*args)
    if call.norm == "rms":
        return gated_rms_norm(call.x, call.gate, call.weight, call.epsilon, call.activation)
    return gated_activation(call.x, call.gate, call.activation, gate_first=call.gate_first)


def _eager_step(*args: Any) -> Tensor:
    return eager(*args)[0]


def _npu_step(*args: Any) -> Any:
    """As trainers compose it. npu_swiglu takes only the two halves of one tensor."""
    call = GATED_NORM.arguments(*args)
    x = call.x if call.norm == "none" else torch.ops.npu.npu_rms_norm(call.x, call.weight, call.epsilon)[0]
    return torch.ops.npu.npu_swiglu(x if call.gate is None else torch.cat([call.gate, x], -1), -1)


def _cases_at(variant: str, site: Site) -> list[Case]:
    shapes = (3, 50, 33), (2, 37, 128), (1, 3, 20001)
    case = partial(Case, verify_shapes=shapes, bench_shapes=site.bench_shapes, bench_dtypes=("bf16",))
    npu_peer = _npu_step if site.activation == "silu" else None
    step = Step(_fused_step, _eager_step, site.bench_shapes, npu_peer=npu_peer) if site.bench_shapes else None
    return [
        case(GATED_NORM, variant, site.forward_args, lambda *args: partial(eager, *args), step=step),
        case(GATED_NORM_GRAD, variant, site.backward_args, _backward_peer),
    ]


SITES = {
    "rms": Site(((4096, 32, 128), (4096, 5120)), norm="rms"),  # Qwen3-Next and Qwen3.5; Mamba-2
    "rms-gelu": Site(activation="gelu_tanh", norm="rms", gate="qkv"),
    "silu": Site(((2048, 12288),)),  # Qwen3's MLP
    "halves": Site(((32768, 768),), gate="first"),  # Qwen3-MoE's experts
    "gelu": Site(((2048, 10240),), "gelu_tanh", gate="second"),  # GEGLU in diffusers
    "sigmoid": Site(((4096, 16, 256),), "sigmoid", gate="qkv"),  # Qwen3.5's attention
}

CASES = [case for variant, site in SITES.items() for case in _cases_at(variant, site)]
