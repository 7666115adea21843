"""Argument checks and dtype rules that the operators share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._torch_internals.eager import holds, transforms_active

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_RANK = 8


def check_float_dtype(name: str, dtype: object) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {dtype}")


def check_places(tensors: Mapping[str, Tensor | None]) -> None:
    """Each that is given is dense, and lies on the first one's device."""
    device = None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} must have the layout torch.strided, got {tensor.layout}")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} must be on {device} like {next(iter(tensors))}, got {tensor.device}")


def check_floats(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            check_float_dtype(name, tensor.dtype)
    check_places(tensors)


def check_storage(**tensors: Tensor | None) -> None:
    """No view reaches past its storage, as it does once FSDP or an offloader has freed or shrunk that.

    Neither our kernels nor PyTorch's look, so this comes before anything that reads the values.
    """
    if torch.compiler.is_compiling() or transforms_active():
        return
    for name, tensor in tensors.items():
        if tensor is None or type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.numel() == 0:
            continue
        if tensor.is_contiguous():
            span = tensor.numel()
        else:
            span = 1 + sum(
                (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
        needed = (tensor.storage_offset() + span) * tensor.element_size()
        try:
            held = tensor.untyped_storage().nbytes()
        except NotImplementedError:  # One of autograd's wrappers, such as a batched gradient.
            continue
        if held < needed:
            raise ValueError(
                f"{name} {list(tensor.shape)} needs {needed} bytes of storage, got {held}: "
                "its storage has been freed or shrunk"
            )


def check_dtype(name: str, tensor: Tensor | None, *allowed: torch.dtype) -> None:
    if tensor is not None and tensor.dtype not in allowed:
        expected = " or ".join(map(str, dict.fromkeys(allowed)))
        raise TypeError(f"{name} must be {expected}, got {tensor.dtype}")


def check_rank(name: str, tensor: Tensor, least: int, most: int = MAX_RANK) -> None:
    if not least <= tensor.dim() <= most:
        raise ValueError(f"{name} must have {least} to {most} axes, got {list(tensor.shape)}")


def same_sizes(shape: Sequence[int], other: Sequence[int]) -> bool:
    return len(shape) == len(other) and all(holds(a == b) for a, b in zip(shape, other, strict=True))


def check_shape(name: str, tensor: Any, shape: Sequence[int], source: str) -> None:
    """The tensor, if given, has the shape that the argument named ``source`` implies."""
    if tensor is not None and not same_sizes(tensor.shape, shape):
        raise ValueError(f"{name} must be {list(shape)} to match {source}, got {list(tensor.shape)}")


def check_absent(when: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ValueError(f"{name} must be {False if value is True else None} {when}")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_number(name: str, value: float, bound: str = "finite and not negative") -> None:
    in_range = value > -math.inf if bound == "finite" else value > 0 if "positive" in bound else value >= 0
    if not (in_range and value < math.inf):
        raise ValueError(f"{name} must be {bound}, got {value}")


def wrap_axis(name: str, axis: int, rank: int) -> int:
    """The axis as a number from 0; negative ones count from the end."""
    if not -rank <= axis < rank:
        raise ValueError(f"{name} must be from {-rank} to {rank - 1} for {rank} axes, got {axis}")
    return axis % rank


def compute_dtype(arguments: Iterable[object]) -> torch.dtype:
    """The dtype of the arithmetic and of row statistics: float32, unless a tensor or a dtype is float64."""
    for argument in arguments:
        if (argument.dtype if isinstance(argument, Tensor) else argument) is torch.float64:
            return torch.float64
    return torch.float32


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(compute_dtype([tensor]))
