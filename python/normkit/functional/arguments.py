"""Turns what a user may pass into what the operators take, and explains a refusal in the user's terms.

Only the operators check a call that is valid, so that it costs the host little.
"""

import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from normkit.declarations.gated_norm import ACTIVATIONS
from normkit.ops import checks
from normkit.ops.rules import fits_into

NORMS = ("layer", "rms")
_SHAPE_IS_A_TENSOR = "normalized_shape must be sizes, got a Tensor; the weight comes after it"
# torch_npu's transfer_to_npu wraps these in functions that Dynamo refuses.
is_autocast_enabled = inspect.unwrap(torch.is_autocast_enabled)
get_autocast_dtype = inspect.unwrap(torch.get_autocast_dtype)


def cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    checks.check_storage(**{name: tensor})
    return tensor.to(dtype)


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which PyTorch's layer_norm and softmax take x. Autocast widens it on some devices."""
    if x.is_cpu or x.dtype not in (torch.float16, torch.bfloat16):
        return x.dtype
    device = x.device.type
    return torch.float32 if device in ("npu", "cuda") and is_autocast_enabled(device) else x.dtype


def padded(operand: Any, rank: int, at: int | None) -> Any:
    """The operand with axes of 1 added, as its declaration says, if that gives it this rank."""
    if operand is None or at is None:
        return operand
    own = operand.dim()
    if own >= rank or (at == -2 and own not in (1, max(rank - 1, 1))):
        return operand
    return operand.unsqueeze(at) if own == rank - 1 else operand[(None,) * (rank - own)]


def tables_for(x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The tables with one shape and one dtype."""
    if cos.dtype != sin.dtype or cos.dtype == torch.float64 or cos.shape != sin.shape:
        checks.check_floats(x=x, cos=cos, sin=sin)
        # A float64 table would send the whole call to the reference.
        dtype = checks.compute_dtype([x])
        cos, sin = cast("cos", cos, dtype), cast("sin", sin, dtype)
        sizes = [(cos.shape[-axis], sin.shape[-axis]) for axis in range(2, min(cos.dim(), sin.dim()) + 1)]
        if cos.shape[-1:] == sin.shape[-1:] and all(a == b or 1 in (a, b) for a, b in sizes):
            cos, sin = torch.broadcast_tensors(cos, sin)  # type: ignore[no-untyped-call]
    return cos, sin


def as_sizes(normalized_shape: Any) -> Any:
    is_sequence = isinstance(normalized_shape, (tuple, list, fx.Proxy, Sequence))
    return normalized_shape if is_sequence else (normalized_shape,)


def as_rows(x: Tensor, normalized_shape: Any, *parameters: Tensor | None) -> Sequence[Any]:
    """x and the parameters, with the normalised axes joined into one."""
    shape = as_sizes(normalized_shape)
    if len(shape) == 1 and x.shape[-1] == shape[0]:
        return x, *parameters
    named = dict(zip(("weight", "bias")[: len(parameters)], parameters, strict=True))
    _check_normalized_shape(x, shape, named)
    checks.check_storage(x=x, **named)
    return [None if t is None else t.flatten(-len(shape)) for t in (x, *parameters)]


def check_type(name: str, value: Any, kind: object) -> None:
    """As in PyTorch, a NumPy scalar is a number, and so is a tensor of no axes."""
    if type(value) is kind or (
        value is None and kind in (Tensor | None, float | None, int | None, torch.dtype | None)
    ):
        return
    if kind == torch.dtype | None:
        checks.check_float_dtype(name, value)
        return
    is_scalar = isinstance(value, Tensor) and value.dim() == 0
    if kind in (Tensor, Tensor | None):
        fits, expected = isinstance(value, Tensor), "a Tensor" if kind is Tensor else "a Tensor or None"
    elif kind in (float, float | None):
        fits, expected = is_scalar or isinstance(value, (numbers.Real, torch.SymFloat)), "a number"
    elif kind in (int, int | None):
        fits, expected = hasattr(value, "__index__") and not isinstance(value, bool), "an int"
    else:
        fits, expected = kind is not bool or value in (False, True), "a bool"
    if not fits:
        raise TypeError(f"{name} must be {expected}, got {type(value).__name__}")


def explain(function: Callable[..., Any], given: dict[str, Any]) -> None:
    """After a call of a public function has failed: raises for a bad argument, under the user's name for it.

    ``given`` has the arguments as they came. If none is bad in itself, the operator's own error is the one.
    """
    try:
        _check_each(function.__annotations__, given)
    except (TypeError, ValueError) as error:
        raise error from None


def _check_each(kinds: dict[str, Any], given: dict[str, Any]) -> None:
    given = {name: given[name] for name in kinds if name != "return"}
    if isinstance(shape := given.get("normalized_shape"), Tensor) and shape.dim() > 0:
        raise TypeError(_SHAPE_IS_A_TENSOR)
    for name, value in given.items():
        check_type(name, value, kinds[name])
    x, tensors = given["x"], {name: given[name] for name in given if kinds[name] in (Tensor, Tensor | None)}
    checks.check_floats(**tensors)
    checks.check_storage(**tensors)
    if given.get("eps") is not None:
        checks.check_number("eps", given["eps"])
    if "norm" in given:
        checks.check_choice("norm", given["norm"], NORMS if kinds["norm"] is str else (*NORMS, None))
    if "activation" in given:  # Its gate is not shared between rows.
        checks.check_choice("activation", given["activation"], ACTIVATIONS)
        checks.check_shape("gate", given["gate"], x.shape, "x")
        return
    if "normalized_shape" in given:
        parameters = {name: tensor for name, tensor in tensors.items() if name != "x"}
        _check_normalized_shape(x, as_sizes(given["normalized_shape"]), parameters)
    for name in ("gate", "scale", "shift"):
        view = padded(given.get(name), x.dim(), -2)
        if view is None or not 2 <= x.dim() <= checks.MAX_RANK:
            continue
        if not (fits_into(view.shape, x.shape) and (name == "gate" or view.shape[-1] == x.shape[-1])):
            shared = f"{list(x.shape)} with 1 on any axis{' but the last' * (name != 'gate')}"
            per_sample = f"{[*x.shape[:-2], x.shape[-1]]}, " * (x.dim() > 2)
            raise ValueError(
                f"{name} must be {per_sample}[{x.shape[-1]}], or {shared}, to match x, "
                f"got {list(given[name].shape)}"
            )


def _check_normalized_shape(x: Tensor, shape: Sequence[int], parameters: dict[str, Tensor | None]) -> None:
    if any(isinstance(size, Tensor) and size.dim() > 0 for size in shape):
        raise TypeError(_SHAPE_IS_A_TENSOR)
    if not shape or not checks.same_sizes(x.shape[-len(shape) :], shape):
        raise ValueError(f"normalized_shape must be the last axes of x {list(x.shape)}, got {list(shape)}")
    for name, parameter in parameters.items():
        checks.check_shape(name, parameter, shape, "normalized_shape")
