"""Offers normkit's RMS norm to Hugging Face's ``kernels`` library, and keeps that from undoing patch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from normkit.patching.calls import TracedCalls
from normkit.patching.forward import fuse_current_graph, own_copy, patched_forward


class RMSNorm(nn.Module):
    """``kernelize`` binds this forward to the model's own norm module.

    The classes that share a layer name differ in their attributes and casts, so their own forward is traced.
    """

    has_backward = True
    can_torch_compile = True

    def forward(self, hidden_states: Tensor) -> Any:
        if torch.compiler.is_dynamo_compiling():
            fuse_current_graph(True)
            return type(self).forward(self, hidden_states)
        if getattr(vars(self).get("normkit_calls"), "module", None) is not self:
            vars(self)["normkit_calls"] = _Calls(self)
        return vars(self)["normkit_calls"].run(own_copy(type(self).forward), (hidden_states,), {})


class _Calls(TracedCalls):
    def __reduce__(self) -> Any:
        """A copy of the module makes its own."""
        return tuple, ()


class _Repository:
    """Serves the layer from this package, so nothing is downloaded."""

    def load(self) -> type[nn.Module]:
        return RMSNorm

    def __repr__(self) -> str:
        return "normkit's RMSNorm"


def kernel_mapping() -> dict[str, dict[str, Any]]:
    """For ``kernels.register_kernel_mapping`` or ``kernels.use_kernel_mapping``: RMS norms on NPU and CPU."""
    torch.compiler.assume_constant_result(fuse_current_graph)  # type: ignore[no-untyped-call]
    return {
        layer: dict.fromkeys(("npu", "cpu"), _Repository()) for layer in ("RMSNorm", "RMSNormZeroCentered")
    }


def keep_patches_through_train(module: nn.Module) -> None:
    """transformers kernelizes in ``train`` and ``eval``, which drops the forward of a norm with no kernel."""
    if hasattr(type(module), "use_kernels") and "train" not in vars(module):
        vars(module)["train"] = partial(_train_and_restore, module)


def stop_keeping_patches(module: nn.Module) -> None:
    if getattr(vars(module).get("train"), "func", None) is _train_and_restore:
        del vars(module)["train"]


def _train_and_restore(model: nn.Module, mode: bool = True) -> nn.Module:
    result = type(model).train(model, mode)
    for module in model.modules():
        patched = patched_forward(module)
        if patched is not None and patched.active and "forward" not in vars(module):
            patched.install(patched.name, patched.scope, patched.in_place)
    return result
