"""Patterns that find a rotary embedding, one for each way in which models spell it."""

import math
from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from normkit._torch_internals.eager import surely
from normkit._torch_internals.graphs import (
    run_on_traced_values,
    set_traced_value,
    traced_tensor,
    traced_value,
)
from normkit.declarations.norm_rope import MAX_HEAD
from normkit.declarations.row_norm import MAX_ROW_RANK
from normkit.patching.graph.nodes import (
    arguments,
    cast_source,
    custom_operation,
    either_order,
    in_order,
    is_reshape,
    only_user,
    operation,
    permutation,
    same_shape,
    same_value,
    unwidened,
    widens,
    with_narrowing_cast,
)
from normkit.patching.graph.pairs import Pairs, before_pairing, halves_joined_by, pairs_of, whole_of
from normkit.patching.graph.rewrite import Rewrite, refuse
from normkit.patching.graph.steps import has_any, is_step, rotary_step
from normkit.patching.operands import has_kernel


def turned_copy(node: Node) -> None:
    """``x * cos + turned(x) * sin``, where a pair (a, b) turns into (-b, a), as by ``rotate_half``.

    >>> fused(lambda x, cos, sin: x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin)
    ['rotary(x)']
    """
    for straight, crossed in either_order(node, "add"):
        for turned, sin in either_order(crossed, "mul"):
            pairs = turned_pairs(unwidened(turned))
            for x, cos in either_order(straight, "mul") if pairs else ():
                if pairs and same_value(x, pairs.x):
                    _found(Rewrite(with_narrowing_cast(node)), pairs, cos, sin, per_pair=False)
                    return


def joined_halves(node: Node) -> None:
    """``a * cos - b * sin`` and ``a * sin + b * cos``, stacked or concatenated.

    >>> fused(lambda x, cos, sin: torch.cat(turn(*x.chunk(2, -1), cos[:, :4], sin[:, :4]), -1))
    ['rotary(x)']

    DeepSeek-V3 reads neighbours and writes halves. There one copy sorts the channels first.

    >>> fused(lambda x, cos, sin: torch.cat(turn(x[..., ::2], x[..., 1::2], cos[:, :4], sin[:, :4]), -1))
    ['rotary(x)']
    """
    for interleaved in (True, False):
        halves = halves_joined_by(node, interleaved)
        if halves and (rotation := _rotation(*halves)) and rotation[0].interleaved >= interleaved:
            if result := _merging_pairs(node) if interleaved else with_narrowing_cast(node):
                rewrite, (pairs, cos, sin) = Rewrite(result), rotation
                if pairs.interleaved != interleaved:
                    split = rewrite.call("unflatten", unwidened(pairs.x), -1, (-1, 2))
                    pairs = Pairs(
                        rewrite.call("flatten", rewrite.call("transpose", split, -1, -2), -2), False
                    )
                _found(rewrite, pairs, cos, sin, per_pair=True)
            return


def assigned_halves(node: Node) -> None:
    """The same two halves, assigned to the even and the odd channels of an empty tensor.

    >>> def rotated(x, cos, sin):
    ...     out = torch.empty_like(x)
    ...     out[..., 0::2], out[..., 1::2] = turn(x[..., 0::2], x[..., 1::2], cos[:, :4], sin[:, :4])
    ...     return out
    >>> fused(rotated)
    ['rotary(x)']
    >>> def by_complex_table(x, cos, sin):
    ...     a, b, table, out = x[..., 0::2], x[..., 1::2], torch.complex(cos, sin)[:, :4], torch.empty_like(x)
    ...     out[..., 0::2] = a * table.real - b * table.imag
    ...     out[..., 1::2] = a * table.imag + b * table.real
    ...     return out
    >>> fused(by_complex_table)
    ['rotary(x)']
    """
    writes = sorted(node.users)[:2] if operation(node) in ("empty_like", "zeros_like") else []
    if len(writes) != 2 or not all(
        operation(write) == "setitem" and write.args[0] is node for write in writes
    ):
        return
    halves = {_every_other_channel(write.args[1]): write.args[2] for write in writes}
    rotation = _rotation(halves.get(0), halves.get(1))
    if rotation and rotation[0].interleaved:
        filled = Rewrite(writes[1].next).call(getitem, node, ...)
        node.replace_all_uses_with(filled, lambda user: user not in (*writes, filled))
        _found(Rewrite(filled), *rotation, per_pair=True, writes=writes)


def complex_product(node: Node) -> None:
    """``view_as_real(view_as_complex(pairs of x) * table)``.

    >>> def rotated(x, cos, sin):
    ...     pairs = torch.view_as_complex(x.unflatten(-1, (4, 2)))
    ...     return torch.view_as_real(pairs * torch.complex(cos[:, :4], sin[:, :4])).flatten(-2)
    >>> fused(rotated)
    ['rotary(x)']
    """
    for numbers, table in either_order(node.args[0], "mul") if operation(node) == "view_as_real" else ():
        x = before_pairing(numbers.args[0], 2) if operation(numbers) == "view_as_complex" else None
        factors, result = traced_tensor(table), _merging_pairs(node)
        if x is not None and factors is not None and factors.is_complex() and result is not None:
            rewrite = Rewrite(result)
            single = rewrite.cast(table, torch.complex64)
            cos, sin = rewrite.call(torch.real, single), rewrite.call(torch.imag, single)
            _found(rewrite, Pairs(x, True), cos, sin, per_pair=True, tables=[table])
            return


def matrix_product(node: Node) -> None:
    """``left * pairs[..., 0] + right * pairs[..., 1]``, with the columns of a 2 x 2 matrix for each pair.

    >>> def rotated(x, cos, sin):
    ...     pairs = x.unflatten(-1, (4, 1, 2))
    ...     return (cos.view(-1, 4, 2) * pairs[..., 0] + sin.view(-1, 4, 2) * pairs[..., 1]).flatten(-2)
    >>> fused(rotated)
    ['rotary(x)']
    """
    for first, second in either_order(node, "add"):
        (pairs, left), (others, right) = _column_product(first, 0), _column_product(second, 1)
        x, result = before_pairing(pairs, 3) if pairs is others else None, _merging_pairs(node)
        if x is None or result is None or not same_shape(traced_value(left).shape, traced_value(right).shape):
            continue
        rewrite = Rewrite(result)
        (a, c), (b, d) = (
            [rewrite.call(getitem, side, (..., row)) for row in (0, 1)] for side in (left, right)
        )
        diagonals = [a, d], [rewrite.call(torch.mul, b, -1), c]
        cos, sin = (rewrite.call("flatten", rewrite.call(torch.stack, pair, -1), -2) for pair in diagonals)
        _found(rewrite, Pairs(x, True), cos, sin, per_pair=False, tables=[left, right])
        return


def added_in_place(node: Node) -> None:
    """``halves * cos``, to each half of which the other, times ``-sin`` or ``sin``, is added, as in LTX-2.

    >>> def rotated(x, cos, sin):
    ...     halves, cos, sin = x.unflatten(-1, (2, 4)), cos[:, None, :4], sin[:, None, :4]
    ...     out = halves * cos
    ...     out[..., :1, :].addcmul_(-sin, halves[..., 1:, :])
    ...     out[..., 1:, :].addcmul_(sin, halves[..., :1, :])
    ...     return out.flatten(-2)
    >>> fused(rotated)
    ['rotary(x)']
    """
    out: Any = node.args[0] if is_reshape(node) else None
    for halves, cos in either_order(out, "mul"):
        parts = {_half_of(part, out): only_user(part) for part in out.users}
        writes: Any = [parts.get(0), parts.get(1)]
        if not all(operation(w) == "addcmul_" and len(w.args) == 3 and not w.kwargs for w in writes):
            return
        (first, minus, b), (second, sin, a) = (write.args for write in writes)
        picked = _half_of(first, out), _half_of(second, out), _half_of(a, halves), _half_of(b, halves)
        if picked != (0, 1, 0, 1) or operation(minus) != "neg" or minus.args != (sin,):
            continue
        split, tables = unwidened(halves), [traced_tensor(cos), traced_tensor(sin)]
        readers = {user for user in out.users if operation(user) != "size"}
        if not is_reshape(split) or readers != {first, second, node} or max(writes) > node:
            return
        shape, x = traced_value(split).shape, split.args[0]
        is_split = surely(shape[-2] == 2) and same_shape(shape[:-2], traced_value(x).shape[:-1])
        are_shared = all(table is not None and same_shape(table.shape[-2:-1], [1]) for table in tables)
        if is_split and are_shared and not any(write.users for write in writes):
            rewrite = Rewrite(with_narrowing_cast(node))
            squeezed = [rewrite.call("squeeze", table, -2) for table in (cos, sin)]
            _found(rewrite, Pairs(x, False), *squeezed, per_pair=True, tables=[cos, sin], writes=writes)
        return


def leading_channels(node: Node) -> None:
    """``cat([rotary(x[..., :n]), x[..., n:]])``.

    >>> def rotated(x, cos, sin):
    ...     first, rest = F.rms_norm(x, [8]).split([6, 2], -1)
    ...     return torch.cat([torch.cat(turn(*first.chunk(2, -1), cos[:, :3], sin[:, :3]), -1), rest], -1)
    >>> fused(rotated)
    ['rotary(norm(x))']
    """
    rotary, rest = halves_joined_by(node, interleaved=False) or [node, node]
    if not is_step(rotary, rotary_step) or has_any(rotary, "rotary_dim") or len(rotary.users) > 1:
        return
    x = whole_of(rotary.kwargs["x"], unwidened(rest))
    if x is not None and surely(traced_value(x).shape[-1] <= MAX_HEAD) and has_kernel(traced_value(node)):
        rewrite = Rewrite(with_narrowing_cast(node))
        step = rewrite.extend(rotary, x=x, rotary_dim=int(traced_value(rotary).shape[-1]))
        rewrite.finish(step, "cat after a rotary")


def rounded_later(node: Node) -> None:
    """A cast that rounds a rotation, with only views in between.

    >>> fused(lambda x, cos, sin: rotate(x, cos, sin).transpose(0, 1).half())
    ['rotary(x)']
    """
    views: list[Any] = [cast_source(node)]
    while (is_reshape(views[0]) or permutation(views[0])) and len(views[0].users) == 1:
        views.insert(0, views[0].args[0])
    if is_step(views[0], rotary_step) and len(views[0].users) == 1 and not widens(node):
        rewrite, value = Rewrite(node), traced_value(node)
        rounded = run_on_traced_values(torch.Tensor.to, (traced_value(views[0]), value.dtype), {})
        new = rewrite.step(rotary_step, rounded.requires_grad_(value.requires_grad), **views[0].kwargs)
        for view in views[1:]:
            new = rewrite.repeat(view, new)
        set_traced_value(new, value)
        rewrite.finish(new, "cast after a rotary")


def npu_rotary_mul(node: Node) -> None:
    """``torch_npu.npu_rotary_mul(x, cos, sin)``. It needs an NPU, so its example is among the NPU's tests."""
    if custom_operation(node) == "npu.npu_rotary_mul":
        x, cos, sin, mode, matrix = arguments(node, "input", "r1", "r2", "rotary_mode", "rotate")
        if matrix is None and mode in (None, "half", "interleave"):
            _found(
                Rewrite(with_narrowing_cast(node)), Pairs(x, mode == "interleave"), cos, sin, per_pair=False
            )


def head_width(width: Any) -> Any:
    """A row that is wider than the kernel's heads is rotated as several heads, of this width."""
    return width if surely(width <= MAX_HEAD) else math.gcd(int(width), 128)


def turned_pairs(node: Any) -> Pairs | None:
    """The pairs, if the node has (-b, a) for each pair (a, b)."""
    interleaved = is_reshape(node)
    halves = halves_joined_by(node.args[0] if interleaved else node, interleaved)
    if not halves or operation(halves[0]) != "neg":
        return None
    pairs = pairs_of(halves[1], *arguments(halves[0], "input"))
    if pairs is None or not same_shape(traced_value(node).shape, traced_value(pairs.x).shape):
        return None
    return pairs if pairs.interleaved == interleaved else None


def _rotation(first: Any, second: Any) -> tuple[Pairs, Node, Node] | None:
    """The pairs and the tables, if these are ``a * cos - b * sin`` and ``a * sin + b * cos``."""

    def multiplies(product: Any, *factors: Any) -> bool:
        return any(all(map(same_value, pair, factors)) for pair in either_order(product, "mul"))

    for plus, minus in in_order(first, "sub"):
        for (a, cos), (b, sin) in (
            (p, m) for p in either_order(plus, "mul") for m in either_order(minus, "mul")
        ):
            crossed = any(
                multiplies(p, a, sin) and multiplies(q, b, cos) for p, q in either_order(second, "add")
            )
            if crossed and (pairs := pairs_of(a, b)):
                return pairs, cos, sin
    return None


def _every_other_channel(index: object) -> int | None:
    """The first channel of ``[..., first::2]``."""
    return next((first or 0 for first in (None, 0, 1) if index == (..., slice(first, None, 2))), None)


def _half_of(node: Any, halves: Node) -> int | None:
    """Which of ``halves[..., :1, :]`` and ``halves[..., 1:, :]`` the node is."""
    spellings = [(halves, (..., part, slice(None))) for part in (slice(1), slice(1, None))]
    return spellings.index(node.args) if operation(node) == "getitem" and node.args in spellings else None


def _column_product(node: Any, column: int) -> tuple[Any, Any]:
    """pairs and a column of the matrices, if the node is ``column * pairs[..., n]`` of one for each pair."""
    for picked, factor in either_order(node, "mul"):
        channel, entries = traced_tensor(picked), traced_tensor(factor)
        if (
            operation(picked) != "getitem"
            or picked.args[1] != (..., column)
            or channel is None
            or entries is None
        ):
            continue
        if same_shape(channel.shape[-1:], [1]) and same_shape(entries.shape[-2:], [*channel.shape[-2:-1], 2]):
            return picked.args[0], factor
    return None, None


def _merging_pairs(node: Node) -> Node | None:
    """What makes channels again of a result whose last axis is a pair."""
    merged = only_user(with_narrowing_cast(node))
    return with_narrowing_cast(merged) if merged is not None and is_reshape(merged) else None


def _is_rounded_later(node: Node) -> bool:
    """Whether a float64 result is only rearranged before it is cast down.

    After a graph break Dynamo also returns the members of local lists, though nothing will read them.
    """
    readers = [user for user in node.users if user.op != "output"]
    return bool(readers) and all(
        cast_source(user) is node
        or ((is_reshape(user) or operation(user) in ("cat", "stack")) and _is_rounded_later(user))
        for user in readers
    )


def _are_trained(tables: Sequence[Node]) -> bool:
    """Whether they are made from a leaf that needs a gradient. That shows with gradients off too."""
    sources = list(tables)
    for node in sources:
        if traced_tensor(node) is not None or isinstance(traced_value(node), tuple | list):
            sources += [n for n in node.all_input_nodes if n not in sources and operation(node) != "detach"]
    inputs = [traced_tensor(node) for node in sources if node.op == "placeholder"]
    return any(tensor is not None and tensor.is_leaf and tensor.requires_grad for tensor in inputs)


def _obstacle(result: Node, pairs: Pairs, tables: Sequence[Any], per_pair: bool) -> str | None:
    x, value = traced_tensor(unwidened(pairs.x)), traced_tensor(result)
    cos, sin = map(traced_tensor, tables)
    if x is None or value is None or not has_kernel(x) or not value.is_floating_point():
        return "no kernel takes its input"
    if value.dtype == torch.float64 and not _is_rounded_later(result):
        return "its result is used in float64"
    if not same_shape(value.shape, (*x.shape[: value.dim() - 1], math.prod(x.shape[value.dim() - 1 :]))):
        return "its result has another shape than its input"
    if (
        cos is None
        or sin is None
        or not same_shape(cos.shape, sin.shape)
        or not x.device == cos.device == sin.device
    ):
        return "its tables differ in shape or device"
    if not 1 <= cos.dim() <= x.dim() or not surely(cos.shape[-1] * (1 + per_pair) == x.shape[-1]):
        return "its tables lack an entry for each channel or pair"
    can_split = pairs.interleaved and x.dim() < MAX_ROW_RANK
    if not can_split and not surely(x.shape[-1] <= MAX_HEAD):
        return f"its heads have more than {MAX_HEAD} channels"
    return None


def _found(
    rewrite: Rewrite,
    pairs: Pairs,
    cos: Any,
    sin: Any,
    *,
    per_pair: bool,
    tables: Sequence[Node] = (),
    writes: Sequence[Node] = (),
) -> None:
    """``tables`` are the model's own, where cos and sin have been made from them."""
    result, value = rewrite.result, traced_value(rewrite.result)
    obstacle = _obstacle(result, pairs, (cos, sin), per_pair)
    if obstacle is None and _are_trained(tables or (cos, sin)):
        obstacle = "its tables need a gradient"
    if obstacle is not None:
        refuse(result, "rotary", obstacle)
        rewrite.abandon()
        return
    x = unwidened(pairs.x)
    shape = traced_value(x).shape
    heads = value if value.dim() == len(shape) else run_on_traced_values(torch.reshape, (value, shape), {})
    step = rewrite.step(rotary_step, heads, x=x, cos=cos, sin=sin, interleaved=pairs.interleaved)
    new = step if heads is value else rewrite.call("flatten", step, value.dim() - 1)
    set_traced_value(new, value)
    rewrite.finish(new, "rotary", writes=writes)
