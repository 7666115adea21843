"""Both phases of an aclnn call, made from Python: for the simulator, and on the Python path to an NPU."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref, c_uint64, c_void_p
from dataclasses import dataclass

import torch
from torch import Tensor

from normkit.aclnn.handles import Handles
from normkit.aclnn.package import Attr, Package


@dataclass(frozen=True)
class CtypesLauncher:
    runtime: ctypes.CDLL
    """Has aclCreateTensor and its kin."""
    current_stream: Callable[[], int]
    fail: Callable[[int, str], Exception]
    """Makes the exception for a status and the name of the function that returned it."""

    def __call__(
        self,
        package: Package,
        op_type: str,
        inputs: Sequence[Tensor | None],
        attrs: Sequence[Attr],
        outputs: Sequence[Tensor | None],
        device: torch.device,
    ) -> None:
        signature = package.signatures[op_type]
        passed, attrs, outputs = signature.arrange(inputs, attrs, outputs)
        prepare, launch = package.entry_points(op_type)
        size, executor = c_uint64(), c_void_p()
        with Handles(self.runtime) as handles:
            status = prepare(
                *map(handles.tensor, passed),
                *map(handles.attr, signature.attr_kinds, attrs),
                *map(handles.tensor, outputs),
                byref(size),
                byref(executor),
            )
            if status != 0:
                raise self.fail(status, prepare.__name__)
            workspace = torch.empty(size.value, dtype=torch.uint8, device=device)
            status = launch(c_void_p(workspace.data_ptr()), size, executor, c_void_p(self.current_stream()))
            if status != 0:
                raise self.fail(status, launch.__name__)
