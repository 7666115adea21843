"""Offers normkit's RMS norm to Hugging Face's ``kernels`` library."""

from typing import Any

import torch
from torch import Tensor, nn

from normkit import _torch_internals
from normkit.patching.graph.backend import fuse_current_graph
from normkit.patching.norms import is_watched
from normkit.patching.operands import is_ordinary
from normkit.patching.recognition import Recogniser


class RMSNorm(nn.Module):
    """``kernelize`` binds this forward to the model's own norm module.

    The classes that share a layer name differ in their attributes and casts, so their forward decides.
    """

    has_backward = True
    can_torch_compile = True

    def forward(self, hidden_states: Tensor) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if not _torch_internals.is_exporting():
                fuse_current_graph()
        elif is_ordinary(hidden_states) and not is_watched():
            if "normkit_recogniser" not in vars(self):
                vars(self)["normkit_recogniser"] = Recogniser()
            plan, tensors = vars(self)["normkit_recogniser"].plan(self, hidden_states)
            if plan is not None and plan.fused is not None:
                return plan.fused(hidden_states, *tensors.values())
        return type(self).forward(self, hidden_states)


class _Repository:
    """Serves the layer from this package, so nothing is downloaded."""

    def load(self) -> type[nn.Module]:
        return RMSNorm

    def __repr__(self) -> str:
        return "normkit's RMSNorm"


def kernel_mapping() -> dict[str, dict[str, Any]]:
    """For ``kernels.register_kernel_mapping`` or ``kernels.use_kernel_mapping``: RMS norms on NPU and CPU."""
    return {
        layer: dict.fromkeys(("npu", "cpu"), _Repository()) for layer in ("RMSNorm", "RMSNormZeroCentered")
    }
