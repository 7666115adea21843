"""Patterns that find a loss, a token's log-probability or an entropy, each one pass over the logits."""

import math
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from normkit._torch_internals.eager import surely
from normkit._torch_internals.graphs import traced_tensor, traced_value
from normkit.functional.loss import cross_entropy, token_log_probs
from normkit.patching.graph.effects import (
    can_read_behind,
    is_changed_from,
    is_exposed,
    is_undisturbed,
    narrowest,
)
from normkit.patching.graph.lowering import EXPOSED
from normkit.patching.graph.nodes import (
    arguments,
    either_order,
    in_order,
    is_last_axis,
    is_reshape,
    operation,
    same_shape,
    same_value,
    unwidened,
)
from normkit.patching.graph.rewrite import FUSED, Rewrite, refuse
from normkit.patching.operands import has_kernel

_NOTHING_IS_IGNORED = -(2**62)


def cross_entropy_call(node: Node) -> None:
    """``F.cross_entropy``, also of widened, shifted and flattened logits.

    >>> fused(lambda x, targets: F.cross_entropy(x.bfloat16().float().view(-1, 8) / 2, targets.view(-1)))
    ['cross_entropy(logits, targets)']
    """
    if operation(node) != "cross_entropy":
        return
    names = (
        "input",
        "target",
        "weight",
        "size_average",
        "ignore_index",
        "reduce",
        "reduction",
        "label_smoothing",
    )
    given, targets, weight, average, ignored, reduce, reduction, smoothing = arguments(node, *names)
    labels, logits = traced_tensor(targets), traced_tensor(given)
    if weight is not None or smoothing or labels is None or labels.dtype != torch.int64:
        refuse(node, "loss", "it has class weights, label smoothing or soft targets")
        return
    is_fit = logits is not None and has_kernel(logits) and logits.dim() > 1 and surely(logits.stride(1) == 1)
    if not is_fit or (average, reduce) != (None, None):
        refuse(node, "loss", "no kernel takes its logits, as in float64 or with the classes apart in memory")
        return
    rewrite = Rewrite(node)
    source, temperature = _logits(given, rewrite)
    source = source if labels.dim() == 1 else rewrite.call("movedim", source, 1, -1)
    options = temperature, -100 if ignored is None else ignored, reduction or "mean"
    call = _call(rewrite, _cross_entropy, source, targets, *options)
    _finish(rewrite, call, call, "cross_entropy(logits, targets)")


def gathered(node: Node) -> None:
    """``log_softmax`` and then ``gather``, or a gathered logit less ``logsumexp``.

    >>> fused(lambda x, targets: (x / 0.7).log_softmax(-1).gather(-1, targets[..., None]))
    ['log_probs(logits, targets)']
    >>> fused(lambda x, targets: x.gather(-1, targets[..., None]).squeeze(-1) - x.logsumexp(-1))
    ['log_probs(logits, targets)']
    """
    table, index = _picked(node)
    logits = _over_classes(table, "log_softmax")
    for picked, total in in_order(node, "sub"):
        logits, index = _picked(picked.args[0] if is_reshape(picked) else picked)
        is_same = logits is not None and same_value(logits, _over_classes(total, "logsumexp"))
        if not is_same or not same_shape(traced_value(picked).shape, traced_value(total).shape):
            return
    if logits is not None:
        rewrite = Rewrite(node)
        source, temperature = _logits(logits, rewrite)
        call = _call(rewrite, _log_probs, source, index, temperature, False)
        _finish(rewrite, call, rewrite.call(getitem, call, 0), "log_probs(logits, targets)")


def entropy(node: Node) -> None:
    """``sum(p * log(p))`` or ``logsumexp - sum(p * logits)``. It joins the log-probabilities' pass if it can.

    >>> def both(x, targets):
    ...     log_p = x.log_softmax(-1)
    ...     return log_p.gather(-1, targets[..., None])[..., 0] - (log_p.exp() * log_p).sum(-1)
    >>> fused(both)
    ['log_probs(logits, targets), entropy(logits)']
    >>> fused(lambda x: x.logsumexp(-1) - (x.softmax(-1) * x).sum(-1))
    ['entropy(logits)']
    """
    total, mean = next(iter(in_order(node, "sub")), (None, node))
    for chance, value in either_order(_over_classes(mean, "sum"), "mul"):
        logits = _over_classes(chance, "softmax")
        logits = _over_classes(chance.args[0], "log_softmax") if operation(chance) == "exp" else logits
        others = (
            [_over_classes(value, "log_softmax")]
            if total is None
            else [value, _over_classes(total, "logsumexp")]
        )
        if logits is None or not all(same_value(logits, other) for other in others):
            continue
        rewrite = Rewrite(node)
        source, temperature = _logits(logits, rewrite)
        expression = "entropy(logits)"
        if (call := _pass_to_join(source, temperature, node)) is None:
            call = _call(rewrite, _log_probs, source, None, temperature, True)
        else:
            expression = f"log_probs(logits, targets), {expression}"
        result = rewrite.call(getitem, call, -1)
        signed = result if total is not None else rewrite.call(torch.neg, result)
        if _finish(rewrite, call, signed, expression):
            call.update_arg(3, True)
        return


def _cross_entropy(logits: Any, targets: Any, temperature: float, ignore_index: int, reduction: str) -> Any:
    if temperature == 1:
        return cross_entropy(logits, targets, ignore_index=ignore_index, reduction=reduction)
    losses = -token_log_probs(logits, targets, temperature=temperature, ignore_index=ignore_index)
    count = (targets != ignore_index).sum() if reduction == "mean" else 1
    return losses if reduction == "none" else losses.sum() / count


def _log_probs(logits: Any, index: Any, temperature: float, with_entropy: bool) -> tuple[Any, ...]:
    targets = logits.new_zeros(logits.shape[:-1], dtype=torch.int64) if index is None else index.squeeze(-1)
    options = {"temperature": temperature, "ignore_index": _NOTHING_IS_IGNORED, "with_entropy": with_entropy}
    results = token_log_probs(logits, targets, **options)  # type: ignore[arg-type]
    return results if with_entropy else (results,)


def _logits(node: Any, rewrite: Rewrite) -> tuple[Node, float]:
    """The logits from before they were widened and divided, and that temperature."""
    reader, views, temperature = rewrite.result, [], 1.0
    node = narrowest(node, reader)
    while True:
        divisors = [(x, t) for x, t in in_order(node, "div") if type(t) in (int, float) and 0 < t < math.inf]
        is_view = is_reshape(node) or operation(node) in ("getitem", "contiguous", "transpose")
        source: Any = divisors[0][0] if divisors else node.args[0] if is_view else None
        if traced_tensor(source) is None or not can_read_behind(node, source, reader):
            break
        temperature *= divisors[0][1] if divisors else 1
        views += [] if divisors else [node]
        node = narrowest(source, reader)
    for view in reversed(views):
        node = view if view.args[0] is node else rewrite.repeat(view, node)
    return node, temperature


def _picked(node: Any) -> tuple[Any, Any]:
    """The table and the index, if the node gathers one class for each token."""
    table, axis, index = (
        arguments(node, "input", "dim", "index") if operation(node) == "gather" else [None] * 3
    )
    is_one_each = is_last_axis(axis, table) and same_shape(
        traced_value(index).shape, (*traced_value(table).shape[:-1], 1)
    )
    return (table, index) if is_one_each else (None, None)


def _over_classes(node: Any, name: str) -> Any:
    """x, if the node is this function of x's last axis, in x's dtype or a wider one."""
    node = unwidened(node)
    x, axis = arguments(node, "input", "dim") if operation(node) == name else (None, None)
    is_fit = is_last_axis(axis, x) and has_kernel(traced_value(x)) and traced_value(node).itemsize <= 4
    return x if is_fit and traced_value(node).itemsize >= traced_value(x).itemsize else None


def _pass_to_join(logits: Node, temperature: float, reader: Node) -> Node | None:
    for call in reader.graph.find_nodes(op="call_function", target=_log_probs):
        source, index, its_temperature, _ = call.args
        is_same = same_value(source, logits) and its_temperature == temperature and index is not None
        earlier = [call] if source is logits else [call, source, logits]
        if is_same and call < reader and is_undisturbed(earlier, [logits], reader):
            return call  # type: ignore[no-any-return]
    return None


def _call(rewrite: Rewrite, function: Any, logits: Node, *others: Any) -> Node:
    """The backward reads the logits again, where the stock one keeps a table of its own."""
    kept = rewrite.call("clone", logits) if is_changed_from(rewrite.result, [logits]) else logits
    call = rewrite.call(function, kept, *others)
    call.meta[EXPOSED] = is_exposed(kept)
    return call


def _finish(rewrite: Rewrite, call: Node, result: Any, expression: str) -> bool:
    stock = traced_value(rewrite.result)
    result = rewrite.cast(result, stock.dtype)
    result = rewrite.call("unsqueeze", result, -1) if traced_value(result).dim() < stock.dim() else result
    if is_done := rewrite.finish(result, "loss"):
        call.meta[FUSED] = "loss", expression
    return is_done
