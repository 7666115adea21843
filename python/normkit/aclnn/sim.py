"""Operators on CPU tensors, through real tiling and the Ascend C kernels on the simulated chip."""

import ctypes
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from normkit._startup import NATIVE, SIM_VENDOR
from normkit.aclnn.errors import RUNTIME_ERROR, AclnnError, KernelFault, error_for
from normkit.aclnn.package import Attr, Package
from normkit.choices import Choices

TOOLKIT = NATIVE / "toolkit"
"""The stand-in toolkit: the ASCEND_HOME_PATH with which any op project builds for the simulator."""

_packages: dict[str, Package] = {}


@cache
def sim_library() -> ctypes.CDLL:
    """The stand-in runtime. It is loaded locally, since the real CANN may be in this process too."""
    library = ctypes.CDLL(str(TOOLKIT / "lib64/libascsim.so"), mode=ctypes.RTLD_LOCAL)
    for name in ("take_errors", "soc", "op_defs", "prototypes"):
        getattr(library, "ascsim_host_" + name).restype = ctypes.c_char_p
    for name in ("configure", "configure_thread", "take_log", "constants", "floor_micros"):
        getattr(library, "ascsim_" + name).restype = ctypes.c_char_p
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


_socs: Choices[bytes] = Choices()
_settings: Choices[bytes] = Choices()


@cache
def _default_soc() -> bytes:
    return bytes(sim_library().ascsim_host_soc())


# Threads that Python does not run, such as the virtual NPU's, get the newest block's choices.
_socs.listeners.append(
    lambda: sim_library().ascsim_host_select_soc([_default_soc(), *_socs.open_values()][-1])
)
_settings.listeners.append(lambda: sim_library().ascsim_configure([None, *_settings.open_values()][-1]))


def _check(soc: bytes | None, settings: bytes | None) -> None:
    if refusal := sim_library().ascsim_configure_thread(soc, settings):
        raise ValueError(refusal.decode(errors="replace"))
    sim_library().ascsim_configure_thread(None, None)


@contextmanager
def use_soc(name: str) -> Iterator[None]:
    """Simulate this chip, such as "Ascend910B3", on this thread and on any that has not chosen one itself.

    The default is Ascend910B1.
    """
    _check(name.encode(), None)
    with _socs.choose(name.encode()):
        yield


@contextmanager
def use_settings(text: str) -> Iterator[None]:
    """Likewise for the simulator's settings, written as in ASCSIM_SETTINGS."""
    _check(None, text.encode())
    with _settings.choose(text.encode()):
        yield


@contextmanager
def launching() -> Iterator[bytes]:
    """Give this thread's choices to the launches of the block, and let Ctrl-C stop them. Yields the chip."""
    library, soc = sim_library(), _socs.current()
    # Python handles signals only between calls. A program with a handler of its own may want to go on.
    stops = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    try:
        library.ascsim_configure_thread(soc, _settings.current())
        if stops:
            library.ascsim_stop_on_interrupt(True)
        yield soc or library.ascsim_host_soc()
    finally:
        if stops:
            library.ascsim_stop_on_interrupt(False)
        library.ascsim_configure_thread(None, None)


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
    with launching():
        package.launch(
            op_type, (inputs, attrs, outputs), sim_library(), torch.device("cpu"), lambda: 0, sim_error
        )
