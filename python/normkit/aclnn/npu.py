"""Operators on NPU tensors, through torch_npu: on the tensors' device and its current stream."""

import ctypes
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from normkit import _cann, _startup
from normkit.aclnn.errors import TILING_REFUSED, AclnnError, error_for
from normkit.aclnn.handles import FORMAT_ND
from normkit.aclnn.package import Attr, Package

# NCHW, NHWC, ND, NDHWC, NCDHW and NCL: those whose memory is just what the strides say.
PLAIN_FORMATS = (0, 1, 2, 27, 30, 47)


def _torch_npu() -> Any:
    return import_module("torch_npu")


@cache
def acl() -> ctypes.CDLL:
    library = ctypes.CDLL("libascendcl.so")
    library.aclGetRecentErrMsg.restype = library.aclrtGetSocName.restype = ctypes.c_char_p
    return library


@cache
def runtime() -> ctypes.CDLL:
    """Has aclCreateTensor and its kin."""
    return ctypes.CDLL("libnnopbase.so")


def _soc() -> str:
    return bytes(acl().aclrtGetSocName() or b"an unknown chip").decode()


@cache
def npu_package() -> Package:
    if _startup.NPU_VENDOR is None:
        raise AclnnError(
            "normkit was installed without its NPU kernels. Source the CANN toolkit's set_env.sh, which sets "
            "ASCEND_HOME_PATH, and install normkit again from its sources"
        )
    return Package(_startup.NPU_VENDOR)


@cache
def npu_status() -> str | None:
    """None if normkit's operators can run on an NPU, else the reason."""
    if find_spec("torch_npu") is None:
        return "torch_npu is not installed"
    try:
        if not hasattr(torch, "npu") and not _startup.cann_in_environment():
            return (
                "torch_npu is installed but CANN is not set up: source its set_env.sh, or use `normkit run`"
            )
        if not _torch_npu().npu.is_available():
            return "torch_npu finds no NPU"
        package = npu_package()
        if problem := _cann.load_problem(package.vendor):
            return problem
        soc = _soc()
        if _cann.compute_unit(soc) not in package.compute_units:
            return f"this NPU is {soc}, and the kernels are built only for {', '.join(package.compute_units)}"
        _ = package.library
    except AclnnError as error:
        return str(error)
    except Exception as error:  # torch_npu raises a bare Exception when CANN is set up in part.
        return f"{type(error).__name__}: {error}"
    return None


def npu_name() -> str:
    """The chip, for reports. It says so if the chip is the simulator, whose times are not an NPU's."""
    return f"a virtual {_soc()}" if _startup.on_virtual_npu() else _soc()


@cache
def show_package() -> str | None:
    """Lists the package for CANN again, just before its first use. Returns why CANN may have missed it."""
    vendor = _startup.NPU_VENDOR
    if _startup.SHOWN_LATE:
        _startup.show_to_cann(vendor)
        return "CANN had started before normkit was imported"
    if _startup.show_to_cann(vendor):
        return f"{_startup.PACKAGE_PATH} was overwritten after normkit was imported"
    return None


def _fail(status: int, what: str) -> Exception:
    text = (acl().aclGetRecentErrMsg() or b"").decode(errors="replace").strip()
    if status != TILING_REFUSED and (missed := show_package()):
        text += (
            f"\n{missed}, so CANN may not see normkit's kernels. When the first NPU operator runs, "
            f"the list in {_startup.PACKAGE_PATH} must have {_startup.NPU_VENDOR}. Importing normkit adds it"
        )
        # CANN reports an operator that it cannot find as a null argument, which is not the caller's mistake.
        return AclnnError(str(error_for(status, what, text)))
    return error_for(status, what, text)


def _current_stream() -> int:
    # Reading npu_stream waits until torch_npu's task queue is empty, which keeps our launch in order.
    return int(_torch_npu().npu.current_stream().npu_stream)


@cache
def core_limit_functions() -> list[Any]:
    """CANN's call that gives a thread a stream's core limit, then torch_npu's that say whether the calling
    thread and the queue's need it. A torch_npu without core limits gives None for each."""
    library = ctypes.CDLL(f"{_torch_npu().__path__[0]}/lib/libtorch_npu.so")
    names = [f"_ZN7c10_npu22check_{side}_need_useEPv" for side in ("enqueue", "dequeue")]
    if not all(hasattr(library, name) for name in names):
        return [None] * 3
    getattr(library, names[0]).restype = ctypes.c_bool
    return [acl().aclrtUseStreamResInCurrentThread, *(getattr(library, name) for name in names)]


def _use_core_limit() -> None:
    """As UseCoreLimit in native/npu_launch.cpp does."""
    use, is_new, _ = core_limit_functions()
    if use and is_new(stream := ctypes.c_void_p(_current_stream())) and (status := use(stream)):
        raise _fail(status, use.__name__)


def _in_plain_format(tensor: Tensor | None) -> Tensor | None:
    torch_npu = _torch_npu()
    if tensor is None or int(torch_npu.get_npu_format(tensor)) in PLAIN_FORMATS:
        return tensor
    converted: Tensor = torch_npu.npu_format_cast(tensor, FORMAT_ND)
    return converted


def run_on_npu(
    op_type: str, inputs: Sequence[Tensor | None], attrs: Sequence[Attr], outputs: Sequence[Tensor | None]
) -> None:
    """Launch the operator from Python, to fill `outputs`. All three lists are in OpDef order.

    Raises ValueError at once if the runtime or tiling refuses the arguments.
    """
    if reason := npu_status():
        raise AclnnError(f"normkit's NPU kernels cannot run: {reason}")
    show_package()
    package = npu_package()
    if op_type not in package.signatures:
        raise AclnnError(f"the op package at {package.vendor} has no operator {op_type}")
    devices = {tensor.device for tensor in (*inputs, *outputs) if tensor is not None}
    device = devices.pop()
    if devices or device.type != "npu":
        raise ValueError(
            f"{op_type} needs its tensors on one NPU, got {', '.join(map(str, (device, *devices)))}"
        )
    with _torch_npu().npu.device(device):
        arguments = list(map(_in_plain_format, inputs)), attrs, outputs
        _use_core_limit()
        package.launch(op_type, arguments, runtime(), device, _current_stream, _fail)
