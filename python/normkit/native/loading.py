"""Loads the compiled libraries, and gives them the operators and the addresses of a device's kernels."""

import ctypes
import os
from collections.abc import Callable
from ctypes import c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from normkit import cpu
from normkit.aclnn import npu
from normkit.backend import CHOSEN_BACKEND
from normkit.choices import Choices
from normkit.declarations import DECLARATIONS
from normkit.native.build import CompileFailed


class Shortcuts:
    """A way into the native path that is cheaper than ``torch.ops``. Dynamo cannot trace it."""

    def __init__(self) -> None:
        self.all_plain: Callable[..., bool] = lambda *operands: False
        """True only if no mode, transform or tracer is on, and each is an ordinary real tensor. Any but the
        first may be None."""
        self.is_usual = self.all_plain
        """The same for one tensor, which no autocast of an NPU may widen either."""
        self.operators: dict[str, Callable[..., Any]] = {
            declaration.name: lambda *arguments: None for declaration in DECLARATIONS.values()
        }
        """By name. Each takes a flag and then all of the op's arguments, and returns its outputs, with None
        for one of shape [0]. It returns None, having done nothing, if the native path does not take the call.

        The flag is True for a public function, whose inputs may lack axes and whose statistics are None. A
        list also gives the order of the axes in which to run it."""


SHORTCUTS = Shortcuts()
PAUSES: Choices[bool] = Choices()

# In the order of AclnnFunctions in npu_launch.cpp.
_HANDLE_FUNCTIONS = [
    f"acl{verb}{kind}" for verb in ("Create", "Destroy") for kind in ("Tensor", "BoolArray", "IntArray")
]


def _open(path: Path) -> ctypes.PyDLL:
    """Its functions keep the GIL, so no two of them run at once."""
    try:
        return ctypes.PyDLL(str(path))
    except OSError as error:
        raise CompileFailed(f"it does not load: {error}") from error


@cache
def _bind(path: Path) -> tuple[ctypes.PyDLL, dict[str, c_void_p]]:
    """The call path, and its record of each operator by type."""
    library = _open(path)
    library.NkBind.restype = library.NkCpuLauncher.restype = c_void_p
    bindings = {}
    for op_type, declaration in DECLARATIONS.items():
        places = [1 if each.padded_at is None else each.padded_at for each in declaration.inputs]
        name, padded_at = f"normkit::{declaration.name}", (ctypes.c_int32 * len(places))(*places)
        follows = ctypes.c_bool(declaration.follows_layout)
        bindings[op_type] = c_void_p(library.NkBind(name.encode(), op_type.encode(), padded_at, follows))

    def follow_blocks() -> None:
        paused = bool(PAUSES.open_values())
        other_backend = any(name != "cpu" for name in CHOSEN_BACKEND.open_values())
        library.NkPause(ctypes.c_bool(paused or other_backend), ctypes.c_bool(paused))

    PAUSES.listeners.append(follow_blocks)
    CHOSEN_BACKEND.listeners.append(follow_blocks)
    follow_blocks()
    if hasattr(library, "NkShortcut"):
        library.NkShortcut.restype = library.NkTest.restype = ctypes.py_object
        for op_type, binding in bindings.items():
            SHORTCUTS.operators[DECLARATIONS[op_type].name] = library.NkShortcut(binding)
        SHORTCUTS.all_plain, SHORTCUTS.is_usual = library.NkTest(0), library.NkTest(1)
    return library, bindings


def _serve(call_path: Path, launcher_of: Callable[[str], int | None], on_npu: bool) -> None:
    library, bindings = _bind(call_path)
    for op_type, binding in bindings.items():
        if launcher := launcher_of(op_type):
            library.NkServe(binding, c_void_p(launcher), ctypes.c_bool(on_npu))


def serve_cpu(call_path: Path) -> None:
    def launcher_of(op_type: str) -> Any:
        kernel = cpu.kernel_address(op_type)
        return kernel and _bind(call_path)[0].NkCpuLauncher(c_void_p(kernel))

    _serve(call_path, launcher_of, on_npu=False)


def serve_npu(call_path: Path, npu_launch: Path) -> None:
    npu.show_package()
    package, make_launcher = npu.npu_package(), _open(npu_launch).NkNpuLauncher
    make_launcher.restype = c_void_p
    runtime = [*(getattr(npu.runtime(), name) for name in _HANDLE_FUNCTIONS), npu.acl().aclGetRecentErrMsg]
    runtime += npu.core_limit_functions()
    tiles_in_queue = ctypes.c_bool(os.environ.get("TASK_QUEUE_ENABLE") == "2")

    def launcher_of(op_type: str) -> Any:
        if op_type not in package.signatures:
            return None
        addresses = [
            ctypes.cast(function, c_void_p) for function in (*package.entry_points(op_type), *runtime)
        ]
        return make_launcher(op_type.encode(), (c_void_p * len(addresses))(*addresses), tiles_in_queue)

    _serve(call_path, launcher_of, on_npu=True)
