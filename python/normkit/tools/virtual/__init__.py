"""A virtual NPU: the real torch_npu on the stand-in runtime.

normkit's operators go through tiling and the Ascend C kernels on the simulator. PyTorch's own are computed on
the host, in the same memory.
"""

import os

from normkit._startup import AUTOLOAD
from normkit.aclnn import TOOLKIT


def environment(soc: str | None = None, devices: int | None = None) -> dict[str, str]:
    """This process's environment with the stand-in in place of CANN, to run this package in."""
    libraries = [str(TOOLKIT / "lib64"), os.environ.get("LD_LIBRARY_PATH")]
    settings = {
        "LD_LIBRARY_PATH": ":".join(filter(None, libraries)),
        "ASCEND_HOME_PATH": str(TOOLKIT),
        "ASCEND_OPP_PATH": str(TOOLKIT / "opp"),
        "ASCSIM_SOC": soc,
        "ASCSIM_DEVICES": None if devices is None else str(devices),
        AUTOLOAD: "1",
    }
    return {**os.environ, **{name: value for name, value in settings.items() if value is not None}}
