"""The cpu backend: one call for all the SIMD kernels in op_cpu/. The layouts mirror op_cpu/normkit_cpu.h."""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.cpu import library
from normkit.declarations import DECLARATIONS

_MAX_RANK = 8
_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int32: 3, torch.int64: 4}
_PACK_TENSOR = [
    struct.Struct("Pii" + f"{rank}q{8 * (_MAX_RANK - rank)}x" * 2).pack for rank in range(_MAX_RANK + 1)
]
_ABSENT = _PACK_TENSOR[0](0, 0, 0)


def run(
    op_type: str, inputs: Sequence[Tensor | None], attrs: Sequence[Any], outputs: Sequence[Tensor]
) -> None:
    """Fill the outputs. The arguments are the operator's own, already checked, and may have any strides."""
    tensors = b"".join([_pack_tensor(tensor) for tensor in (*inputs, *outputs)])
    if library.kernel(op_type)(tensors, _pack_attributes(op_type, attrs), torch.get_num_threads()):
        raise MemoryError(f"normkit's CPU kernels have no memory for the buffers of {op_type}")


def _pack_tensor(tensor: Tensor | None) -> bytes:
    if tensor is None or not tensor.numel():
        return _ABSENT
    shape = tensor.shape
    rank = len(shape)
    return _PACK_TENSOR[rank](tensor.data_ptr(), _DTYPE_CODES[tensor.dtype], rank, *shape, *tensor.stride())


def _pack_attributes(op_type: str, attrs: Sequence[Any]) -> bytes:
    numbers = [
        declared.choices.index(attr) if declared.choices else attr if isinstance(attr, int | float) else 0
        for declared, attr in zip(DECLARATIONS[op_type].attributes, attrs, strict=True)
    ]
    return struct.pack(f"{len(numbers)}d", *numbers)
