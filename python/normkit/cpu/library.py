"""Loads libnormkit_cpu.so and calls it. The layouts here mirror op_cpu/normkit_cpu.h."""

import ctypes
import os
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from normkit._startup import NATIVE

PATH = NATIVE / "libnormkit_cpu.so"

_MAX_AXES = 8
_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_PACK_OPERAND = [struct.Struct(f"Pq{rank}q{8 * (_MAX_AXES - rank)}x").pack for rank in range(_MAX_AXES + 1)]
_PACK_PROBLEM = [
    struct.Struct(f"qqqqdd{rank}q{8 * (_MAX_AXES - rank)}x").pack for rank in range(_MAX_AXES + 1)
]
# glibc maps each block of this size afresh, and faulting it in by small pages outlasts the kernel.
_HUGE_PAGE_BYTES = 32 << 20

_forced_isa: str | None = None
_fork_helper: ThreadPoolExecutor | None = None


def _after_fork() -> None:
    # The forking thread's OpenMP team is gone in the child, and libgomp would wait for it for ever.
    # A new thread gets a team of its own.
    global _fork_helper
    _fork_helper = ThreadPoolExecutor(1, "normkit-cpu")


os.register_at_fork(after_in_child=_after_fork)


@cache
def _load() -> ctypes.CDLL:
    # torch is loaded by now, so the library binds to its OpenMP runtime and shares its threads.
    try:
        library = ctypes.CDLL(str(PATH))
    except OSError as error:
        raise RuntimeError(f"normkit's CPU kernels did not load ({error}); reinstall normkit") from error
    library.NkCpuInstructionSet.restype = ctypes.c_char_p
    library.NkCpuAdviseHugePages.argtypes = (ctypes.c_void_p, ctypes.c_int64)
    library.NkCpuAdviseHugePages.restype = None
    return library


def status() -> str | None:
    """None if the kernels can run, else the reason."""
    try:
        _load()
    except RuntimeError as error:
        return str(error)
    return None


@cache
def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that both the library and this processor have, the fastest first."""
    names: list[str] = []
    while name := _load().NkCpuInstructionSet(len(names)):
        names.append(name.decode())
    return tuple(names)


@cache
def _default_isa() -> str:
    return _checked_isa(os.environ.get("NORMKIT_CPU_ISA") or instruction_sets()[0], "NORMKIT_CPU_ISA")


def _checked_isa(name: str, source: str) -> str:
    if name not in instruction_sets():
        raise ValueError(f"{source} must be one of {', '.join(instruction_sets())} here, got {name!r}")
    return name


def instruction_set() -> str:
    """The instruction set in use."""
    return _forced_isa or _default_isa()


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    global _forced_isa
    previous, _forced_isa = _forced_isa, _checked_isa(name, "the instruction set")
    try:
        yield
    finally:
        _forced_isa = previous


def advise_huge_pages(output: Tensor) -> None:
    if output.nbytes >= _HUGE_PAGE_BYTES and os.environ.get("NORMKIT_HUGE_PAGES") != "0":
        _load().NkCpuAdviseHugePages(output.data_ptr(), output.nbytes)


def _pack_operands(tensors: list[Tensor | None]) -> list[bytes | None]:
    """An NkOperand or null for each. The list keeps alive the copy of a tensor whose last axis is strided."""
    operands: list[bytes | None] = [None] * len(tensors)
    for index, tensor in enumerate(tensors):
        if tensor is None:
            continue
        address = tensor.data_ptr()
        if not address:
            if tensor.numel():
                raise ValueError(f"the storage of a tensor of shape {list(tensor.shape)} has been freed")
            continue
        strides = tensor.stride()
        if strides[-1] != 1 and tensor.shape[-1] != 1:
            tensor = tensors[index] = tensor.contiguous()
            address, strides = tensor.data_ptr(), tensor.stride()
        operands[index] = _PACK_OPERAND[len(strides)](address, _DTYPE_CODES[tensor.dtype], *strides)
    return operands


def _call(kernel: str, problem: bytes, tensors: list[Tensor | None]) -> object:
    function = getattr(_load(), kernel)
    if _fork_helper is not None and torch.get_num_threads() > 1:
        return _fork_helper.submit(function, problem, *_pack_operands(tensors)).result()
    return function(problem, *_pack_operands(tensors))


def launch(
    kernel: str,
    shape: Sequence[int],
    group_axes: int,
    epsilon: float,
    scale_offset: float,
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor | None],
) -> None:
    """Run NkCpuRowNorm or NkCpuRowNormGrad. An operand that is None or empty is absent.

    The last axis of each output must be contiguous.
    """
    rank, threads = len(shape), torch.get_num_threads()
    isa = instruction_sets().index(instruction_set())
    problem = _PACK_PROBLEM[rank](isa, threads, rank, group_axes, epsilon, scale_offset, *shape)
    if _call(kernel, problem, [*inputs, *outputs]):
        raise MemoryError(f"normkit's CPU kernels have no memory for their buffers at shape {list(shape)}")
