"""Cases of the loss."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from normkit.functional.loss import token_log_probs
from normkit.ops.loss import TOKEN_LOG_PROBS, TOKEN_LOG_PROBS_GRAD
from normkit.tools.cases.case import Args, Case, PeerRun, Sampler, Step

IGNORE_INDEX = -100
# Rows of one piece, more of them than a band has; and rows of several pieces, the last one short.
VERIFY_SHAPES = ((2, 37, 1152), (3, 50, 33), (1, 5, 50257))
# Qwen3's vocabulary, and an odd one.
BENCH_SHAPES = ((1, 512, 151936), (1, 512, 32011))


def _forward_args(sampler: Sampler, for_rl: bool = False) -> Args:
    """Reinforcement learning has a temperature and the entropy. That variant has the other options too."""
    *tokens, classes = sampler.shape
    logits = sampler.normal(mean=1.0, std=3.0)
    places = torch.arange(math.prod(tokens)).view(tokens)
    targets = (places * 7919 + 5) % classes if classes else torch.full_like(places, IGNORE_INDEX)
    return logits, targets.int() if for_rl else targets, 0.7 if for_rl else 1.0, IGNORE_INDEX, for_rl


def _masked_args(sampler: Sampler) -> Args:
    """A shifted view of a padded vocabulary, with some classes masked and a third of the tokens ignored."""
    logits, targets, *options = _forward_args(sampler, for_rl=True)
    *batch, tokens, classes = sampler.shape
    # What lies in the gaps, or in an ignored token's row, would spoil any result that read it.
    view = logits.new_full((*batch, tokens + 1, classes + 5), math.nan)[..., :-1, :classes].copy_(logits)
    ignored = torch.arange(tokens) % 3 == 1
    masked = (torch.arange(classes) % 5 == 0) & (torch.arange(classes) != targets.unsqueeze(-1))
    view.masked_fill_(masked, -math.inf).masked_fill_(ignored.unsqueeze(-1), math.nan)
    return view, targets.masked_fill(ignored, IGNORE_INDEX), *options


def plain_formula(
    logits: Tensor, targets: Tensor, temperature: float, ignore_index: int, with_entropy: bool
) -> Any:
    """As trainers spell it, for finite logits and no ignored token."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    table = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    log_probs = table.gather(-1, targets.long().unsqueeze(-1)).squeeze(-1)
    return (log_probs, -(table.exp() * table).sum(-1)) if with_entropy else log_probs


def _fused(logits: Tensor, targets: Tensor, temperature: float, ignore_index: int, with_entropy: bool) -> Any:
    return token_log_probs(
        logits, targets, temperature=temperature, ignore_index=ignore_index, with_entropy=with_entropy
    )


def _forward_peer(
    logits: Tensor, targets: Tensor, temperature: float, ignore_index: int, with_entropy: bool
) -> PeerRun:
    def run() -> list[Tensor | None]:
        if logits.size(-1) == 0:
            zeros = torch.zeros(targets.shape)
            optional = zeros if with_entropy else None
            return [zeros, optional, zeros, zeros, optional]
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        maximum = wide.amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
        exponents = (wide - maximum) / temperature
        table, total = exponents.log_softmax(-1), exponents.exp().sum(-1)
        outputs = [table.gather(-1, targets.long().clamp(min=0).unsqueeze(-1)), None, maximum, total, None]
        if with_entropy:
            outputs[1] = torch.special.entr(table.exp()).sum(-1)
            # entr would lose an exponent whose power rounds to 1. The clamp keeps -inf * 0 away.
            outputs[4] = (exponents.exp() * exponents.clamp(min=-1e4)).sum(-1)
        ignored = targets == ignore_index
        return [None if t is None else t.view(targets.shape).masked_fill(ignored, 0) for t in outputs]

    return run


def _grad_args(forward_args: Any, sampler: Sampler) -> Args:
    logits, targets, temperature, ignore_index, with_entropy = args = forward_args(sampler)
    _, _, maximum, total, moment = _forward_peer(*args)()
    grads = [sampler.normal(targets.shape, torch.float32) for _ in range(2)]
    of_entropy = (moment, grads[1]) if with_entropy else (None, None)
    return logits, targets, maximum, total, of_entropy[0], grads[0], of_entropy[1], temperature, ignore_index


def _grad_peer(logits: Tensor, targets: Tensor, *others: Any) -> PeerRun:
    """Autograd of the plain formula, which has no use for the statistics."""
    *_, grad_log_probs, grad_entropy, temperature, ignore_index = others
    if logits.numel() == 0:
        return lambda: [logits]
    leaf = logits.detach().requires_grad_()
    wide = leaf.to(torch.promote_types(leaf.dtype, torch.float32))
    table = ((wide - wide.detach().amax(-1, keepdim=True)) / temperature).log_softmax(-1)
    loss = table.gather(-1, targets.long().clamp(min=0).unsqueeze(-1)).squeeze(-1) * grad_log_probs
    if grad_entropy is not None:
        loss = loss - (table.exp() * table.masked_fill(table.isneginf(), 0)).sum(-1) * grad_entropy
    ignored = (targets == ignore_index).unsqueeze(-1)
    return lambda: [torch.autograd.grad(loss.sum(), leaf, retain_graph=True)[0].masked_fill(ignored, 0)]


_VARIANTS: dict[str, Any] = {
    "plain": _forward_args,
    "entropy": partial(_forward_args, for_rl=True),
    "masked": _masked_args,
}
_STEP = Step(_fused, plain_formula, BENCH_SHAPES, constants=("targets",))

CASES = [
    Case(
        operator,
        variant,
        sample,
        peer,
        VERIFY_SHAPES,
        BENCH_SHAPES * timed,
        ("bf16", "fp32"),
        step if timed else None,
    )
    for variant, forward_args in _VARIANTS.items()
    for timed in [variant != "masked"]
    for operator, sample, peer, step in (
        (TOKEN_LOG_PROBS, forward_args, _forward_peer, _STEP),
        (TOKEN_LOG_PROBS_GRAD, partial(_grad_args, forward_args), _grad_peer, None),
    )
]
