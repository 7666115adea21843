"""The public functions on PyTorch's own operators, for the callers and tensors that have no kernel.

TorchScript compiles these in place of the public functions, and torch.fx traces them. So they keep to what
both understand: no keyword-only argument, and no branch on a tensor outside a function that fx leaves whole.
"""

import sys
from collections.abc import Callable
from typing import Any, Optional, TypeVar

import torch
from torch import Tensor, fx
from torch.nn import functional

from normkit._torch_internals import dispatches_by_itself
from normkit.native import SHORTCUTS
from normkit.ops.norm_rope import rotate

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ORDINARY = (Tensor, torch.nn.Parameter)


def needs_plain_pytorch(x: object, *others: object) -> bool:
    """Whether a call on these tensors must be made of PyTorch's own operators.

    That is so under ``torch.jit.trace``, ``torch.fx.symbolic_trace`` and ``torch.onnx.export``, and for
    nested and sparse tensors and subclasses that would not know our operators.
    """
    if not torch.compiler.is_dynamo_compiling() and SHORTCUTS.all_plain(x, *others):
        return False
    for operand in (x, *others):
        if operand is not None and type(operand) not in _ORDINARY and _is_foreign(operand):
            return True
    if not isinstance(x, Tensor):
        return False
    return x.is_nested or x.layout != torch.strided or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


def _is_foreign(operand: object) -> bool:
    if not isinstance(operand, Tensor):
        return isinstance(operand, fx.Proxy)
    if dispatches_by_itself(operand):
        return True
    # An export to ONNX runs on fake tensors. Importing torch.onnx is slow, and no export runs without it.
    return (
        not torch.compiler.is_dynamo_compiling()
        and "torch.onnx" in sys.modules
        and torch.onnx.is_in_onnx_export()
    )


def only_has_reference(x: Tensor) -> bool:
    """Whether the operators have no kernel for x's dtype or device, so that PyTorch's function is faster."""
    if x.is_cpu:
        return x.dtype == torch.float64 or x.dtype.is_complex
    return x.device.type not in ("npu", "meta")


def scripted_as(plain: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Makes TorchScript compile ``plain`` wherever it meets the decorated function."""

    def decorate(function: _Function) -> _Function:
        function.__prepare_scriptable__ = lambda: plain  # type: ignore[attr-defined]
        return function

    return decorate


@fx.wrap
def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@fx.wrap
def _affine(values: Tensor, factor: Tensor | None, addend: Tensor | None, offset: float = 0.0) -> Tensor:
    """``values * (offset + factor) + addend``, where ``[B..., H]`` means ``[B..., 1, H]``."""
    if factor is not None:
        factor = factor.unsqueeze(-2) if 1 < factor.dim() < values.dim() else factor
        values = values * (_widened(factor) if offset == 0.0 else offset + _widened(factor))
    if addend is not None:
        values = values + (addend.unsqueeze(-2) if 1 < addend.dim() < values.dim() else addend)
    return values


@fx.wrap
def _normalised(x: Tensor, eps: float, norm: str) -> Tensor:
    x = _widened(x)
    if norm == "layer":
        return functional.layer_norm(x, [x.size(-1)], None, None, eps)
    if norm != "rms":
        raise ValueError(f"norm must be one of 'layer', 'rms', got '{norm}'")
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)


@fx.wrap
def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, rotary_dim: int | None) -> Tensor:
    return rotate(x, cos, sin, interleaved, x.size(-1) if rotary_dim is None else rotary_dim)


def ada_layer_norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    norm: str = "layer",
    scale_offset: float = 1.0,
    out_dtype: Optional[torch.dtype] = None,  # noqa: UP045 (TorchScript)
) -> Tensor:
    out = _affine(_affine(_normalised(x, eps, norm), weight, bias), scale, shift, scale_offset)
    return out.to(x.dtype if out_dtype is None else out_dtype)


def gated_residual(x: Tensor, y: Tensor, gate: Tensor | None = None) -> Tensor:
    return (x + _affine(_widened(y), gate, None)).to(x.dtype)


def residual_norm(
    x: Tensor,
    y: Tensor,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    norm: str = "layer",
    scale_offset: float = 1.0,
    out_dtype: Optional[torch.dtype] = None,  # noqa: UP045 (TorchScript)
) -> tuple[Tensor, Tensor]:
    total = gated_residual(x, y, gate)
    return ada_layer_norm(total, scale, shift, weight, bias, eps, norm, scale_offset, out_dtype), total


def norm_rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    norm: str | None = "rms",
    interleaved: bool = True,
    rotary_dim: int | None = None,
    across_heads: bool = False,
) -> Tensor:
    heads = _widened(x)
    if norm is not None:
        rows = _normalised(heads.flatten(-2) if across_heads else heads, eps, norm)
        heads = _affine(rows, weight, bias).reshape_as(x)
    return _rotated(heads, cos, sin, interleaved, rotary_dim).to(x.dtype)


def layer_norm(
    x: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return functional.layer_norm(x, normalized_shape, weight, bias, eps)


def rms_norm(
    x: Tensor, normalized_shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return functional.rms_norm(x, normalized_shape, weight, eps)


def softmax(x: Tensor, dim: int = -1, dtype: Optional[torch.dtype] = None) -> Tensor:  # noqa: UP045
    return torch.softmax(x, dim, dtype=dtype)


def log_softmax(x: Tensor, dim: int = -1, dtype: Optional[torch.dtype] = None) -> Tensor:  # noqa: UP045
    return torch.log_softmax(x, dim, dtype=dtype)
