"""Loads libnormkit_cpu.so, and chooses its instruction set."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from normkit._startup import NATIVE, left_out

PATH = NATIVE / "libnormkit_cpu.so"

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


def _choose(name: str, source: str) -> str:
    global _chosen_isa
    if name not in instruction_sets():
        raise ValueError(f"{source} must be one of {', '.join(instruction_sets())} here, got {name!r}")
    _load().NkCpuUseInstructionSet(instruction_sets().index(name))
    _chosen_isa = name
    return name


def instruction_set() -> str:
    """The instruction set in use."""
    return _chosen_isa or _choose(
        os.environ.get("NORMKIT_CPU_ISA") or instruction_sets()[0], "NORMKIT_CPU_ISA"
    )


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    previous = instruction_set()
    _choose(name, "the instruction set")
    try:
        yield
    finally:
        _choose(previous, "the instruction set")


def kernel_address(op_type: str) -> int:
    """The address of the operator's NkCpuKernel, or 0 if it has none."""
    instruction_set()  # Applies NORMKIT_CPU_ISA before the first call.
    return _load().NkCpuFindKernel(op_type.encode()) or 0


def kernel(op_type: str) -> Callable[[bytes, bytes, int], int]:
    return _Kernel(kernel_address(op_type))
