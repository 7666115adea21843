"""The graphs that Dynamo makes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx


def traced_value(node: object) -> Any:
    """What Dynamo recorded as a node's result, or None."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def traced_tensor(node: object) -> Tensor | None:
    """The node's result if it is an ordinary tensor: no DTensor, other subclass or torch.func wrapper."""
    value = traced_value(node)
    is_plain = (
        type(value) is torch._subclasses.FakeTensor and value.layout == torch.strided and not value.is_nested
    )
    return value if is_plain else None


def set_traced_value(node: fx.Node, value: Any) -> None:
    node.meta["example_value"] = value


def run_on_traced_values(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """What Dynamo would have recorded for this call."""
    from torch._dispatch.python import enable_python_dispatcher

    tensor = next((leaf for leaf in torch.utils._pytree.tree_leaves(args) if isinstance(leaf, Tensor)), None)
    if tensor is None:
        return function(*args, **kwargs)
    with tensor.fake_mode, enable_python_dispatcher(), torch.no_grad():  # type: ignore[attr-defined]
        return function(*args, **kwargs)


def is_erased(node: fx.Node) -> bool:
    return node._erased


def mutates_arguments(operator: Any) -> bool:
    """For ``torch.ops.x.y`` or one of its overloads."""
    schemas = (
        operator._schemas.values()
        if isinstance(operator, torch._ops.OpOverloadPacket)
        else [operator._schema]
    )
    return any(schema.is_mutable for schema in schemas)


def may_have_been_written(traced: object) -> bool:
    return isinstance(traced, Tensor) and (traced.is_inference() or traced._version > 0)


def is_traced_checkpoint(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", None) == "tag_activation_checkpoint"


def checkpoint_options(body: fx.GraphModule) -> dict[str, Any]:
    """The argument of ``checkpoint`` that Dynamo keeps out of the graph."""
    return (
        {"context_fn": body.meta["_checkpoint_context_fn"]} if "_checkpoint_context_fn" in body.meta else {}
    )


def ends_in_a_cut(graph_module: Any) -> bool:
    return bool(graph_module.compile_subgraph_reason.graph_break)
