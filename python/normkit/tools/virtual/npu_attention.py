"""npu_fusion_attention and its gradient, in plain PyTorch for the virtual NPU to run on the host."""

from collections import namedtuple
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

_STATISTIC_COPIES = 8  # CANN gives each statistic a whole block.
_FULL_MASKS, _CAUSAL_FROM_TOP_LEFT, _BAND = (0, 1), 2, 4


def _bind(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments by name, from torch_npu's own schema, which grows with each release."""
    schema = getattr(torch.ops.npu, name).default._schema.arguments
    kind: Any = namedtuple(name, [a.name for a in schema], defaults=[a.default_value for a in schema])  # type: ignore[misc]
    call: Any = kind(*args, **kwargs)
    lacking = [
        n for n in ("pse", "padding_mask", "sink", "dropout_mask") if getattr(call, n, None) is not None
    ]
    lacking += ["keep_prob below 1"] * (call.keep_prob != 1) + ["sparse_mode above 4"] * (
        call.sparse_mode > _BAND
    )
    if lacking:
        raise NotImplementedError(
            f"the virtual NPU's npu_fusion_attention takes no {' and no '.join(lacking)}"
        )
    return call


def _as_heads(call: Any, tensor: Tensor, heads: int) -> Tensor:
    """A view as [B, N, S, D]. The sequences of TND are one batch."""
    match call.input_layout.upper():
        case "BNSD":
            return tensor
        case "BSND":
            return tensor.transpose(1, 2)
        case "BSH":
            return tensor.unflatten(-1, (heads, -1)).transpose(1, 2)  # type: ignore[no-untyped-call,no-any-return]
        case "SBH":
            return tensor.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3)  # type: ignore[no-untyped-call,no-any-return]
        case "TND":
            return tensor.transpose(0, 1)[None]
    raise RuntimeError(f"input_layout must be BNSD, BSND, BSH, SBH or TND, got {call.input_layout!r}")


def _places(ends: list[int] | None, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's sequence, and its distances from that sequence's start and end."""
    index = torch.arange(tokens.shape[2], device=tokens.device)
    bounds = index.new_tensor([0, *(ends or [tokens.shape[2]])])
    sequence = (index[:, None] >= bounds[1:-1]).sum(-1)
    return sequence, index - bounds[sequence], bounds[sequence + 1] - index


def _hidden(call: Any, query: Tensor, key: Tensor) -> Tensor:
    """True where a query does not see a key. Without atten_mask, sparse_mode masks nothing."""
    packed = call.input_layout.upper() == "TND"
    q_sequence, q_place, q_left = _places(call.actual_seq_qlen if packed else None, query)
    k_sequence, k_place, k_left = _places(call.actual_seq_kvlen if packed else None, key)
    hidden = q_sequence[:, None] != k_sequence
    if call.atten_mask is None:
        return hidden
    if call.sparse_mode in _FULL_MASKS:
        mask: Tensor = call.atten_mask.bool()
        return hidden | (mask[q_place][:, k_place] if packed else mask)
    if call.sparse_mode == _CAUSAL_FROM_TOP_LEFT:
        return hidden | (k_place > q_place[:, None])
    ahead = q_left[:, None] - k_left  # of the diagonal that ends at the bottom right
    if call.sparse_mode == _BAND:
        return hidden | (ahead > call.next_tockens) | (-ahead > call.pre_tockens)  # type: ignore[no-any-return]
    return hidden | (ahead > 0)


def _attend(call: Any, scale: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Query, key and value in float32, with a head for each of the query's, and the masked scores."""
    query = _as_heads(call, call.query, call.head_num).float()
    key_heads = call.key.shape[-1] // query.shape[-1]
    key, value = (_as_heads(call, t, key_heads).float() for t in (call.key, call.value))
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    return query, key, value, (query @ key.mT * scale).masked_fill(_hidden(call, query, key), -torch.inf)


def _weights(scores: Tensor) -> Tensor:
    """A query that sees no key gives zeros."""
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)


def _stored(call: Any, values: Tensor, like: Tensor, shape: Any = None) -> Tensor:
    """[B, N, S, D] in the call's layout, summed over the heads that share one of ``like``."""
    result = like.new_empty(shape or like.shape)
    heads = _as_heads(call, result, result.shape[-1] // values.shape[-1])
    heads.copy_(values.view(len(values), heads.shape[1], -1, *values.shape[2:]).sum(2))
    return result


def fusion_attention(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    call = _bind("npu_fusion_attention", args, kwargs)
    query, _, value, scores = _attend(call, call.scale)
    shape = *call.query.shape[:-1], call.query.shape[-1] // query.shape[-1] * value.shape[-1]
    out = _stored(call, _weights(scores) @ value, call.query, shape)
    maximum = scores.amax(-1, keepdim=True)
    statistics = [maximum, (scores - maximum).exp().sum(-1, keepdim=True)]
    if call.input_layout.upper() == "TND":
        # Unless asked otherwise, each sequence's statistics lie head by head.
        by_token = getattr(call, "softmax_layout", "") == "TND"
        bounds = list(pairwise([0, *call.actual_seq_qlen]))
        statistics = [
            s[0].transpose(0, 1) if by_token else torch.cat([s[0, :, a:b].flatten() for a, b in bounds])
            for s in statistics
        ]
        statistics = [s.reshape(*call.query.shape[:2], 1) for s in statistics]
    return out, *(s.repeat_interleave(_STATISTIC_COPIES, -1) for s in statistics), out.new_empty(0), 0, 0, 0


def fusion_attention_grad(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    call = _bind("npu_fusion_attention_grad", args, kwargs)
    query, key, value, scores = _attend(call, call.scale_value)
    weights, grad = _weights(scores), _as_heads(call, call.dy, call.head_num).float()
    of_weights = grad @ value.mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * call.scale_value
    grads = of_scores @ key, of_scores.mT @ query, weights.mT @ grad
    stored = [_stored(call, *pair) for pair in zip(grads, call[:3], strict=True)]
    return *stored, call.query.new_empty(0), *[query.new_empty(0)] * hasattr(call, "sink")
