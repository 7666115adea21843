"""What a module hides: its hooks, its parts, and what others have put round its forward."""

from types import MethodType
from typing import Any

from torch import nn

from normkit._torch_internals import BEFORE_2_7

REPLICATE = "_replicate_for_data_parallel"


def is_cut(module: nn.Module) -> bool:
    """Whether it has hooks, its own torch.compile, or another library's code round its forward."""
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    ):
        return True
    return is_wrapped(module) or module._compiled_call_impl is not None


def is_wrapped(module: nn.Module) -> bool:
    """Whether another library has put code around the module's forward, as offloading does."""
    forward = module.__dict__.get("forward")
    return forward is not None and (type(forward) is not MethodType or forward.__self__ is not module)


def traceable_namespaces(cls: type) -> tuple[Any, ...]:
    """Where Dynamo can find the forward of a class that is marked allow_in_graph, as diffusers' blocks are.

    Before torch 2.7 it cannot read these, but can look into the class itself.
    """
    namespaces = [vars(base) for base in cls.__mro__]
    depth = next(at for at, namespace in enumerate(namespaces) if "forward" in namespace)
    return () if BEFORE_2_7 else tuple(namespaces[: depth + 1])


def _has_global_hooks() -> bool:
    """With NPU_ASD_ENABLE or PERF_DUMP_CONFIG set, torch_npu replaces ``Module.__call__``, to that effect."""
    tables = nn.modules.module
    return bool(
        nn.Module.__call__ is not nn.Module._wrapped_call_impl
        or tables._global_forward_hooks
        or tables._global_forward_pre_hooks
        or tables._global_backward_hooks
        or tables._global_backward_pre_hooks
    )


def descendants(module: nn.Module) -> list[nn.Module]:
    """``module.modules()`` without the module itself, and several times as fast."""
    found = [module]
    for parent in found:
        if parent._modules:
            found += [child for child in parent._modules.values() if child is not None]
    return found[1:]


def forwards_or_cuts(module: nn.Module) -> tuple[object, ...]:
    """For each of its descendants the class's forward, or None if it cuts a graph.

    Dynamo notices no later hook, nor always a later forward.
    """
    hooked, parts = _has_global_hooks(), descendants(module)
    return tuple([None if hooked or is_cut(part) else getattr(type(part), "forward", ()) for part in parts])
