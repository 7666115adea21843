"""One Ascend C source file on the simulated chip, with no OpDef or tiling code around it."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from normkit import aclnn
from normkit.aclnn.sim import launching

_INPUT, _OUTPUT, _IN_PLACE, _WORKSPACE, _TILING = range(5)
_SYSTEM_WORKSPACE_BYTES = 16 << 20
# Those of the stand-in toolkit's ASCConfig.cmake, so that a kernel is modelled alike however it is built.
_FLAGS = (
    *("-std=c++17", "-O1", "-g1", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"),
    *("-fno-exceptions", "-fsanitize-coverage=trace-pc"),
)


class _Argument(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("role", ctypes.c_int32),
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_uint64),
    )


def _argument(name: str, role: int, tensor: Tensor | None) -> _Argument:
    if tensor is None:
        return _Argument(name.encode(), role, None, 0)
    if not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be a contiguous CPU tensor, got strides {tensor.stride()} on {tensor.device}"
        )
    return _Argument(name.encode(), role, tensor.data_ptr(), tensor.numel() * tensor.element_size())


def _run(command: list[str], source: Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise ValueError(f"{source} does not compile:\n{done.stderr}")


class KernelFile:
    """Compiles ``source`` with $CXX, or c++. ``options`` go to the compiler, such as "-DDTYPE_X=half"."""

    def __init__(self, source: str | os.PathLike[str], options: Iterable[str] = ()) -> None:
        self._source = Path(source)
        self._runtime = aclnn.sim_library()
        # The simulator reads the library's line tables when it reports a fault, so the file must stay.
        self._folder = tempfile.TemporaryDirectory(prefix="normkit-kernel-")
        library = f"{self._folder.name}/kernel.so"
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        include = f"-I{aclnn.TOOLKIT}/include/ascendc"
        link = ["-shared", f"-L{aclnn.TOOLKIT}/lib64", "-lascsim", f"-Wl,-rpath,{aclnn.TOOLKIT}/lib64"]
        _run(
            [*compiler, *_FLAGS, include, *options, "-xc++", str(source), *link, "-o", library], self._source
        )
        self._library = ctypes.CDLL(library, mode=ctypes.RTLD_LOCAL)

    def launch(
        self,
        entry: str,
        inputs: Mapping[str, Tensor | None],
        outputs: Mapping[str, Tensor | None],
        *,
        cores: int = 1,
        tiling: bytes = b"",
        tiling_key: int = 0,
        workspace_bytes: int | None = None,
        batch_mode: bool = True,
        in_place: Iterable[str] = (),
    ) -> None:
        """Call ``entry(inputs..., outputs..., workspace, tiling)`` on the chip that `simulate` chose.

        Outputs start as poison, except those named in ``in_place``. ``workspace_bytes`` is the user's
        part. ``batch_mode`` is tiling's SetScheduleMode(1). Raises `normkit.aclnn.KernelFault`.
        """
        if not hasattr(self._library, entry):
            raise ValueError(f'{self._source} has no extern "C" function {entry}')
        workspace = None
        if workspace_bytes is not None:
            workspace = torch.empty(_SYSTEM_WORKSPACE_BYTES + workspace_bytes, dtype=torch.uint8)
        tiling_data = torch.frombuffer(bytearray(tiling), dtype=torch.uint8) if tiling else None
        kept = set(in_place)
        arguments = [
            *(_argument(name, _INPUT, tensor) for name, tensor in inputs.items()),
            *(_argument(name, _IN_PLACE if name in kept else _OUTPUT, t) for name, t in outputs.items()),
            _argument("workspace", _WORKSPACE, workspace),
            _argument("the tiling data", _TILING, tiling_data),
        ]
        self._runtime.ascsim_launch.restype = ctypes.c_char_p
        with launching() as soc:
            fault = self._runtime.ascsim_launch(
                entry.encode(),
                getattr(self._library, entry),
                soc,
                (_Argument * len(arguments))(*arguments),
                len(arguments),
                cores,
                ctypes.c_uint64(tiling_key),
                ctypes.c_bool(batch_mode),
            )
        if fault:
            raise aclnn.KernelFault(fault.decode())
