"""Makes a fused graph fit to run as it is. Dynamo's graphs count on a compiler behind them."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.utils.checkpoint import checkpoint

from normkit._torch_internals.eager import version_of
from normkit._torch_internals.graphs import checkpoint_options, is_traced_checkpoint
from normkit.ops.operator import BY_NAME
from normkit.patching.graph.effects import is_statement
from normkit.patching.graph.lowering import EXPOSED
from normkit.patching.graph.nodes import custom_operation
from normkit.patching.graph.rewrite import modules_of

MODULE_OF_NODE = "normkit_module_of_node"
"""A global of each graph's code, which calls no module. By it `compare` learns whose line is running."""


def runnable(
    graph_module: GraphModule, path_of: Callable[[tuple[str, ...]], str], name_of: Callable[[str], str]
) -> Callable[..., Any]:
    """``path_of`` gives the path to a node's module, and ``name_of`` its name in the call that is running."""
    # Dynamo reads its own graph again, and would not know the changes.
    graph_module = GraphModule(graph_module, copy.deepcopy(graph_module.graph))
    graph = graph_module.graph
    for node in list(graph.nodes):
        if is_traced_checkpoint(node):
            body = getattr(graph_module, node.args[0].target)
            options = {**node.kwargs, **checkpoint_options(body), "use_reentrant": False}
            node.target = _named(partial(_checkpoint, runnable(body, path_of, name_of), options))
            node.args, node.kwargs = node.args[1:], {}
        elif node.op == "call_function":
            # This way into an operator is cheaper than torch.ops, but always gives a tuple.
            operator = BY_NAME.get((custom_operation(node) or "").partition("normkit.")[2])
            if node.meta.get(EXPOSED):
                node.target = _named(
                    partial(_watched, operator or node.target, name_of, path_of(modules_of(node)))
                )
            elif operator is not None and len(operator.results) > 1 and not node.kwargs:
                node.target = _named(operator)
    run = _closing_its_regions(graph_module)
    paths = {node.name: path_of(modules_of(node)) for node in graph.nodes}
    graph_module.forward.__globals__[MODULE_OF_NODE] = lambda node: name_of(paths.get(node, ""))
    return run


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph can call only functions that have names."""

    def call(*args: Any) -> Any:
        return function(*args)

    return call


def _checkpoint(body: Callable[..., Any], options: dict[str, Any], *inputs: Any) -> Any:
    """Dynamo's stand-in would draw dropout afresh.

    It also passes all that the body reads. A checkpoint refuses an argument that changes, as a running mean
    does, so those that need no gradient reach the body as they did in the stock code.
    """
    passed = [at for at, given in enumerate(inputs) if isinstance(given, Tensor) and given.requires_grad]
    others = {at: given for at, given in enumerate(inputs) if at not in passed}

    def run(*tensors: Tensor) -> Any:
        given = others | dict(zip(passed, tensors, strict=True))
        return body(*map(given.get, sorted(given)))

    return checkpoint(run, *(inputs[at] for at in passed), **options)


def _closing_its_regions(graph_module: GraphModule) -> Callable[..., Any]:
    """A ``with`` block is two statements in a graph, and an exception would pass over the second.

    A checkpoint ends each recomputation with one. So the statements are taken out into a generator, which the
    graph advances, and which is always run to its end.
    """
    graph = graph_module.graph
    nodes: list[Node] = []
    for node in graph.nodes:
        if is_statement(node) and all(given in nodes for given in node.all_input_nodes):
            nodes.append(node)
    statements: list[Any] = [(node, node.target, node.args, node.kwargs) for node in nodes]
    if nodes:
        with graph.inserting_before(None):
            pending = graph.placeholder("pending_statements")
        for node in nodes:
            node.target, node.args, node.kwargs = next, (pending,), {}
    graph_module.recompile()
    forward = graph_module.forward

    def in_turn() -> Iterator[Any]:
        results: dict[Node, Any] = {}
        for node, function, *arguments in statements:
            args, kwargs = map_arg(arguments, results.get)
            results[node] = function(*args, **kwargs)
            yield results[node]

    def run(*inputs: Any) -> Any:
        pending = in_turn()
        try:
            return forward(pending, *inputs)
        finally:
            for _ in pending:
                pass

    return run if nodes else forward


def _watched(operator: Any, name_of: Callable[[str], str], path: str, x: Tensor, *others: Any) -> Any:
    results = operator(x, *others)
    if torch.is_grad_enabled():
        watch_input(results if isinstance(results, Tensor) else results[0], x, name_of(path))
    return results


def watch_input(result: Tensor, x: Tensor, site: str) -> Tensor:
    """The operator keeps x for the backward, where the stock code may have kept only a float32 copy.

    If x changes, autograd's own error would not say why, and inside a checkpoint there would be none.
    """
    if result.grad_fn is None:
        return result
    # This counts x's changes, but does not keep its memory.
    witness, version = x.detach(), version_of(x)
    witness.data = torch.empty(0, dtype=x.dtype, device=x.device)

    def check(_: object) -> None:
        if version_of(witness) != version:
            entry = f"{site}/norm" if site in ("", "norm") else site  # "norm" alone means every norm.
            raise RuntimeError(
                f"the input of {site or 'the model'} was changed in place after the fused operator had "
                f"kept it for the backward. Write that change as x = x + y, or patch with skip=[{entry!r}]"
            )

    result.grad_fn.register_prehook(check)
    return result
