"""normkit.nn.SyncBatchNorm as a drop-in, with no process group."""

import copy

import pytest
import torch
from torch import nn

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
