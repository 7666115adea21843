"""What the build finds out about its machine: the CANN toolkit, the chip, and how many jobs to run."""

import math
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

ROOT = Path(__file__).resolve().parents[1]
# Read as a file, because importing the package would import torch.
cann = SimpleNamespace(**run_path(str(ROOT / "python/normkit/_cann.py")))

ASK_FOR_CHIP = """
import ctypes, sys
ask = ctypes.CDLL(sys.argv[1]).aclrtGetSocName
ask.restype = ctypes.c_char_p
print(ask().decode())
"""


class BuildError(RuntimeError):
    """A step of the build failed, and its own output has been printed; or the build cannot start."""


def is_stand_in(toolkit: Path) -> bool:
    return (toolkit / "lib64/libascsim.so").exists()


def named_toolkit() -> Path | None:
    """The toolkit that ASCEND_HOME_PATH names. One that is too old is refused."""
    home = os.environ.get("ASCEND_HOME_PATH")
    if reason := cann.too_old(cann.version_in_use()):
        raise BuildError(f"ASCEND_HOME_PATH is {home}: {reason}")
    return Path(home).resolve() if home else None


def unsourced_set_env() -> Path | None:
    """The set_env.sh of a toolkit in one of the places where CANN's installer puts it."""
    roots = ("/usr/local/Ascend", os.path.expanduser("~/Ascend"))
    scripts = (Path(root, name, "set_env.sh") for root in roots for name in ("cann", "ascend-toolkit"))
    return next(filter(os.path.exists, scripts), None)


def chip(toolkit: Path) -> str | None:
    """This machine's NPU. It is asked in another process, since the runtime may crash without a driver."""
    command = [sys.executable, "-I", "-c", ASK_FOR_CHIP, str(toolkit / "lib64/libascendcl.so")]
    with suppress(subprocess.SubprocessError):
        printed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
        return next((line for line in printed.splitlines() if line.startswith("Ascend")), None)
    return None


def compute_units(toolkit: Path, soc: str | None = None) -> list[str]:
    """Those that ASCEND_COMPUTE_UNIT asks for, else that of `soc`. None at all leaves it to the project."""
    units = os.environ.get("ASCEND_COMPUTE_UNIT", "").replace(",", " ").replace(";", " ").split()
    if soc and not units:
        units = [cann.compute_unit(soc) or soc]
    found = cann.version(toolkit)
    for unit in units:
        if unit not in cann.COMPUTE_UNITS:
            known = ", ".join(cann.COMPUTE_UNITS)
            raise BuildError(f"normkit has no kernels for {unit}; ASCEND_COMPUTE_UNIT may name {known}")
        if cann.is_older(found, needed := cann.COMPUTE_UNITS[unit][1]):
            raise BuildError(f"this CANN is {found}, and {unit} needs {needed} or later")
    return units


def usable_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """A container sees all of its host's processors, however small its quota."""
    count = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        with suppress(OSError, ValueError):  # v2 says "max" for no quota, and v1 says -1
            quota, period = (int(word) for name in files for word in (cgroup / name).read_text().split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count
