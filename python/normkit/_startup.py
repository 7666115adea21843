"""What `import normkit` does before it imports torch. It loads no CANN library and starts no device."""

import json
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

NATIVE = Path(__file__).resolve().parent / "_native"
SIM_VENDOR = NATIVE / "sim/vendors/normkit"
PACKAGE_PATH = "ASCEND_CUSTOM_OPP_PATH"
AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
OLDEST_TORCH = "2.6"


def left_out(part: str) -> str | None:
    """Why this install has no "npu", "cpu" or "sim" part, if its build left that out."""
    record = NATIVE / "left_out.json"
    reason = json.loads(record.read_text()).get(part) if record.exists() else None
    return f"normkit was installed without it: {reason}" if reason else None


def on_virtual_npu() -> bool:
    """Whether this process has the stand-in toolkit in place of CANN."""
    home = os.environ.get("ASCEND_HOME_PATH")
    return home is not None and Path(home, "lib64/libascsim.so").exists()


def cann_in_environment() -> bool:
    """Whether torch_npu can be expected to load. Naming the stand-in, to build with it, is not enough."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    real_toolkit = "ASCEND_HOME_PATH" in os.environ and not on_virtual_npu()
    return real_toolkit or any(os.path.exists(f"{path}/libhccl.so") for path in folders)


def _listed_vendors() -> list[Path]:
    return [Path(path).resolve() for path in os.environ.get(PACKAGE_PATH, "").split(":") if path]


def _find_vendor() -> Path | None:
    """The op package for NPU tensors: this install's own, else one from the .run installer."""
    own = SIM_VENDOR if on_virtual_npu() else NATIVE / "npu/vendors/normkit"
    installed = (path for path in _listed_vendors() if path.name == "normkit" and path != SIM_VENDOR)
    return next(
        (path for path in (own, *installed) if os.path.exists(path / "op_api/lib/libcust_opapi.so")), None
    )


def show_to_cann(vendor: Path | None) -> bool:
    """CANN reads its package path once, at its first operator. Returns whether that may have happened."""
    if vendor is None or vendor in _listed_vendors():
        return False
    os.environ[PACKAGE_PATH] = ":".join(filter(None, [str(vendor), os.environ.get(PACKAGE_PATH)]))
    torch_npu = sys.modules.get("torch_npu")
    return hasattr(torch_npu, "npu") and torch_npu is not None and bool(torch_npu.npu.is_initialized())


def _import_torch() -> None:
    """`import torch` loads an installed torch_npu, and fails if CANN is missing. The CPU backends and
    `normkit run` need no CANN."""
    if (
        "torch" in sys.modules
        or AUTOLOAD in os.environ
        or cann_in_environment()
        or not find_spec("torch_npu")
    ):
        return
    os.environ[AUTOLOAD] = "0"
    try:
        import_module("torch")
    finally:
        del os.environ[AUTOLOAD]


def _require_torch() -> None:
    """An install with --no-deps has not been checked by pip."""
    found = import_module("torch").__version__
    if found < f"{OLDEST_TORCH}.0.dev0":  # torch's version compares by its numbers
        raise ImportError(f"this torch is {found}, and normkit needs {OLDEST_TORCH} or later")


NPU_VENDOR = _find_vendor()
SHOWN_LATE = show_to_cann(NPU_VENDOR)
_import_torch()
_require_torch()
