"""NkTokenLogProbs and NkTokenLogProbsGrad."""

import math
from typing import Any

import torch
from torch import Tensor

from normkit.declarations import loss as declared
from normkit.ops.checks import widened
from normkit.ops.operator import Operator, Results


def _counted_logits(logits: Tensor, ignored: Tensor) -> Tensor:
    """Whatever an ignored token's logits hold must reach no result and no gradient."""
    return widened(logits).masked_fill(ignored.unsqueeze(-1), 0)


def _exponents(logits: Tensor, maximum: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """d and exp(d). Where exp(d) is 0 so is d, which keeps their product from being -inf * 0."""
    exponents = (logits - maximum.unsqueeze(-1)) / temperature
    powers = exponents.exp()
    return exponents.masked_fill(powers == 0, 0), powers


def _row_sums(terms: Tensor) -> Tensor:
    # PyTorch's threads share a lone row, so its float32 sum would depend on the batch.
    return terms.sum(-1, dtype=torch.float64 if terms.is_cpu else None).to(terms.dtype)


def scores(logits: Tensor, targets: Tensor, temperature: float, ignore_index: int, with_entropy: bool) -> Any:
    """The forward's five outputs from PyTorch's own operators."""
    if logits.size(-1) == 0:
        zeros = widened(logits).sum(-1)
        return [zeros if exists else None for exists in (True, with_entropy, True, True, with_entropy)]
    ignored = targets == ignore_index
    logits = _counted_logits(logits, ignored)
    maximum = logits.detach().amax(-1).clamp(min=torch.finfo(logits.dtype).min)
    exponents, powers = _exponents(logits, maximum, temperature)
    index = targets.long().clamp(0, logits.size(-1) - 1)
    # A factor, so that the gradient is NaN too.
    total = _row_sums(powers) * torch.ones_like(maximum).masked_fill((index != targets) & ~ignored, math.nan)
    log_probs = (logits.gather(-1, index.unsqueeze(-1)).squeeze(-1) - maximum) / temperature - total.log()
    moment = _row_sums(exponents * powers) if with_entropy else None
    entropy = None if moment is None else total.log() - moment / total
    outputs = log_probs, entropy, maximum + 0 * total.detach(), total, moment
    return [None if output is None else output.masked_fill(ignored, 0) for output in outputs]


def _grad_reference(call: Any) -> Results:
    ignored = call.targets == call.ignore_index
    exponents, powers = _exponents(_counted_logits(call.logits, ignored), call.maximum, call.temperature)
    total = call.total.masked_fill(ignored, 1).unsqueeze(-1)
    grad = torch.zeros_like(powers)
    if call.grad_log_probs is not None:
        is_target = torch.arange(powers.size(-1), device=powers.device) == call.targets.unsqueeze(-1)
        grad = grad + call.grad_log_probs.unsqueeze(-1) * (is_target.to(powers.dtype) - powers / total)
    if call.grad_entropy is not None:
        deviations = exponents - call.moment.unsqueeze(-1) / total
        grad = grad - call.grad_entropy.unsqueeze(-1) * powers / total * deviations
    return ((grad / call.temperature).masked_fill(ignored.unsqueeze(-1), 0),)


TOKEN_LOG_PROBS = Operator(declared.TOKEN_LOG_PROBS, lambda call: scores(*call))
TOKEN_LOG_PROBS_GRAD = Operator(declared.TOKEN_LOG_PROBS_GRAD, _grad_reference)
