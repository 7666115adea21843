"""Reading single nodes of a Dynamo graph, in which one operation has several spellings."""

import inspect
from typing import Any

import torch
from torch.fx import Node

from normkit.patching.modulation import KERNEL_DTYPES
from normkit.patching.torch_internals import traced_tensor, traced_value

_TORCH_MODULES = ("_operator", "torch", "torch.functional", "torch.nn.functional", "torch._C._nn")
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
_MUTATING_OPERATORS = (
    *("setitem", "delitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
    *("iand", "ior", "ixor", "ilshift", "irshift"),
)


def operation(node: object) -> str | None:
    """The name of a tensor method, a Python operator or one of torch's functions; None for the rest."""
    if not isinstance(node, Node):
        return None
    if node.op == "call_method":
        return str(node.target)
    if node.op == "call_function" and getattr(node.target, "__module__", None) in _TORCH_MODULES:
        return getattr(node.target, "__name__", None)
    return None


def custom_operation(node: object) -> str | None:
    """The name of a ``torch.ops`` call, as ``npu.npu_rms_norm``."""
    if isinstance(node, Node) and getattr(node.target, "__module__", "").startswith("torch._ops."):
        return str(node.target).removesuffix(".default")
    return None


def arguments(node: Node, *names: str) -> list[Any]:
    """The first arguments, however they were passed, with None for those left out."""
    return [node.args[i] if i < len(node.args) else node.kwargs.get(name) for i, name in enumerate(names)]


def either_order(node: object, name: str) -> list[tuple[Any, Any]]:
    """The operands of a plain "add" or "mul", both ways round. Empty for any other node."""
    if not isinstance(node, Node) or operation(node) != name or len(node.args) != 2 or node.kwargs:
        return []
    left, right = node.args
    return [(left, right), (right, left)]


def cast_source(node: object) -> Node | None:
    """What the node casts, if it only changes one of the kernels' dtypes to another."""
    if not isinstance(node, Node) or operation(node) not in _CASTS or not isinstance(node.args[0], Node):
        return None
    before, after = traced_tensor(node.args[0]), traced_tensor(node)
    if before is None or after is None or before.device != after.device:
        return None
    return node.args[0] if before.dtype in KERNEL_DTYPES and after.dtype in KERNEL_DTYPES else None


def exact_casts(node: Any) -> list[Node]:
    """The node and, for as long as it is a cast that loses nothing, what it casts."""
    chain = [node]
    while (source := cast_source(chain[-1])) is not None:
        if traced_value(chain[-1]).dtype not in (torch.float32, traced_value(source).dtype):
            break
        chain.append(source)
    return chain


def is_undisturbed(first: Node, last: Node, known: set[Node]) -> bool:
    """Whether what ``first`` reads can as well be read at ``last``.

    The graph is not functional yet: it holds in-place operations and switches of grad mode.
    """
    node = first
    while node is not last:
        if node not in known and not _is_pure(node):
            return False
        node = node.next
    return True


def _is_pure(node: Node) -> bool:
    if node.op in ("placeholder", "get_attr"):
        return True
    name = operation(node)
    if name is None or name.startswith("_") or name.endswith("_") or name in _MUTATING_OPERATORS:
        return False
    if inspect.isfunction(node.target):
        given = inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
        if given.get("inplace"):
            return False
    return traced_value(node) is not None and node.kwargs.get("out") is None
