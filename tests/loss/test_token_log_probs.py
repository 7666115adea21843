"""token_log_probs and cross_entropy."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import normkit
from loss_formula import assert_loss_is_right, formula, loss_inputs, score_grads
from normkit.backend import BACKENDS
from support import DTYPES, forward_backward, same_bits, saved_by

RL = {"temperature": 0.7, "with_entropy": True}
WIDE = 40_001  # several slices on every backend


def scored(logits, targets, grads, **options):
    return forward_backward(partial(normkit.token_log_probs, targets=targets, **options), [logits], grads)


@given(
    tokens=st.lists(st.integers(1, 3), max_size=3),
    classes=st.integers(1, 70) | st.integers(4090, 4100) | st.integers(8000, 60_000),
    dtype=st.sampled_from(DTYPES),
    temperature=st.sampled_from([1.0, 0.05, 0.7, 30.0]),
    with_entropy=st.booleans(),
    ignore_index=st.sampled_from([-100, 0, 2]),
    masked_share=st.sampled_from([0, 0, 0.5, 0.999]),
)
def test_results_and_gradients(tokens, classes, dtype, temperature, with_entropy, ignore_index, masked_share):
    logits, targets = loss_inputs(*tokens, classes, dtype=dtype)
    logits[..., 1:].masked_fill_(torch.rand(classes - 1) < masked_share, -math.inf)
    targets = targets.masked_fill(targets < 0, ignore_index)
    options = {"temperature": temperature, "ignore_index": ignore_index, "with_entropy": with_entropy}
    for backend in BACKENDS:
        with normkit.use_backend(backend):
            assert_loss_is_right(logits, targets, **options)


@pytest.mark.parametrize("lead", [0.8, 2.0, 4.5])
def test_a_token_that_is_all_but_certain(backend, lead):
    assert_loss_is_right(torch.tensor([lead, 0.0]), torch.tensor(0), temperature=0.05, with_entropy=True)


@pytest.mark.parametrize("shape", [(2, 1, 2, 1, 2, 1, 2, 2, 9), (0, 9), (3, 0, 9)], ids=str)
def test_any_rank_and_no_tokens(backend, shape):
    assert_loss_is_right(*loss_inputs(*shape), **RL)


@pytest.mark.parametrize("low", [-math.inf, torch.finfo(torch.float32).min])
def test_whole_slices_may_be_masked(backend, low):
    logits, targets = torch.randn(3, WIDE) - 500, torch.tensor([WIDE - 1, WIDE - 2, 0])
    logits[:, :-50] = low
    log_probs, *_ = assert_loss_is_right(logits, targets, temperature=1.5, with_entropy=True)
    assert log_probs[:2].isfinite().all()


def test_a_large_offset_costs_no_accuracy(backend):
    logits, targets = loss_inputs(4, WIDE)
    shifted = logits + 1e6
    grads = score_grads(targets, True)
    torch.testing.assert_close(
        scored(shifted, targets, grads, **RL), scored(shifted - 1e6, targets, grads, **RL)
    )


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("column", [0, 20_000, WIDE - 1])
def test_a_non_finite_logit_spoils_only_its_own_token(backend, value, column):
    logits, targets = torch.randn(3, WIDE), torch.tensor([5, 6, 7])
    logits[1, column] = value
    for result in assert_loss_is_right(logits, targets, **RL):
        assert result[1].isnan().all()


def test_only_the_entropy_may_have_a_gradient(backend):
    logits, targets = loss_inputs(5, 300)
    ours, theirs = (
        forward_backward(lambda x, f=f: f(x, targets, **RL)[1], [logits], torch.ones(5))
        for f in (normkit.token_log_probs, formula)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("classes", [33, WIDE])
def test_a_tokens_bits_follow_from_its_own_logits(backend, dtype, classes):
    logits, targets = loss_inputs(900 if classes < 100 else 19, classes, dtype=dtype)
    grads = score_grads(targets, True)
    whole = scored(logits, targets, grads, **RL)
    for part in (slice(0, 1), slice(3, 4), slice(5, 18)):
        alone = scored(logits[part].clone(), targets[part], [grad[part] for grad in grads], **RL)
        assert same_bits(alone, [result[part] for result in whole])
    with torch.no_grad():
        assert same_bits(normkit.token_log_probs(logits, targets, **RL), whole[:2])
        assert same_bits([normkit.token_log_probs(logits, targets, temperature=0.7)], whole[:1])


@pytest.mark.slow
@pytest.mark.parametrize("classes", [151_936, 1_200_000])
def test_the_size_of_the_merged_band_changes_no_bit(classes):
    logits, targets = loss_inputs(1, classes, dtype=torch.bfloat16)
    with normkit.use_backend("sim"):
        alone = normkit.token_log_probs(logits, targets.fill_(5), **RL)
        many = normkit.token_log_probs(logits.expand(400, -1), targets.expand(400), **RL)
    assert same_bits(many, [result.expand(400) for result in alone])


def test_a_view_is_read_once_in_place_and_an_ignored_token_not_at_all():
    logits, labels = loss_inputs(2, 9, 32064, dtype=torch.bfloat16)
    view, targets = logits[:, :-1, :32011], labels.clamp(max=32010)[:, 1:]
    with normkit.simulate() as run:
        assert_loss_is_right(view, targets, **RL)
    forward, backward = run.launches
    counted = int((targets >= 0).sum()) * 32011 * 2
    assert 0 < counted < view.numel() * 2
    assert counted < forward.gm_bytes < 1.02 * counted
    assert 0 < backward.gm_bytes - counted - view.numel() * 2 < 0.02 * counted


def test_the_backward_keeps_the_logits_and_a_few_numbers(backend):
    logits, targets = loss_inputs(6, 500, dtype=torch.bfloat16)
    _, saved = saved_by(partial(normkit.token_log_probs, **RL), logits.requires_grad_(), targets)
    assert [t.data_ptr() for t in saved if t.numel() > 6] == [logits.data_ptr()]


@pytest.mark.parametrize("wrong", [-1, WIDE, 2**32 + 3, -(2**62)])
def test_a_target_out_of_range_raises_on_the_cpu_and_gives_nan_on_a_device(backend, wrong):
    logits, targets = torch.randn(3, WIDE), torch.tensor([4, wrong, -100])
    if backend != "sim":
        with pytest.raises(ValueError, match=f"targets must be from 0 to {WIDE - 1}, .* got {wrong}"):
            normkit.token_log_probs(logits, targets)
    grads = score_grads(targets, True)
    results = forward_backward(
        lambda x: torch.ops.normkit.token_log_probs(x, targets, 0.7, -100, True)[:2], [logits], grads
    )
    for result, right in zip(results, scored(logits, torch.tensor([4, 0, -100]), grads, **RL), strict=True):
        assert result[1].isnan().all()
        assert torch.equal(result[::2], right[::2])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": [1.0]}, TypeError, "logits must be a Tensor"),
        ({"logits": torch.ones(2, 3).long()}, TypeError, "logits must be float32"),
        ({"logits": torch.ones(())}, ValueError, "logits must have at least 1 axis"),
        ({"logits": torch.ones(2, 0)}, ValueError, "targets must be from 0 to -1"),
        ({"targets": torch.ones(2)}, TypeError, "targets must be torch.int64 or torch.int32"),
        (
            {"targets": torch.ones(2, 1).long()},
            ValueError,
            r"targets must be \[2\] to match logits without its last axis, got \[2, 1\]",
        ),
        ({"targets": torch.ones(2, device="meta").long()}, ValueError, "targets must be on cpu"),
        ({"temperature": 0}, ValueError, "temperature must be finite and positive"),
        ({"temperature": math.nan}, ValueError, "temperature must be finite and positive"),
        ({"temperature": torch.ones(2)}, TypeError, "temperature must be a number"),
        ({"temperature": torch.ones((), requires_grad=True)}, TypeError, "temperature gets no gradient"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an int"),
    ],
)
def test_bad_input(backend, change, error, message):
    with pytest.raises(error, match=message):
        normkit.token_log_probs(**{"logits": torch.ones(2, 3), "targets": torch.ones(2).long()} | change)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("all_ignored", [False, True])
def test_cross_entropy_is_pytorchs(backend, reduction, all_ignored):
    logits, targets = loss_inputs(3, 5, 77, dtype=torch.bfloat16)
    targets = targets.fill_(-100) if all_ignored else targets
    grad = torch.randn((3, 5) if reduction == "none" else ())
    ours, theirs = (
        forward_backward(partial(function, reduction=reduction), [logits], grad)
        for function in (
            partial(normkit.cross_entropy, targets=targets),
            lambda x, **options: functional.cross_entropy(x.float().mT, targets, **options),
        )
    )
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_second_derivatives_and_forward_mode():
    logits, targets = loss_inputs(4, 6, dtype=torch.float64)
    function = partial(normkit.token_log_probs, targets=targets, **RL)
    assert torch.autograd.gradcheck(function, logits.requires_grad_(), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, logits)
    torch.testing.assert_close(
        torch.vmap(partial(normkit.token_log_probs, **RL))(logits, targets), function(logits)
    )


def test_the_second_derivative_of_the_kernels(backend):
    def curvature(function, logits):
        (grad,) = torch.autograd.grad(sum(function(logits, targets, **RL)).sum(), logits, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), logits)

    logits, targets = loss_inputs(6, 40)
    logits[:, 0], targets = -math.inf, targets.masked_fill(targets == 0, 1)
    logits.requires_grad_()
    torch.testing.assert_close(curvature(normkit.token_log_probs, logits), curvature(formula, logits))


def test_one_graph_serves_every_size():
    def function(logits, targets):
        return (
            normkit.cross_entropy(logits, targets) + sum(normkit.token_log_probs(logits, targets, **RL)).sum()
        )

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for index, shape in enumerate([(2, 5, 33), (3, 7, 50)]):
        logits, targets = loss_inputs(*shape)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            ours = forward_backward(partial(compiled, targets=targets), [logits], None)
        torch.testing.assert_close(ours, forward_backward(partial(function, targets=targets), [logits], None))


def test_fx_gets_the_plain_formula():
    logits, targets = loss_inputs(5, 9)
    traced = torch.fx.symbolic_trace(lambda logits, targets: normkit.cross_entropy(logits, targets))
    torch.testing.assert_close(traced(logits, targets), functional.cross_entropy(logits, targets))


@pytest.mark.parametrize("backend", ["cpu", "sim"], indirect=True)
def test_an_offset_past_32_bits(backend):
    """Only the pages of the two rows are ever touched."""
    view = torch.empty(2**32 + 200, dtype=torch.bfloat16).as_strided((2, 99), (2**32 + 7, 1))
    assert_loss_is_right(view.copy_(torch.randn(2, 99)), torch.tensor([3, 98]), **RL)


@pytest.mark.slow
def test_the_widest_vocabulary(backend):
    assert_loss_is_right(torch.randn(2, 2**24).bfloat16(), torch.tensor([0, 2**24 - 1]), **RL)
