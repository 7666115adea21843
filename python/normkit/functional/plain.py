"""The public functions on PyTorch's own operators, for the callers and tensors that have no kernel.

They have the references' maths and the operators' checks. TorchScript compiles them in place of the public
functions, and torch.fx traces them. So they keep to what both understand: no keyword-only argument, and no
branch on a tensor outside a function that fx leaves whole. A pickled fx module names those functions.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any, Optional, TypeVar

import torch
from torch import Tensor, fx
from torch.nn import functional

from normkit._torch_internals.eager import dispatches_by_itself, transforms_active
from normkit.backend import is_disabled
from normkit.functional.arguments import padded, tables_for
from normkit.native import SHORTCUTS
from normkit.ops import Operator, inference
from normkit.ops.norm_rope import NORM_ROPE, rotate
from normkit.ops.row_maths import affine, normalise
from normkit.ops.row_norm import ROW_NORM

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ORDINARY = (Tensor, torch.nn.Parameter)


def needs_plain_pytorch(x: object, *others: object) -> bool:
    """Whether a call on these tensors must be made of PyTorch's own operators.

    That is so under ``NORMKIT_DISABLE=1``, ``torch.jit.trace``, ``torch.fx.symbolic_trace`` and
    ``torch.onnx.export``, and for nested and sparse tensors and subclasses that would not know our operators.
    """
    if not torch.compiler.is_dynamo_compiling() and SHORTCUTS.all_plain(x, *others):
        return False
    for operand in (x, *others):
        if operand is not None and type(operand) not in _ORDINARY and _is_foreign(operand):
            return True
    if not isinstance(x, Tensor):
        return False
    return is_disabled() or x.is_nested or x.layout != torch.strided or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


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
    lacks_kernel = x.dtype == torch.float64 if x.is_cpu else x.device.type not in ("npu", "meta")
    # Under a transform PyTorch's layer_norm has wrong second derivatives, as in the jvp of a jvp.
    return x.dtype.is_complex or (lacks_kernel and not transforms_active())


def scripted_as(plain: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Makes TorchScript compile ``plain`` wherever it meets the decorated function."""

    def decorate(function: _Function) -> _Function:
        function.__prepare_scriptable__ = lambda: plain  # type: ignore[attr-defined]
        return function

    return decorate


def check(operator: Operator, *args: Any) -> None:
    """The operator's checks, on operands as the public function shapes them."""
    call = operator.arguments(*args)
    if torch.compiler.is_dynamo_compiling() or call[0].is_nested or call[0].layout != torch.strided:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
        if operator is NORM_ROPE:
            call = operator.arguments(call.x, *tables_for(*call[:3]), *call[3:])
        inputs = [padded(t, call[0].dim(), at) for t, at in zip(call, operator.paddings, strict=False)]
        call = operator.arguments(*inputs, *call[len(inputs) :])
        inference.check(operator.declaration, inference.scope_of(call._asdict()), within_limits=False)


@fx.wrap
def _checked_rows(x: Tensor, others: list[Tensor | None], eps: float) -> Tensor:
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        check(ROW_NORM, x, *others, eps)
    return x


@fx.wrap
def _checked_heads(
    x: Tensor, others: list[Tensor | None], eps: float, norm: str, turned: int, across: bool
) -> Tensor:
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        check(NORM_ROPE, x, *others, eps, norm, True, turned, across)
    return x


@fx.wrap
def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@fx.wrap
def _affine(values: Tensor, factor: Tensor | None, addend: Tensor | None, offset: float = 0.0) -> Tensor:
    """``values * (offset + factor) + addend``, where ``[B..., H]`` means ``[B..., 1, H]``."""
    if factor is not None:
        factor = factor.unsqueeze(-2) if 1 < factor.dim() < values.dim() else factor
        factor = factor if offset == 0.0 else offset + factor.to(values.dtype)
    if addend is not None and 1 < addend.dim() < values.dim():
        addend = addend.unsqueeze(-2)
    return affine(values, factor, addend)


@fx.wrap
def _in_one_dtype(weight: Tensor | None, bias: Tensor | None, x: Tensor) -> list[Tensor | None]:
    """PyTorch's layer norm takes both in x's dtype, or both in float32 beside a 16-bit x."""
    if (weight is None or weight.dtype == x.dtype) and (bias is None or bias.dtype == x.dtype):
        return [weight, bias]
    dtype = torch.promote_types(x.dtype, torch.float32)
    return [None if weight is None else weight.to(dtype), None if bias is None else bias.to(dtype)]


@fx.wrap
def _normalised(x: Tensor, eps: float, norm: str) -> Tensor:
    if norm != "layer" and norm != "rms":
        raise ValueError(f"norm must be one of 'layer', 'rms', got '{norm}'")
    return normalise(_widened(x), eps, norm == "layer")[0]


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
    x = _checked_rows(x, [None, None, scale, shift, weight, bias], eps)
    out = _affine(_affine(_normalised(x, eps, norm), weight, bias), scale, shift, scale_offset)
    # Where the checks cannot run, this refuses an operand that broadcasts x to a larger shape.
    return out.reshape_as(x).to(x.dtype if out_dtype is None else out_dtype)


def gated_residual(x: Tensor, y: Tensor, gate: Tensor | None = None) -> Tensor:
    x = _checked_rows(x, [y, gate, None, None, None, None], 0.0)
    return (x + _affine(_widened(y), gate, None)).reshape_as(x).to(x.dtype)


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
    kind, turned = "none" if norm is None else norm, -1 if rotary_dim is None else rotary_dim
    heads = _widened(
        _checked_heads(x, [cos, sin, weight, bias], eps, kind, turned, across_heads and norm is not None)
    )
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
    vectors = _in_one_dtype(weight, bias, x)
    return functional.layer_norm(x, normalized_shape, vectors[0], vectors[1], eps)


def rms_norm(
    x: Tensor, normalized_shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return functional.rms_norm(x, normalized_shape, weight, eps)


def softmax(x: Tensor, dim: int = -1, dtype: Optional[torch.dtype] = None) -> Tensor:  # noqa: UP045
    return torch.softmax(x, dim, dtype=dtype)


def log_softmax(x: Tensor, dim: int = -1, dtype: Optional[torch.dtype] = None) -> Tensor:  # noqa: UP045
    return torch.log_softmax(x, dim, dtype=dtype)
