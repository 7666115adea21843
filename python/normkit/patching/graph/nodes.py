"""Reading single nodes of a Dynamo graph. A method, an operator and a function of one name count as one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from normkit._torch_internals.eager import surely
from normkit._torch_internals.graphs import traced_tensor, traced_value
from normkit.patching.operands import KERNEL_DTYPES

_TORCH_MODULES = ("_operator", "torch", "torch.functional", "torch.nn.functional", "torch._C._nn")
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def operation(node: object) -> str | None:
    """The name of a tensor method, a Python operator or one of torch's functions; None for the rest."""
    if not isinstance(node, Node):
        return None
    if node.op == "call_method":
        return str(node.target)
    is_torchs = node.op == "call_function" and getattr(node.target, "__module__", None) in _TORCH_MODULES
    return getattr(node.target, "__name__", "") if is_torchs else None


def custom_operation(node: object) -> str | None:
    """The name of a ``torch.ops`` call, as ``npu.npu_rms_norm``."""
    if isinstance(node, Node) and (getattr(node.target, "__module__", None) or "").startswith("torch._ops."):
        return str(node.target).removesuffix(".default")
    return None


def is_einops(node: Node) -> bool:
    return (getattr(node.target, "__module__", None) or "").startswith("einops.")


def arguments(node: Node, *names: str) -> list[Any]:
    """The first arguments, however they were passed, with None for those left out."""
    named = {_NUMPY_KEYWORDS.get(key, key): value for key, value in node.kwargs.items()}
    return [node.args[i] if i < len(node.args) else named.get(name) for i, name in enumerate(names)]


def in_order(node: object, name: str) -> list[tuple[Any, Any]]:
    """The two operands of a plain "sub", "div" or the like, to loop over. Empty for any other node."""
    if not isinstance(node, Node) or operation(node) != name or len(node.args) != 2 or node.kwargs:
        return []
    return [(node.args[0], node.args[1])]


def either_order(node: object, name: str) -> list[tuple[Any, Any]]:
    """The operands of a plain "add" or "mul", both ways round. Empty for any other node."""
    return [pair for left, right in in_order(node, name) for pair in ((left, right), (right, left))]


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def same_shape(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(surely(a == b) for a, b in zip(left, right, strict=True))


def same_strides(left: Tensor, right: Tensor) -> bool:
    """For tensors of one shape. The stride of an axis of one element means nothing."""
    axes = zip(left.shape, left.stride(), right.stride(), strict=True)
    return all(surely(size == 1) or surely(a == b) for size, a, b in axes)


def same_memory(left: Tensor, right: Tensor) -> bool:
    return left.untyped_storage() is right.untyped_storage()


def is_last_axis(axis: object, node: object) -> bool:
    tensor = traced_tensor(node)
    if isinstance(axis, tuple | list) and len(axis) == 1:
        (axis,) = axis
    return tensor is not None and isinstance(axis, int) and axis in (-1, tensor.dim() - 1)


def cast_source(node: object) -> Node | None:
    """What the node casts, if it only changes one floating-point dtype to another."""
    if not isinstance(node, Node) or operation(node) != "to" or "memory_format" in node.kwargs:
        return None
    source: Any = node.args[0]
    before, after = traced_tensor(source), traced_tensor(node)
    if before is None or after is None or before.device != after.device:
        return None
    floats = (*KERNEL_DTYPES, torch.float64)
    return (
        source if before.dtype != after.dtype and before.dtype in floats and after.dtype in floats else None
    )


def widens(cast: Node) -> bool:
    """Whether a cast loses nothing."""
    return bool(traced_value(cast).itemsize > traced_value(cast.args[0]).itemsize)


def unwidened(node: Any) -> Any:
    """The same values, before any casts that lose nothing."""
    while (source := cast_source(node)) is not None and widens(node):
        node = source
    return node


def with_narrowing_cast(node: Node) -> Node:
    """The cast that rounds the node's result, if nothing else reads that result; else the node."""
    cast = only_user(node)
    return cast if cast is not None and cast_source(cast) is node and not widens(cast) else node


def is_reshape(node: object) -> bool:
    """Whether the node gives its first argument another shape, and keeps the order of the elements."""
    if not isinstance(node, Node) or not node.args:
        return False
    before, after = traced_tensor(node.args[0]), traced_tensor(node)
    if before is None or after is None or before.dtype != after.dtype:
        return False
    if is_einops(node):
        return before.is_contiguous() and after.is_contiguous() and same_memory(before, after)
    return operation(node) in _RESHAPES


def permutation(node: object) -> list[int] | None:
    """For a transpose or a permute, the axis of its argument that each axis of the result is."""
    tensor, name = traced_tensor(node), operation(node)
    if not isinstance(node, Node) or tensor is None or name not in ("transpose", "permute") or node.kwargs:
        return None
    given: Any = node.args[1] if isinstance(node.args[1], tuple | list) else node.args[1:]
    if not tensor.dim() or not all(isinstance(axis, int) for axis in given):
        return None
    axes = [axis % tensor.dim() for axis in given]
    if name == "permute":
        return axes
    swapped = {axes[0]: axes[1], axes[1]: axes[0]}
    return [swapped.get(axis, axis) for axis in range(tensor.dim())]


def same_value(left: Any, right: Any) -> bool:
    """Whether two nodes are one, or are the same arithmetic written out twice."""
    left, right = unwidened(left), unwidened(right)
    if not isinstance(left, Node) or not isinstance(right, Node):
        return bool(left == right)
    if left is right:
        return True
    is_repeatable = left.target is getattr or operation(left) in ("getitem", "sub", "mean", *_RESHAPES)
    if not is_repeatable or (operation(left) or left.target) != (operation(right) or right.target):
        return False
    if left.kwargs != right.kwargs or len(left.args) != len(right.args):
        return False
    return all(map(same_value, left.args, right.args))
