"""Argument checks and dtype rules that the operators share."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from normkit._torch_internals import holds, surely, transforms_active

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_RANK = 8


def check_float_dtype(name: str, dtype: object) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {dtype}")


def check_floats(**tensors: Tensor | None) -> None:
    """Every tensor that is given is dense, has a supported dtype and lies on the first one's device."""
    device = None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        check_float_dtype(name, tensor.dtype)
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} must have the layout torch.strided, got {tensor.layout}")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} must be on {device} like {next(iter(tensors))}, got {tensor.device}")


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


def broadcasts_to(shape: Sequence[int], full: Sequence[int]) -> bool:
    """Whether the two have one rank, and each size is the full one or 1."""
    return len(shape) == len(full) and all(
        surely(a == 1) or holds(a == b) for a, b in zip(shape, full, strict=True)
    )


def check_shape(name: str, tensor: Tensor | None, shape: Sequence[int], source: str) -> None:
    """The tensor, if given, has the shape that the argument named ``source`` implies."""
    if tensor is not None and not same_sizes(tensor.shape, shape):
        raise ValueError(f"{name} must be {list(shape)} to match {source}, got {list(tensor.shape)}")


def check_alike(**tensors: Tensor) -> None:
    """All have the first one's shape and dtype."""
    (source, first), *others = tensors.items()
    for name, tensor in others:
        check_shape(name, tensor, first.shape, source)
        check_dtype(name, tensor, first.dtype)


def check_statistics(shape: Sequence[int], rstd: Tensor | None, mean: Tensor | None) -> None:
    """What a forward saved for a gradient operator that has been given x."""
    if rstd is None:
        raise ValueError("rstd must be given with x, got None")
    for name, statistic in (("rstd", rstd), ("mean", mean)):
        check_shape(name, statistic, shape, "x")
        check_dtype(name, statistic, torch.float32, torch.float64)


def check_absent(when: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} must be None {when}")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_epsilon(name: str, value: float) -> None:
    if not 0 <= value < float("inf"):
        raise ValueError(f"{name} must be finite and not negative, got {value}")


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


def dense_like(tensor: Tensor, dtype: torch.dtype | None = None, wanted: bool = True) -> Tensor:
    """An uninitialised contiguous tensor of the same shape, or [0] if it is not wanted."""
    # torch_npu's empty_like keeps a private format, which no kernel here can write.
    return tensor.new_empty(tensor.shape if wanted else 0, dtype=dtype)


def gradient_like(operand: Tensor | None, wanted: bool, sibling: Tensor) -> Tensor:
    """An uninitialised gradient: [0] if it is not wanted, and float32 [0] for an absent operand."""
    return sibling.new_empty(0, dtype=torch.float32) if operand is None else dense_like(operand, None, wanted)


def gradient_of_unseen(
    shape: Sequence[int], dtype: torch.dtype | None, wanted: bool, sibling: Tensor
) -> Tensor:
    """The same for an operand that a gradient operator is not given. Without a dtype it is absent."""
    return sibling.new_empty(shape if wanted and dtype is not None else 0, dtype=dtype or torch.float32)
