"""The cpu backend: one call for all the SIMD kernels in op_cpu/. The layouts mirror op_cpu/normkit_cpu.h."""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.cpu import library

_MAX_RANK = 8
_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_PACK_TENSOR = [
    struct.Struct("Pii" + f"{rank}q{8 * (_MAX_RANK - rank)}x" * 2).pack for rank in range(_MAX_RANK + 1)
]
_ABSENT = _PACK_TENSOR[0](0, 0, 0)
_OP_TYPES = frozenset(
    "Nk" + name
    for name in (
        *("RowNorm", "RowNormGrad", "NormRope", "NormRopeGrad", "AdaLayerNorm", "AdaLayerNormGrad"),
        *("LayerNorm", "LayerNormV3", "LayerNormGrad", "LayerNormGradV3"),
    )
)


def has_kernel(op_type: str) -> bool:
    """It does not ask the library, since the other operators must work where that does not load."""
    return op_type in _OP_TYPES


def run(
    op_type: str, inputs: Sequence[Tensor | None], attrs: Sequence[Any], outputs: Sequence[Tensor]
) -> None:
    """Fill the outputs. The arguments are the operator's own, already checked, and may have any strides."""
    tensors = b"".join([_pack_tensor(tensor) for tensor in (*inputs, *outputs)])
    if library.kernel(op_type)(tensors, _pack_attributes(attrs), torch.get_num_threads()):
        raise MemoryError(f"normkit's CPU kernels have no memory for the buffers of {op_type}")


def _pack_tensor(tensor: Tensor | None) -> bytes:
    if tensor is None or not tensor.numel():
        return _ABSENT
    shape = tensor.shape
    rank = len(shape)
    return _PACK_TENSOR[rank](tensor.data_ptr(), _DTYPE_CODES[tensor.dtype], rank, *shape, *tensor.stride())


def _pack_attributes(attrs: Sequence[Any]) -> bytes:
    return struct.pack(f"{len(attrs)}d", *[attr if isinstance(attr, (int, float)) else 0 for attr in attrs])
