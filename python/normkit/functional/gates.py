"""normkit.gated_activation and normkit.gated_rms_norm."""

import torch
from torch import Tensor, fx

from normkit.functional import plain
from normkit.functional.arguments import explain
from normkit.functional.layout import run_on_rows
from normkit.ops.gated_norm import GATED_NORM, activate, x_and_gate
from normkit.ops.row_maths import affine, normalise


@fx.wrap
def _in_plain_pytorch(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float, norm: str, activation: str, first: bool
) -> Tensor:
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        plain.check(GATED_NORM, x, gate, weight, eps, norm, activation, first)
    rows, gates = x_and_gate(x.to(torch.promote_types(x.dtype, torch.float32)), gate, first)
    if norm == "rms":
        rows = affine(normalise(rows, eps, centred=False)[0], weight)
    return (rows * activate(gates, activation)).to(x.dtype)


def _plain_activation(
    x: Tensor, gate: Tensor | None, activation: str = "silu", gate_first: bool = True
) -> Tensor:
    return _in_plain_pytorch(x, gate, None, 0.0, "none", activation, gate_first)


def _plain_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 1e-6, activation: str = "silu"
) -> Tensor:
    return _in_plain_pytorch(x, gate, weight, eps, "rms", activation, True)


@plain.scripted_as(_plain_activation)
def gated_activation(
    x: Tensor, gate: Tensor | None, activation: str = "silu", *, gate_first: bool = True
) -> Tensor:
    """``x * activation(gate)`` in x's dtype, fused, forward and backward.

    Args:
        gate: Of x's shape. With None, x is ``[..., 2H]`` and holds both, as a joint projection gives them.
            Its gradient is then written whole, where two chunks would need a ``cat``.
        activation: "silu", "gelu_tanh" or "sigmoid".
        gate_first: Whether the gate is then the first half, as in ``npu_swiglu``, or the second.
    """
    if plain.needs_plain_pytorch(x, gate):
        return _plain_activation(x, gate, activation, gate_first)
    try:
        return run_on_rows(GATED_NORM, (x, gate), (None, 0.0, "none", activation, gate_first), True)[0]
    except Exception:
        explain(gated_activation, locals())
        raise


@plain.scripted_as(_plain_rms_norm)
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 1e-6, activation: str = "silu"
) -> Tensor:
    """``rms_norm(x) * weight * activation(gate)`` over the last axis, in x's dtype, rounded once.

    gate has x's shape, and weight is ``[H]``. The activations are those of `gated_activation`.
    """
    if plain.needs_plain_pytorch(x, gate, weight):
        return _plain_rms_norm(x, gate, weight, eps, activation)
    try:
        return run_on_rows(GATED_NORM, (x, gate), (weight, eps, "rms", activation, True), True)[0]
    except Exception:
        explain(gated_rms_norm, locals())
        raise
