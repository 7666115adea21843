"""The loss as PyTorch spells it, and inputs for it."""

from functools import partial

import torch

import normkit
from normkit.tools.cases.case import judge, on_cpu_as
from support import assert_errors_pass, forward_backward, randn


def formula(logits, targets, temperature=1.0, ignore_index=-100, with_entropy=False):
    ignored = targets == ignore_index
    table = (logits.masked_fill(ignored[..., None], 0) / temperature).log_softmax(-1)
    log_probs = table.gather(-1, targets.long().masked_fill(ignored, 0)[..., None])[..., 0]
    entropy = -(table.exp() * table.masked_fill(table.isneginf(), 0)).sum(-1)
    results = log_probs.masked_fill(ignored, 0), entropy.masked_fill(ignored, 0)
    return results if with_entropy else results[0]


def linear_formula(hidden, weight, targets, bias=None, **options):
    return formula(torch.nn.functional.linear(hidden, weight, bias), targets, **options)


def loss_inputs(*shape, dtype=torch.float32):
    """Logits, and targets of which about a quarter are ignored."""
    targets = torch.randint(shape[-1], shape[:-1])
    return randn(*shape, dtype=dtype, std=3.0), targets.masked_fill(torch.rand(shape[:-1]) < 0.25, -100)


def head_inputs(tokens, width, classes, dtype=torch.float32):
    """Hidden states, weight and bias; then targets."""
    head = (
        randn(*tokens, width, dtype=dtype),
        randn(classes, width, dtype=dtype, std=0.5),
        randn(classes, dtype=dtype),
    )
    return head, loss_inputs(*tokens, classes)[1]


def over_head(function, targets, **options):
    return lambda hidden, weight, bias=None: function(hidden, weight, targets, bias, **options)


def score_grads(targets, with_entropy):
    return tuple(torch.randn(1 + with_entropy, *targets.shape))


def assert_matches(results, function, tensors, grads, terms=()):
    """The accuracy rule, against float64 autograd of the function."""

    def peer(dtype):
        return forward_backward(function, on_cpu_as(tensors, dtype), on_cpu_as(grads, dtype))

    names = list(map(str, range(len(results))))
    assert_errors_pass(judge(names, results, peer, lambda: dict(zip(names, terms, strict=False))))


def assert_loss_is_right(logits, targets, **options):
    grads = score_grads(targets, options.get("with_entropy", False))
    results = forward_backward(partial(normkit.token_log_probs, targets=targets, **options), [logits], grads)
    assert [result.dtype for result in results] == [torch.float32] * len(grads) + [logits.dtype]
    # Where a class is all but certain, each result is a difference of probabilities that are close to 1.
    largest_grad = max(torch.stack(grads).abs().flatten().tolist(), default=0)
    terms = [1] * len(grads) + [largest_grad / options.get("temperature", 1)]
    assert_matches(results, partial(formula, targets=targets, **options), [logits], grads, terms)
    return results
