"""The native call path: C++ that checks, allocates, launches and records a call in Python's place.

It is compiled on the user's host and loaded by the first call on a device. It gives the same bits as the
Python path, and leaves to that every call that is refused or unusual.
"""

import os
import warnings
from contextlib import AbstractContextManager
from pathlib import Path

from normkit.aclnn.npu import npu_package, npu_status
from normkit.native import build, loading
from normkit.native.build import CompileFailed
from normkit.native.loading import PAUSES, SHORTCUTS

# For each kind of device that has had a call: None, or why the native path does not serve it.
_outcomes: dict[str, str | None] = {}


def paused() -> AbstractContextManager[None]:
    """Within the block every call of the process takes the Python path, to compare or to debug."""
    return PAUSES.choose(True)


def _wanted() -> str | None:
    wanted = os.environ.get("NORMKIT_LAUNCHER") or None
    if wanted not in (None, "native", "ctypes"):
        raise ValueError(f"NORMKIT_LAUNCHER must be 'native' or 'ctypes', got {wanted!r}")
    return wanted


def _libraries(device: str) -> list[build.Library]:
    return [build.call_path(), *([build.npu_launch(npu_package())] if device == "npu" else [])]


def build_now() -> list[Path]:
    """Compiles what this host can use. Returns the cached libraries."""
    libraries = _libraries("cpu" if npu_status() else "npu")
    try:
        build.build(libraries)
    except CompileFailed as error:
        raise CompileFailed(f"normkit's native call path cannot be built: {error}") from error
    for device in [device for device, reason in _outcomes.items() if reason]:
        del _outcomes[device]  # The next call loads it.
    return [library.path for library in libraries]


def status(device: str) -> str | None:
    """None if the native path serves "cpu" or "npu" tensors, or is ready to. Else the reason."""
    if device in _outcomes:
        return _outcomes[device]
    if _wanted() == "ctypes":
        return "NORMKIT_LAUNCHER is ctypes"
    if device == "npu" and (reason := npu_status()):
        return reason
    try:
        cached = all(os.path.exists(library.path) for library in _libraries(device))
    except CompileFailed as error:
        return str(error)
    return None if cached else "it is not compiled yet: run `normkit build`"


def load(device: str) -> None:
    """Lets the native path take the later calls on "cpu" or "npu" tensors, whose kernels can run.

    For the CPU it is compiled only on request: those users may have no use for a minute's wait.
    """
    if device in _outcomes:
        return
    wanted = _wanted()
    if wanted == "ctypes" or (wanted is None and device == "cpu" and status(device)):
        _outcomes[device] = status(device)
        return
    # Meanwhile, other threads take the Python path.
    _outcomes[device] = "it is being loaded"
    try:
        libraries = _libraries(device)
        build.build(libraries)
        (loading.serve_npu if device == "npu" else loading.serve_cpu)(*(each.path for each in libraries))
        _outcomes[device] = None
    except BaseException as error:
        del _outcomes[device]
        if not isinstance(error, CompileFailed):
            raise
        message = f"normkit's native call path cannot be used: {error}"
        if wanted == "native":
            raise CompileFailed(message) from error
        _outcomes[device] = str(error)
        if build.find_compiler() is not None:
            warnings.warn(f"{message}\nUsing the slower Python path.", RuntimeWarning, stacklevel=2)


__all__ = ["SHORTCUTS", "CompileFailed", "build_now", "load", "paused", "status"]
