"""Launches the SIMD kernels of op_cpu/. The layouts mirror op_cpu/normkit_cpu.h."""

import ctypes
import os
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from normkit._startup import NATIVE, left_out
from normkit.declarations import DECLARATIONS

PATH = NATIVE / "libnormkit_cpu.so"

_MAX_RANK = 8
_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int32: 3, torch.int64: 4}
_PACK_TENSOR = [
    struct.Struct("Pii" + f"{rank}q{8 * (_MAX_RANK - rank)}x" * 2).pack for rank in range(_MAX_RANK + 1)
]
_ABSENT = _PACK_TENSOR[0](0, 0, 0)
_Kernel = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64)

_chosen_isa: str | None = None


@cache
def _load() -> ctypes.CDLL:
    # torch is loaded by now, so the library binds to its OpenMP runtime and shares its threads.
    try:
        library = ctypes.CDLL(str(PATH))
    except OSError as error:
        reason = left_out("cpu") or f"normkit's CPU kernels did not load ({error}); reinstall normkit"
        raise RuntimeError(f"{reason}. NORMKIT_BACKEND=reference serves CPU tensors meanwhile") from error
    library.NkCpuInstructionSet.restype = ctypes.c_char_p
    library.NkCpuFindKernel.restype = ctypes.c_void_p
    return library


def status() -> str | None:
    """None if the kernels can run, else the reason."""
    try:
        _load()
    except RuntimeError as error:
        return str(error)
    return None


# The library must be there to notice a fork, after which PyTorch's threads are gone.
os.register_at_fork(before=status)


@cache
def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that both the library and this processor have, the fastest first."""
    names: list[str] = []
    while name := _load().NkCpuInstructionSet(len(names)):
        names.append(name.decode())
    return tuple(names)


def choose_instruction_set(name: str) -> str:
    global _chosen_isa
    if name not in instruction_sets():
        raise ValueError(f"NORMKIT_CPU_ISA must be one of {', '.join(instruction_sets())} here, got {name!r}")
    _load().NkCpuUseInstructionSet(instruction_sets().index(name))
    _chosen_isa = name
    return name


def instruction_set() -> str:
    """The instruction set in use."""
    return _chosen_isa or choose_instruction_set(os.environ.get("NORMKIT_CPU_ISA") or instruction_sets()[0])


def kernel_address(op_type: str) -> int:
    """The address of the operator's NkCpuKernel, or 0 if it has none."""
    instruction_set()  # Applies NORMKIT_CPU_ISA before the first call.
    return _load().NkCpuFindKernel(op_type.encode()) or 0


def run(
    op_type: str, inputs: Sequence[Tensor | None], attrs: Sequence[Any], outputs: Sequence[Tensor]
) -> None:
    """Fill the outputs. The arguments are the operator's own, already checked, and may have any strides."""
    tensors = b"".join([_pack_tensor(tensor) for tensor in (*inputs, *outputs)])
    if not (address := kernel_address(op_type)):
        raise RuntimeError(f"{PATH} has no kernel for {op_type}, so it is out of date: install normkit again")
    if _Kernel(address)(tensors, _pack_attributes(op_type, attrs), torch.get_num_threads()):
        raise MemoryError(f"normkit's CPU kernels have no memory for the buffers of {op_type}")


def _pack_tensor(tensor: Tensor | None) -> bytes:
    if tensor is None or not tensor.numel():
        return _ABSENT
    shape = tensor.shape
    rank = len(shape)
    return _PACK_TENSOR[rank](tensor.data_ptr(), _DTYPE_CODES[tensor.dtype], rank, *shape, *tensor.stride())


def _pack_attributes(op_type: str, attrs: Sequence[Any]) -> bytes:
    numbers = [
        declared.choices.index(attr) if declared.choices else _as_number(attr)
        for declared, attr in zip(DECLARATIONS[op_type].attributes, attrs, strict=True)
    ]
    return struct.pack(f"{len(numbers)}d", *numbers)


def _as_number(attr: object) -> float:
    if isinstance(attr, list | tuple):
        attr = attr[0] if attr else -1
    return attr if isinstance(attr, int | float) else 0
