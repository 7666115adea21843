"""Argument checks and dtype rules that the operators share."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_RANK = 8
_NUMBER_TYPES = (float, int, torch.SymFloat)
_FLOAT_NAMES = "float32, float16, bfloat16 or float64"


def check_is_tensor(name: str, value: object, *, optional: bool = False) -> None:
    if not isinstance(value, Tensor) and not (optional and value is None):
        raise TypeError(f"{name} must be a Tensor{' or None' * optional}, got {type(value).__name__}")


def check_is_number(name: str, value: object) -> None:
    if not isinstance(value, _NUMBER_TYPES):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")


def check_float_dtype(name: str, dtype: object) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be {_FLOAT_NAMES}, got {dtype}")


def check_floats(**tensors: Tensor | None) -> None:
    """Every tensor that is given has a supported dtype and lies on the first one's device."""
    device = None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if tensor.dtype not in FLOAT_DTYPES:
            check_float_dtype(name, tensor.dtype)
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} must be on {device} like {next(iter(tensors))}, got {tensor.device}")


def check_dtype(name: str, tensor: Tensor | None, *allowed: torch.dtype) -> None:
    if tensor is not None and tensor.dtype not in allowed:
        expected = " or ".join(map(str, dict.fromkeys(allowed)))
        raise TypeError(f"{name} must be {expected}, got {tensor.dtype}")


def check_rank(name: str, tensor: Tensor, least: int) -> None:
    if not least <= tensor.dim() <= MAX_RANK:
        raise ValueError(f"{name} must have {least} to {MAX_RANK} axes, got {list(tensor.shape)}")


def check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...], source: str) -> None:
    """The tensor, if given, has the shape that the argument named ``source`` implies."""
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} must be {list(shape)} to match {source}, got {list(tensor.shape)}")


def check_alike(**tensors: Tensor) -> None:
    """All have the first one's shape and dtype."""
    (source, first), *others = tensors.items()
    for name, tensor in others:
        check_shape(name, tensor, first.shape, source)
        check_dtype(name, tensor, first.dtype)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_epsilon(name: str, value: float) -> None:
    if not 0 <= value < float("inf"):
        raise ValueError(f"{name} must be finite and not negative, got {value}")


def check_mask(output_mask: Sequence[bool], count: int) -> None:
    if len(output_mask) != count:
        raise ValueError(f"output_mask must have {count} entries, got {len(output_mask)}")


def wrap_axis(name: str, axis: int, rank: int) -> int:
    """The axis as a number from 0; negative ones count from the end."""
    if not -rank <= axis < rank:
        raise ValueError(f"{name} must be from {-rank} to {rank - 1} for {rank} axes, got {axis}")
    return axis % rank


def compute_dtype(*tensors: Tensor | None) -> torch.dtype:
    """The dtype of the arithmetic and of row statistics: float32, unless an operand is float64."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(compute_dtype(tensor))


def autocasts_to_float32(x: Tensor) -> bool:
    """PyTorch's autocast runs layer_norm and softmax in float32 on these devices, but not on the CPU."""
    return x.device.type in ("npu", "cuda") and torch.is_autocast_enabled(x.device.type)


def dense_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised contiguous tensor of the same shape."""
    # empty_like takes half the time, but torch_npu's keeps a private format, which no kernel here can write.
    if tensor.is_cpu:
        return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)
    return tensor.new_empty(tensor.shape, dtype=dtype)


def gradient_like(operand: Tensor | None, wanted: bool, sibling: Tensor) -> Tensor:
    """An uninitialised gradient: [0] if it is not wanted, and float32 [0] for an absent operand."""
    if operand is None:
        return sibling.new_empty(0, dtype=torch.float32)
    return dense_like(operand) if wanted else operand.new_empty(0)
