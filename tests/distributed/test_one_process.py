"""normkit.nn.SyncBatchNorm as a drop-in, with no process group."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

from normkit.nn import SyncBatchNorm
from support import randn


@pytest.mark.parametrize(
    "options", [{}, {"affine": False}, {"track_running_stats": False}, {"momentum": None}]
)
def test_has_the_state_and_results_of_pytorchs(options):
    theirs, ours = nn.SyncBatchNorm(5, **options), SyncBatchNorm(5, **options)
    theirs(randn(4, 5))
    ours.load_state_dict(theirs.state_dict())
    x = randn(4, 5, 3, mean=1.0)
    for training in (True, False):
        assert torch.equal(ours.train(training)(x), theirs.train(training)(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert repr(ours) == repr(theirs)


def test_without_a_bias():
    module = SyncBatchNorm(5, bias=False)
    module.reset_parameters()
    assert [name for name, _ in module.named_parameters()] == ["weight"]
    assert SyncBatchNorm.convert_sync_batchnorm(module).bias is None


def test_conversion_shares_state_and_keeps_modes():
    twice, frozen = nn.BatchNorm2d(3, momentum=0.3), nn.BatchNorm2d(3, eps=0.1).eval().requires_grad_(False)
    model = nn.Sequential(
        twice, nn.Sequential(frozen, nn.InstanceNorm2d(3)), nn.SyncBatchNorm(3), twice, twice
    )
    before, state, group = copy.deepcopy(model), model.state_dict(keep_vars=True), object()
    assert SyncBatchNorm.convert_sync_batchnorm(model, group) is model
    for layer in model[0], model[1][0], model[2], model[3], model[4]:
        assert type(layer) is SyncBatchNorm
        assert layer.process_group is group
    assert all(tensor is state[name] for name, tensor in model.state_dict(keep_vars=True).items())
    x = randn(2, 3, 4, 4)
    assert torch.equal(model(x), before(x))
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


class WithRelu(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class Frozen(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


def wrapped(layer):
    layer.forward = lambda x, forward=layer.forward: forward(x).relu()
    return layer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: WithRelu(3), "1, a WithRelu: its own forward would be lost"),
        (lambda: Frozen(3), "a Frozen: its own train would be lost"),
        (lambda: wrapped(nn.BatchNorm2d(3)), "a BatchNorm2d: its own forward would be lost"),
        (
            lambda: register_parametrization(nn.BatchNorm2d(3), "weight", nn.Tanh()),
            "a ParametrizedBatchNorm2d",
        ),
        (nn.LazyBatchNorm2d, "a LazyBatchNorm2d: it is lazy"),
    ],
    ids=["forward", "train", "wrapped", "parametrized", "lazy"],
)
def test_conversion_refuses_to_lose_behaviour_and_changes_nothing(make, message):
    model = nn.Sequential(nn.BatchNorm2d(3), make())
    with pytest.raises(TypeError, match=message):
        SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm2d


def test_conversion_keeps_hooks_and_takes_a_subclass_that_only_sets_options():
    class Slow(nn.BatchNorm2d):
        def __init__(self):
            super().__init__(3, momentum=0.01)
            self.register_buffer("extra", torch.ones(1))

    model, x = nn.Sequential(nn.LazyBatchNorm2d(), Slow()).eval(), randn(2, 3, 4, 4)
    handle = model[1].register_forward_hook(lambda module, args, out: out.relu())
    expected, names = model(x), list(model.state_dict())
    SyncBatchNorm.convert_sync_batchnorm(model)
    assert [type(layer) for layer in model] == [SyncBatchNorm] * 2
    assert torch.equal(model(x), expected)
    assert list(model.state_dict()) == names
    handle.remove()
    assert model(x).min() < 0


def test_fx_traces_it():
    module, x = SyncBatchNorm(5).eval(), randn(4, 5)
    assert torch.equal(torch.fx.symbolic_trace(nn.Sequential(module))(x), module(x))
