"""normkit.layer_norm."""

from collections.abc import Sequence

from torch import Tensor

from normkit.ops import checks
from normkit.ops.layer_norm import LAYER_NORM_V3
from normkit.ops.registration import call


def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """A drop-in for ``torch.nn.functional.layer_norm``. weight and bias may each have their own dtype."""
    checks.check_is_tensor("x", x)
    checks.check_is_tensor("weight", weight, optional=True)
    checks.check_is_tensor("bias", bias, optional=True)
    checks.check_floats(x=x, weight=weight, bias=bias)
    checks.check_is_number("eps", eps)
    checks.check_epsilon("eps", eps)
    shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    axes = len(shape)
    if axes == 0 or x.shape[-axes:] != shape:
        raise ValueError(f"normalized_shape must be the last axes of x {list(x.shape)}, got {list(shape)}")
    checks.check_shape("weight", weight, shape, "normalized_shape")
    checks.check_shape("bias", bias, shape, "normalized_shape")
    if x.dim() > checks.MAX_RANK:
        rows = x.flatten(-axes).unsqueeze(0).flatten(0, -2)
        weight, bias = (None if t is None else t.flatten() for t in (weight, bias))
        return layer_norm(rows, rows.shape[-1:], weight, bias, eps).view(x.shape)
    if checks.autocasts_to_float32(x):
        x = checks.widened(x)
    return call(LAYER_NORM_V3, x, _for_operator(weight, x), _for_operator(bias, x), -axes, -axes, eps)


def _for_operator(parameter: Tensor | None, x: Tensor) -> Tensor | None:
    """The operator takes parameters of x's dtype or float32."""
    if parameter is None or parameter.dtype == x.dtype:
        return parameter
    return parameter.to(checks.compute_dtype(x))
