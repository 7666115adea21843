"""normkit info: versions, this machine, and which backends can run."""

import argparse
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import normkit
from normkit import _cann, _startup, cpu, native
from normkit.aclnn import npu_name
from normkit.backend import BACKENDS, backend_status, current_backend
from normkit.ops import OPERATORS
from normkit.tools.cli import UsageError
from normkit.tools.cli.common import print_json


def describe_machine() -> dict[str, Any]:
    """What a measurement depends on."""
    has_kernels = cpu.status() is None
    return {
        "normkit": normkit.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "torch_npu": _installed_version("torch-npu"),
        "cann": _cann.version_in_use(),
        "kernels_built_with": _startup.NPU_VENDOR and _cann.built_with(_startup.NPU_VENDOR),
        "cann_home": os.environ.get("ASCEND_HOME_PATH"),
        "npu": None if backend_status("npu") else npu_name(),
        "cpu": _processor_name(),
        "threads": torch.get_num_threads(),
        "instruction_set": cpu.instruction_set() if has_kernels else None,
        "instruction_sets": list(cpu.instruction_sets()) if has_kernels else [],
    }


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _processor_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return f"{line.partition(':')[2].strip()} ({platform.machine()})"
    return platform.machine()


def run(args: argparse.Namespace) -> int:
    try:
        facts = describe_machine() | {"backend_for_cpu_tensors": current_backend()}
        facts |= {f"native_path_on_{device}": native.status(device) or "ready" for device in ("cpu", "npu")}
    except ValueError as error:
        raise UsageError(str(error)) from error
    facts["operators"] = [operator.name for operator in OPERATORS]
    reasons = {name: backend_status(name) for name in ("npu", *BACKENDS)}
    if args.json:
        backends = {name: {"usable": reason is None, "reason": reason} for name, reason in reasons.items()}
        print_json(facts | {"backends": backends})
        return 0
    for name, reason in reasons.items():
        facts[f"backend {name}"] = "usable" if reason is None else f"not usable: {reason}"
    for key, value in facts.items():
        print(f"{key:25}{(', '.join(value) if isinstance(value, list) else value) or 'none'}")
    return 0
