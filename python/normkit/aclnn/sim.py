"""Operators on CPU tensors, through real tiling and the Ascend C kernels on the simulated chip."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from normkit._startup import NATIVE, SIM_VENDOR
from normkit.aclnn.ctypes_launcher import CtypesLauncher
from normkit.aclnn.errors import RUNTIME_ERROR, AclnnError, KernelFault, error_for
from normkit.aclnn.package import Attr, Package

TOOLKIT = NATIVE / "toolkit"
"""The stand-in toolkit: the ASCEND_HOME_PATH with which any op project builds for the simulator."""

_packages: dict[str, Package] = {}


@cache
def sim_library() -> ctypes.CDLL:
    """The stand-in runtime. It is loaded locally, since the real CANN may be in this process too."""
    library = ctypes.CDLL(str(TOOLKIT / "lib64/libascsim.so"), mode=ctypes.RTLD_LOCAL)
    for name in ("take_errors", "soc", "op_defs", "prototypes"):
        getattr(library, "ascsim_host_" + name).restype = ctypes.c_char_p
    return library


def _take_errors() -> str:
    return bytes(sim_library().ascsim_host_take_errors() or b"").decode(errors="replace")


def sim_error(status: int, what: str) -> Exception:
    return KernelFault(_take_errors()) if status == RUNTIME_ERROR else error_for(status, what, _take_errors())


def load_sim_package(vendor: str | os.PathLike[str]) -> None:
    """Give the simulator the operators of a `vendors/<name>` folder that the stand-in toolkit built.

    As in CANN, the first package to define an op type keeps it.
    """
    package = Package(Path(vendor).resolve())
    if status := sim_library().ascsim_host_load_package(bytes(package.vendor)):
        raise sim_error(status, "loading an op package")
    for op_type in package.signatures:
        _packages.setdefault(op_type, package)


@cache
def sim_status() -> str | None:
    """None if normkit's operators can run on the simulator, else the reason."""
    if not SIM_VENDOR.is_dir():
        return f"{SIM_VENDOR} is missing: install normkit with pip, or run `make build` in its sources"
    try:
        load_sim_package(SIM_VENDOR)
    except (OSError, AclnnError) as error:
        return str(error)
    return None


def sim_package(op_type: str) -> Package:
    """The package that defines the operator."""
    if op_type not in _packages:
        reason = sim_status()
        if op_type not in _packages:
            raise AclnnError(f"the simulator has no operator {op_type}" + (f": {reason}" if reason else ""))
    return _packages[op_type]


@contextmanager
def use_soc(name: str) -> Iterator[None]:
    """Simulate this chip, such as "Ascend910B3", in the whole process. The default is Ascend910B1."""
    library = sim_library()
    previous = library.ascsim_host_soc()
    if library.ascsim_host_select_soc(name.encode()) != 0:
        raise ValueError(_take_errors())
    try:
        yield
    finally:
        library.ascsim_host_select_soc(previous)


def run_on_sim(
    op_type: str, inputs: Sequence[Tensor | None], attrs: Sequence[Attr], outputs: Sequence[Tensor | None]
) -> None:
    """Fill `outputs` by running the operator on CPU tensors. All three lists are in OpDef order.

    Raises ValueError if the runtime or tiling refuses the arguments, and KernelFault if the kernel breaks a
    rule of the chip.
    """
    for tensor in (*inputs, *outputs):
        if tensor is not None and not tensor.is_cpu:
            raise ValueError(f"the simulator takes CPU tensors, got one on {tensor.device}")
    package = sim_package(op_type)
    launcher = CtypesLauncher(sim_library(), lambda: 0, sim_error)
    launcher(package, op_type, inputs, attrs, outputs, torch.device("cpu"))
