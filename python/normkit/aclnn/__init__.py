"""Calls CANN operators through their aclnn entry points: on the simulator, or on an NPU through torch_npu.

Any project's operators will do: an op package's own op info tells it each signature.
"""

from normkit.aclnn.errors import AclnnError, KernelFault
from normkit.aclnn.npu import npu_name, npu_status, run_on_npu
from normkit.aclnn.sim import (
    TOOLKIT,
    load_sim_package,
    run_on_sim,
    sim_library,
    sim_status,
    use_soc,
)

__all__ = [
    "TOOLKIT",
    "AclnnError",
    "KernelFault",
    "load_sim_package",
    "npu_name",
    "npu_status",
    "run_on_npu",
    "run_on_sim",
    "sim_library",
    "sim_status",
    "use_soc",
]
