"""NkNormRope and NkNormRopeGrad: a norm of each head or of all of a token's heads, then a rotation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit.ops import checks
from normkit.ops.operator import Derivative, Operator, Outputs, Results
from normkit.ops.registration import register
from normkit.ops.row_maths import affine, normalise, statistics_for_backward
from normkit.ops.row_norm import MAX_ROW_RANK, NORMS, RowNormGrad

MAX_HEAD = 1024


def _pairs(values: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The first and the second channel of each pair."""
    if interleaved:
        return values[..., 0::2], values[..., 1::2]
    half = values.shape[-1] // 2
    return values[..., :half], values[..., half:]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, width: int, back: bool = False) -> Tensor:
    """Turns x's first ``width`` channels, in x's dtype. ``back`` gives the transpose, for the gradient."""
    first, second = _pairs(x[..., :width], interleaved)
    cos_first = cos_second = cos.to(x.dtype)
    sin_first = sin_second = sin.to(x.dtype)
    if cos.shape[-1] == width:
        cos_first, cos_second = _pairs(cos_first, interleaved)
        sin_first, sin_second = _pairs(sin_first, interleaved)
    if back:
        sin_first, sin_second = -sin_second, -sin_first
    turned = [first * cos_first - second * sin_first, second * cos_second + first * sin_second]
    return torch.cat([torch.stack(turned, -1 if interleaved else -2).flatten(-2), x[..., width:]], -1)


def check_tables(source: str, heads: Tensor, cos: Tensor, sin: Tensor, width: int) -> None:
    """The tables can turn the first ``width`` channels of the tensor that is named ``source``."""
    head = heads.shape[-1]
    if width % 2 or not min(2, head) <= width <= head:
        raise ValueError(
            f"rotary_dim must be even and from 2 to the {head} channels of {source}, got {width}"
        )
    if not (
        cos.dim() == heads.dim()
        and checks.broadcasts_to(cos.shape[:-1], heads.shape[:-1])
        and (cos.shape[-1] == width or cos.shape[-1] == width // 2)
    ):
        raise ValueError(
            f"cos must be {[*heads.shape[:-1], width]} or {[*heads.shape[:-1], width // 2]}, with 1 on any "
            f"axis but the last, to match {source} and rotary_dim, got {list(cos.shape)}"
        )
    checks.check_alike(cos=cos, sin=sin)


def _rotary_width(call: "NormRope | NormRopeGrad") -> int:
    return call[0].shape[-1] if call.rotary_dim == -1 else call.rotary_dim


def _check_operands(source: str, call: "NormRope | NormRopeGrad") -> tuple[tuple[int, ...], tuple[int]]:
    """What the two operators share. Returns the shapes of a statistic and of a weight."""
    heads, axes = call[0], 1 + call.across_heads
    checks.check_rank(source, heads, axes, MAX_ROW_RANK)
    if heads.shape[-1] > MAX_HEAD:
        raise ValueError(f"{source} may have at most {MAX_HEAD} channels in a head, got {list(heads.shape)}")
    check_tables(source, heads, call.cos, call.sin, _rotary_width(call))
    width = heads.shape[-2] * heads.shape[-1] if call.across_heads else heads.shape[-1]
    checks.check_shape("weight", call.weight, (width,), source)
    return (*heads.shape[:-axes], *(1,) * axes), (width,)


def _rows(heads: Tensor, across_heads: bool) -> Tensor:
    return heads.flatten(-2) if across_heads else heads


class NormRope(NamedTuple):
    x: Tensor
    cos: Tensor
    sin: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    epsilon: float = 1e-6
    norm: str = "rms"
    interleaved: bool = True
    rotary_dim: int = -1
    across_heads: bool = False

    def allocate(self) -> Outputs:
        statistics, parameters = _check_operands("x", self)
        checks.check_shape("bias", self.bias, parameters, "x")
        checks.check_choice("norm", self.norm, (*NORMS, "none"))
        if self.norm == "none":
            checks.check_absent("without a norm", weight=self.weight, bias=self.bias)
            if self.across_heads:
                raise ValueError("across_heads must be False without a norm")
        dtype = checks.compute_dtype(self)
        return (
            checks.dense_like(self.x),
            self.x.new_empty(statistics if self.norm == "layer" else 0, dtype=dtype),
            self.x.new_empty(statistics if self.norm != "none" else 0, dtype=dtype),
        )

    def reference(self) -> Results:
        heads, mean, rstd = self.x.to(checks.compute_dtype(self)), None, None
        if self.norm != "none":
            rows = _rows(heads, self.across_heads)
            x_hat, mean, rstd = normalise(rows, self.epsilon, centred=self.norm == "layer")
            heads = affine(x_hat, self.weight, self.bias).reshape(heads.shape)
        return rotate(heads, self.cos, self.sin, self.interleaved, _rotary_width(self)), mean, rstd


class NormRopeGrad(NamedTuple):
    """Without x there was no norm. bias is not passed, since no gradient depends on its values."""

    grad: Tensor
    cos: Tensor
    sin: Tensor
    x: Tensor | None = None
    rstd: Tensor | None = None
    mean: Tensor | None = None
    weight: Tensor | None = None
    interleaved: bool = True
    rotary_dim: int = -1
    across_heads: bool = False
    bias_dtype: torch.dtype | None = None
    output_mask: Sequence[bool] = (True,) * 3

    def allocate(self) -> Outputs:
        statistics, parameters = _check_operands("grad", self)
        if self.x is None:
            unused = ("rstd", "mean", "weight", "bias_dtype")
            checks.check_absent("without x", **{name: getattr(self, name) for name in unused})
            if self.across_heads:
                raise ValueError("across_heads must be False without x")
        else:
            checks.check_alike(grad=self.grad, x=self.x)
            checks.check_statistics(statistics, self.rstd, self.mean)
        want_x, want_weight, want_bias = self.output_mask
        return (
            checks.gradient_like(self.grad, want_x, self.grad),
            checks.gradient_like(self.weight, want_weight, self.grad),
            checks.gradient_of_unseen(parameters, self.bias_dtype, want_bias, self.grad),
        )

    def reference(self) -> Results:
        grad = self.grad.to(checks.compute_dtype(self))
        grad = rotate(grad, self.cos, self.sin, self.interleaved, _rotary_width(self), back=True)
        want_x, want_weight, want_bias = self.output_mask
        grad = _rows(grad, self.across_heads)
        x, rstd, mean = (
            None if t is None else _rows(t, self.across_heads) for t in (self.x, self.rstd, self.mean)
        )
        # After the rotation is undone this is a plain norm, and a bias is a shift that all rows share.
        pd_x, _, _, _, pd_bias, pd_weight, _ = RowNormGrad(
            grad,
            x=x,
            rstd=rstd,
            mean=mean,
            weight=self.weight,
            shift_shared_axes=range(grad.dim() - 1),
            shift_dtype=self.bias_dtype,
            output_mask=(want_x, False, False, False, want_bias, want_weight, False),
        ).reference()
        return pd_x, pd_weight, pd_bias


def _save(ctx: Any, call: NormRope, outputs: Outputs) -> None:
    _, mean, rstd = outputs
    ctx.mark_non_differentiable(mean, rstd)
    ctx.epsilon, ctx.across_heads = call.epsilon, call.across_heads
    bias_dtype = None if call.bias is None else call.bias.dtype
    ctx.attrs = call.interleaved, call.rotary_dim, call.across_heads, bias_dtype
    normalised = (None, None) if call.norm == "none" else (call.x, rstd)
    ctx.save_for_backward(
        call.cos, call.sin, *normalised, mean if call.norm == "layer" else None, call.weight
    )


def _backward(ctx: Any, grad: Tensor, *statistic_grads: None) -> Results:
    cos, sin, x, rstd, mean, weight = ctx.saved_tensors
    if x is not None:
        rstd, mean = statistics_for_backward(x, rstd, mean, ctx.epsilon, 1 + ctx.across_heads)
    want_x, _, _, want_weight, want_bias = ctx.needs_input_grad[:5]
    mask = [want_x, want_weight, want_bias]
    pd_x, pd_weight, pd_bias = NORM_ROPE_GRAD(grad, cos, sin, x, rstd, mean, weight, *ctx.attrs, mask)
    return pd_x, None, None, pd_weight, pd_bias


NORM_ROPE = register(
    Operator("norm_rope", NormRope, ("out", "mean", "rstd"), Derivative(_save, _backward, ("cos", "sin")))
)
NORM_ROPE_GRAD = register(Operator("norm_rope_grad", NormRopeGrad, ("pd_x", "pd_weight", "pd_bias")))
