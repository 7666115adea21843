"""What `compare` needs of PyTorch's dispatcher. No training job depends on these private names."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only as tree_map_only

from normkit._torch_internals import dynamo
from normkit._torch_internals.eager import arguments_of
from normkit.patching.operands import is_ordinary


class Watcher(TorchDispatchMode):
    """Sees each operator of a step. Hooks on modules would cut the patched graphs, and this does not."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A subclass, such as DTensor, goes first. We then see what it does with its own parts.
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        return self.run(operator, args, kwargs or {})

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def name_of(operator: Any) -> str:
    return str(operator.overloadpacket.__name__)


def by_name(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in arguments_of(operator)), args, strict=False)) | kwargs


def is_view(operator: Any) -> bool:
    return operator.is_view or torch.Tag.inplace_view in operator.tags or name_of(operator) == "_unsafe_view"


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple | dict):
        return [
            found
            for item in (value.values() if isinstance(value, dict) else value)
            for found in tensors_in(item)
        ]
    return [value] if is_ordinary(value) else []


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """``torch.utils.swap_tensors`` refuses a tensor that has a view, or that Dynamo has seen."""
    torch._C._swap_tensor_impl(tensor, other)


@contextmanager
def npu_gradients_on_cpu() -> Iterator[None]:
    """torch_npu gives its own operators their gradients only for NPU tensors. Others would get none."""
    npu_autograd = torch._C.DispatchKey.AutogradPrivateUse1

    def as_on_npu(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        # While Dynamo traces, the Python dispatcher would send the call back here.
        with torch._C._DisablePythonDispatcher():
            keys = keys.add(npu_autograd).remove(torch._C.DispatchKey.PythonDispatcher)
            return operator.redispatch(keys, *args, **kwargs)

    with torch.library._scoped_library("npu", "IMPL") as library:
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(npu_autograd.name):
            if name.startswith("npu::"):
                operator = torch._library.utils.lookup_op(name)
                library.impl(operator, partial(as_on_npu, operator), "AutogradCPU", with_keyset=True)
        yield


@contextmanager
def uncompiled() -> Iterator[None]:
    """Under a watcher, the user's ``torch.compile`` would give its code up for good. patch still traces."""
    is_off = dynamo.is_dynamo_off()
    with (
        torch.compiler.set_stance("force_eager"),
        mock.patch.object(dynamo, "is_dynamo_off", return_value=is_off),
    ):
        yield
