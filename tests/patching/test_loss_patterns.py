"""The loss, log-probabilities and entropy in the graph pass, and a transformers model's own loss."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from comparison import backpropagate, layout
from small_models import Model, model_of
from tiny_models import QWEN3
from torch.utils._python_dispatch import TorchDispatchMode

import normkit

pytestmark = pytest.mark.filterwarnings("error:normkit")


class Passes(TorchDispatchMode):
    """The logits of each pass of the kernel, and whether PyTorch made a table of probabilities."""

    def __init__(self):
        super().__init__()
        self.logits, self.tables = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.logits += [args[0]] * (name == "token_log_probs")
        self.tables += name in ("_log_softmax", "_softmax", "logsumexp")
        return func(*args, **(kwargs or {}))


def shifted(x, targets):
    logits = x.float()[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, 8), targets[..., 1:].reshape(-1), ignore_index=3, reduction="sum")


def verls(x, targets):
    x = x.float() / 0.7
    log_probs = x.gather(-1, targets.unsqueeze(-1)).squeeze(-1) - torch.logsumexp(x, dim=-1)
    return log_probs * (torch.logsumexp(x, dim=-1) - torch.sum(F.softmax(x, dim=-1) * x, dim=-1))


def changed_afterwards(x, targets):
    x = 2 * x
    loss = F.cross_entropy(x.float().flatten(0, 1), targets.flatten())
    x += 1
    return loss + x


def flat(loss):
    return lambda x, targets: loss(x.float().flatten(0, 1), targets.flatten())


FUSED = {
    "shifted": shifted,
    "mean of what is not ignored": flat(partial(F.cross_entropy, ignore_index=3)),
    "module": flat(torch.nn.CrossEntropyLoss(reduction="none")),
    "temperature": flat(lambda x, targets: F.cross_entropy(x / 2, targets, ignore_index=3)),
    "classes second": lambda x, targets: F.cross_entropy(
        x.float().transpose(1, 2), targets, reduction="none"
    ),
    "gathered": lambda x, targets: F.log_softmax(x, 2, dtype=torch.float32).gather(2, targets[..., None]),
    "with entropy": verls,
    "entropy": lambda x, _: -(x.float().softmax(-1) * x.float().log_softmax(-1)).sum(-1, keepdim=True),
    "changed afterwards": changed_afterwards,
}
REPORTED = {
    "weights": flat(lambda x, targets: F.cross_entropy(x, targets, torch.arange(8.0))),
    "smoothing": flat(partial(F.cross_entropy, label_smoothing=0.1)),
    "soft targets": flat(lambda x, _: F.cross_entropy(x, x.detach().sin().abs())),
}
LOOK_ALIKES = {
    "over tokens": lambda x, targets: x.log_softmax(1).gather(-1, targets[..., None]),
    "two for each token": lambda x, targets: x.log_softmax(-1).gather(
        -1, targets[..., None].expand(-1, -1, 2)
    ),
    "another total": lambda x, targets: x.gather(-1, targets[..., None]) - x.sin().logsumexp(-1, True),
    "of two distributions": lambda x, _: (x.softmax(-1) * x.sin().log_softmax(-1)).sum(-1),
}


def run(function, dtype, patched):
    torch.manual_seed(1)
    x, targets = torch.randn(2, 5, 8).bfloat16().to(dtype).requires_grad_(), torch.randint(8, (2, 5))
    model = model_of(lambda self, x, targets: function(x, targets))
    report = normkit.patch(model) if patched else None
    with Passes() as passes:
        backpropagate(output := model(x, targets))
    return output, x.grad, passes, report


@pytest.mark.parametrize("name", FUSED)
def test_one_pass_reads_the_narrow_logits(name):
    *expected, _, _ = run(FUSED[name], torch.bfloat16, False)
    *results, passes, report = run(FUSED[name], torch.bfloat16, True)
    torch.testing.assert_close(results[0], expected[0], check_stride=True)
    torch.testing.assert_close(results[1], expected[1], rtol=0.02, atol=0.02)
    read = torch.float32 if name == "changed afterwards" else torch.bfloat16
    assert ([logits.dtype for logits in passes.logits], passes.tables) == ([read], 0)
    assert (list(report.fused), report.skipped) == (["blocks.0/loss"], {})


@pytest.mark.parametrize("name", REPORTED | LOOK_ALIKES)
def test_other_losses_stay_as_they_are(name):
    function = (REPORTED | LOOK_ALIKES)[name]
    *results, passes, report = run(function, torch.float32, True)
    torch.testing.assert_close(results, run(function, torch.float32, False)[:2], rtol=0, atol=0)
    assert (passes.logits, list(report.skipped)) == ([], ["blocks.0/loss"] * (name in REPORTED))


@pytest.mark.parametrize("without_gradient", ["entropy", "log_probs"])
@pytest.mark.parametrize("logits", [lambda x: x, lambda x: x.sin(), lambda x: x[:, :5]])
def test_an_entropy_joins_no_pass_of_another_grad_mode(without_gradient, logits):
    def function(x, targets):
        x = logits(x)
        with torch.set_grad_enabled(without_gradient != "log_probs"):
            log_probs = x.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
        with torch.set_grad_enabled(without_gradient != "entropy"):
            entropy = x.logsumexp(-1) - (x.softmax(-1) * x).sum(-1)
        return log_probs * entropy

    *results, passes, report = run(function, torch.float32, True)
    torch.testing.assert_close(results, run(function, torch.float32, False)[:2])
    assert sorted(report.fused.values()) == ["entropy(logits)", "log_probs(logits, targets)"]
    assert len(passes.logits) == 2


def test_an_entropy_that_is_refused_is_not_reported_as_fused():
    def function(x, targets):
        log_probs, chances = x.log_softmax(-1).gather(-1, targets[..., None])[..., 0], x.softmax(-1)
        return log_probs * (x.logsumexp(-1) - (chances * x).sum(-1)), chances

    model = model_of(lambda self, *given: function(*given))
    report, given = normkit.patch(model), (torch.randn(2, 5, 8), torch.randint(8, (2, 5)))
    torch.testing.assert_close(model(*given), function(*given))
    assert (list(report.fused.values()), len(report.skipped)) == (["log_probs(logits, targets)"], 1)


@pytest.mark.parametrize(
    ("loss", "is_left"),
    [
        (lambda self, x, targets: F.cross_entropy(x, targets), True),
        (lambda self, x, targets: torch.nn.CrossEntropyLoss()(x, targets), True),
        (lambda self, x, targets: normkit.cross_entropy(x, targets), False),
    ],
)
def test_a_loss_beside_the_loop_over_the_blocks_is_reported(loss, is_left):
    model = type("Stage", (Model,), {"forward": loss})()
    assert list(normkit.patch(model).skipped) == ["/loss"] * is_left
    assert not normkit.patch(model, skip=["/loss"]).skipped


def test_a_target_out_of_range_is_an_error():
    model = model_of(lambda self, x, targets: x.log_softmax(-1).gather(-1, targets))
    normkit.patch(model)
    with pytest.raises(ValueError, match="targets must be from 0 to 7"):
        model(torch.randn(2, 8), torch.tensor([[1], [-100]]))


@pytest.mark.parametrize("items", [None, 7, torch.tensor(7)])
def test_a_transformers_model_keeps_its_loss_and_its_logits(items):
    model, tokens = QWEN3.model(), QWEN3.inputs()["input_ids"]
    labels = tokens.masked_fill(tokens > 20, -100)

    def results(model):
        model.zero_grad()
        output = model(tokens, labels=labels, num_items_in_batch=items)
        output.loss.backward()
        return output.loss, output.logits, model.lm_head.weight.grad

    before, expected, report = layout(model), results(model), normkit.patch(model)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with Passes() as passes:
            torch.testing.assert_close(results(each), expected)
        assert (len(passes.logits), passes.tables) == (1, 0)
    assert report.fused["loss"] == "cross_entropy(logits, targets)"
    normkit.unpatch(model)
    assert layout(model) == before


def test_a_loss_function_of_the_users_is_traced_and_handed_back():
    def smoothed(logits, labels, **_):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)

    model, tokens = QWEN3.model(), QWEN3.inputs()["input_ids"]
    model.loss_function = smoothed
    expected, report = model(tokens, labels=tokens).loss, normkit.patch(model)
    torch.testing.assert_close(model(tokens, labels=tokens).loss, expected)
    assert "label smoothing" in report.skipped["loss"]
    normkit.unpatch(model)
    assert model.loss_function is smoothed


def test_returned_logits_that_are_changed_before_the_backward_give_an_error_with_the_cure():
    model, tokens = QWEN3.model(), QWEN3.inputs()["input_ids"]
    normkit.patch(model)
    output = model(tokens, labels=tokens)
    output.logits.detach().div_(2)
    with pytest.raises(RuntimeError, match=r"input of loss was changed.*skip=\['loss'\]"):
        output.loss.backward()


def test_a_loss_type_that_is_set_after_patch_is_followed():
    stock, model, tokens = QWEN3.model(), QWEN3.model(), QWEN3.inputs()["input_ids"]
    report = normkit.patch(model)
    causal = model(tokens, labels=tokens).loss
    stock.loss_type = model.loss_type = "ForMaskedLM"
    expected = stock(tokens, labels=tokens).loss
    assert not torch.allclose(expected, causal)
    for _ in range(2):
        torch.testing.assert_close(model(tokens, labels=tokens).loss, expected)
    assert list(report.skipped) == ["loss"]
