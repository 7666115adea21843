"""The maths of NkGatedNorm and NkGatedNormGrad."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from normkit.declarations import gated_norm as declared
from normkit.ops import checks
from normkit.ops.operator import Operator, Results
from normkit.ops.row_maths import affine, normalise, normalise_grad

# gelu_tanh(gate) = gate * sigmoid(gate * (_LINEAR + _CUBIC * gate^2))
_LINEAR = 1.5957691216057308
_CUBIC = _LINEAR * 0.044715


def activate(gate: Tensor, activation: str) -> Tensor:
    if activation == "gelu_tanh":
        # PyTorch's own gradient is NaN once the gate's square overflows.
        curve = functional.gelu(gate.clamp(-30.0, 30.0), approximate="tanh")
        return torch.where(gate.abs() < 30.0, curve, gate * (gate > 0))
    return functional.silu(gate) if activation == "silu" else torch.sigmoid(gate)


def _slope(gate: Tensor, activation: str) -> Tensor:
    logit, steepness = gate, torch.ones_like(gate)
    if activation == "gelu_tanh":
        square = gate.clamp(-30.0, 30.0).square()
        logit, steepness = gate * (_LINEAR + _CUBIC * square), _LINEAR + 3 * _CUBIC * square
    share = torch.sigmoid(logit)
    of_share = share * torch.sigmoid(-logit) * steepness
    return of_share if activation == "sigmoid" else share + gate * of_share


def x_and_gate(x: Tensor, gate: Tensor | None, gate_first: bool) -> tuple[Tensor, Tensor]:
    if gate is not None:
        return x, gate.to(x.dtype)
    first, second = x[..., : x.size(-1) // 2], x[..., x.size(-1) // 2 :]
    return (second, first) if gate_first else (first, second)


def _gated_norm(call: Any) -> Results:
    (x, gate), rstd = x_and_gate(call.x.to(checks.compute_dtype(call)), call.gate, call.gate_first), None
    if call.norm != "none":
        x, _, rstd = normalise(x, call.epsilon, centred=False)
    return affine(x, call.weight) * activate(gate, call.activation), rstd


def _gated_norm_grad(call: Any) -> Results:
    grad = call.grad.to(checks.compute_dtype(call))
    x, gate = x_and_gate(call.x.to(grad.dtype), call.gate, call.gate_first)
    x_hat = x if call.rstd is None else x * call.rstd
    pd_gate = affine(grad * x_hat, call.weight) * _slope(gate, call.activation)
    pd_x, pd_weight = grad * activate(gate, call.activation), None
    if call.weight is not None:
        pd_weight = (pd_x * x_hat).sum_to_size(call.weight.shape)
    if call.rstd is not None:
        pd_x = normalise_grad(affine(pd_x, call.weight), x_hat, call.rstd, centred=False)
    if call.gate is None:
        pd_x = torch.cat([pd_gate, pd_x] if call.gate_first else [pd_x, pd_gate], -1)
    results = pd_x, None if call.gate is None else pd_gate, pd_weight
    return [result if wanted else None for result, wanted in zip(results, call.output_mask, strict=True)]


GATED_NORM = Operator(declared.GATED_NORM, _gated_norm)
GATED_NORM_GRAD = Operator(declared.GATED_NORM_GRAD, _gated_norm_grad)
