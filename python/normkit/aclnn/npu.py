"""Operators on NPU tensors, through torch_npu."""

from collections.abc import Sequence

from torch import Tensor

from normkit.aclnn.errors import AclnnError
from normkit.aclnn.package import Attr


def npu_status() -> str | None:
    """None if normkit's operators can run on an NPU, else the reason."""
    return "this build has no torch_npu launcher"


def run_on_npu(
    op_type: str, inputs: Sequence[Tensor | None], attrs: Sequence[Attr], outputs: Sequence[Tensor | None]
) -> None:
    raise AclnnError(npu_status())
