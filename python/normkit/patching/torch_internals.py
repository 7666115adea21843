"""Every use that patching makes of PyTorch's private or experimental names."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

_Function = TypeVar("_Function", bound=Callable[..., Any])
Backend = Callable[..., Any]

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

map_instances: Callable[..., Any] = torch.utils._pytree.tree_map_only
without_subclass_overrides: Any = torch._C.DisableTorchFunctionSubclass


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, table) for table in _HOOK_TABLES)


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, "_global" + table) for table in _HOOK_TABLES)


def version_of(tensor: Tensor) -> int:
    """A count that rises with each in-place change. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def without_storage(cls: type[Tensor], like: Tensor, dtype: torch.dtype) -> Any:
    """An instance of a tensor subclass that has a shape, a dtype and a device, but no data."""
    return Tensor._make_wrapper_subclass(cls, like.shape, dtype=dtype, device=like.device)


def surely_equal(left: int | torch.SymInt, right: int | torch.SymInt) -> bool:
    """Compares sizes without specialising a graph on the answer."""
    if isinstance(left, int) and isinstance(right, int):
        return left == right
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(left == right)


def traced_value(node: object) -> Any:
    """What Dynamo recorded as a node's result, or None."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def traced_tensor(node: object) -> Tensor | None:
    """The node's result if it is an ordinary tensor: no DTensor, other subclass or torch.func wrapper."""
    value = traced_value(node)
    return value if type(value) is torch._subclasses.FakeTensor else None


def run_while_tracing(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def wrap_backend_of_current_graph(wrap: Callable[[Backend], Backend]) -> None:
    """Change the backend of the one graph that Dynamo is tracing now. Nothing global is touched."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    graph: Any = InstructionTranslator.current_tx().output
    graph.compiler_fn = wrap(graph.compiler_fn)


def find_backend(backend: str | Backend) -> Backend:
    """The backend that ``torch.compile(backend=...)`` would use."""
    import torch._dynamo

    return _inductor if backend == "inductor" else torch._dynamo.lookup_backend(backend)


def _inductor(graph: fx.GraphModule, inputs: Any, mode: str | None = None, options: Any = None) -> Any:
    import torch._inductor

    of_mode = torch._inductor.list_mode_options(mode) if mode else {}
    return torch._inductor.compile(graph, inputs, {**of_mode, **(options or {})})
