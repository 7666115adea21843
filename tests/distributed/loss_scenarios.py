"""The loss on DTensors: values against one process, and what is sent."""

import math
from functools import partial

import pytest
import torch
from dtensor_scenarios import S0, S1, S2, P, R, split
from process_group import Scenarios, expect_collectives

import normkit
from loss_formula import (
    assert_matches,
    formula,
    head_inputs,
    linear_formula,
    loss_inputs,
    over_head,
    score_grads,
)
from support import forward_backward

SCENARIOS = Scenarios()
RL = {"temperature": 0.7, "with_entropy": True}


def check(function, plain, tensors, lie, targets, results_lie, gathers, with_entropy=True):
    """Both functions take the targets first. Returns how the gradients lie."""
    grads = score_grads(targets, with_entropy)
    leaves = [
        split(tensor, placements).requires_grad_() for tensor, placements in zip(tensors, lie, strict=True)
    ]
    with expect_collectives(**{"allgather": gathers} if gathers else {}):
        outputs = function(split(targets, results_lie))(*leaves)
    outputs = outputs if with_entropy else (outputs,)
    with expect_collectives():
        found = torch.autograd.grad(outputs, leaves, [split(grad, results_lie) for grad in grads])
    assert {output.placements for output in outputs} == {results_lie}
    assert_matches([result.full_tensor() for result in (*outputs, *found)], plain(targets), tensors, grads)
    return [grad.placements for grad in found]


def of_logits(function, **options):
    return lambda targets: partial(function, targets=targets, **options)


@SCENARIOS.add(
    ranks=[2],
    tokens=((2, 5, 40), (S1,), (S1,), 0),
    tokens_with_an_empty_shard=((1, 5, 40), (S0,), (S0,), 0),
    vocabulary=((2, 9, 41), (S2,), (R,), 1),
    vocabulary_with_an_empty_shard=((2, 9, 1), (S2,), (R,), 1),
)
@SCENARIOS.add(
    ranks=[4], both=((3, 9, 41), (S0, S2), (S0, R), 1), vocabulary_twice=((2, 20, 13), (S2, S2), (R, R), 2)
)
def token_log_probs(shape, logits_lie, results_lie, gathers):
    logits, targets = loss_inputs(*shape)
    logits -= 300
    logits[0, :4, (shape[-1] + 1) // 2 :] = -math.inf
    for options in (RL, {"ignore_index": 3, "with_entropy": False}):
        given = targets.masked_fill(targets < 0, options.get("ignore_index", -100))
        functions = (of_logits(function, **options) for function in (normkit.token_log_probs, formula))
        lie = check(*functions, [logits], [logits_lie], given, results_lie, gathers, options["with_entropy"])
        assert lie == [logits_lie]


@SCENARIOS.add(ranks=[2], tokens=((S1,), (R,), (S1,), (P,), 0), vocabulary=((R,), (S0,), (P,), (S0,), 1))
@SCENARIOS.add(ranks=[4], both=((S0, R), (R, S0), (S0, P), (P, S0), 1))
def linear_log_probs(hidden_lies, head_lies, hidden_grad_lies, head_grad_lies, gathers):
    head, targets = head_inputs((3, 5), 8, 41)
    functions = (
        partial(over_head, function, **RL) for function in (normkit.linear_log_probs, linear_formula)
    )
    lie = check(*functions, head, [hidden_lies, head_lies, head_lies], targets, hidden_lies, gathers)
    assert lie == [hidden_grad_lies, head_grad_lies, head_grad_lies]


@SCENARIOS.add(ranks=[2], backends=["cpu"], tokens=((S0,),), vocabulary=((S1,),))
def cross_entropy_eager_and_compiled(logits_lie):
    logits, targets = loss_inputs(9, 41)
    expected = torch.nn.functional.cross_entropy(logits.requires_grad_(), targets)
    expected = expected, *torch.autograd.grad(expected, logits)
    compiled = torch.compile(normkit.cross_entropy, backend="aot_eager", fullgraph=True)
    for function, given in ((normkit.cross_entropy, targets), (compiled, split(targets))):
        leaf = split(logits.detach(), logits_lie).requires_grad_()
        loss = function(leaf, given).full_tensor()
        torch.testing.assert_close((loss, torch.autograd.grad(loss, leaf)[0].full_tensor()), expected)


@SCENARIOS.add(ranks=[2], backends=["cpu"])
def a_split_head_compiles():
    (hidden, weight, _), targets = head_inputs((5,), 8, 41)
    function = over_head(normkit.linear_log_probs, split(targets), **RL)
    tensors, grads = [split(hidden), split(weight, (S0,))], tuple(map(split, score_grads(targets, True)))
    eager, compiled = (
        [result.full_tensor() for result in forward_backward(form, tensors, grads)]
        for form in (function, torch.compile(function, backend="aot_eager", fullgraph=True))
    )
    torch.testing.assert_close(compiled, eager)


@SCENARIOS.add(ranks=[2], backends=["sim"])
def a_target_outside_the_whole_vocabulary_gives_nan():
    log_probs = normkit.token_log_probs(split(torch.randn(4, 10), (S1,)), torch.tensor([-1, 9, 10, -2]))
    assert log_probs.to_local().isnan().tolist() == [True, False, True, True]


@SCENARIOS.add(ranks=[2], backends=["cpu"])
def a_split_head_refuses_plain_hidden_states():
    """Under FSDP they differ from rank to rank, so they must not pass for replicated."""
    (hidden, weight, _), targets = head_inputs((3,), 8, 41)
    with pytest.raises(TypeError, match="hidden and weight must be DTensors"):
        normkit.linear_log_probs(hidden, split(weight, (S0,)), targets)
