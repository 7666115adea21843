"""A small diffusion-transformer block, trained on several ranks to the losses of one process."""

import copy
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from dtensor_scenarios import mesh, split
from process_group import Scenarios
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.utils.checkpoint import checkpoint

import normkit
from support import ada_formula, randn

SCENARIOS = Scenarios()
BATCH, TOKENS, WIDTH = 4, 16, 48
STEPS = 4


class Block(nn.Module):
    def __init__(self, norm=normkit.ada_layer_norm, softmax=normkit.softmax):
        super().__init__()
        self.norm, self.softmax = norm, softmax
        self.modulation = nn.Linear(WIDTH, 4 * WIDTH)
        self.gamma = nn.Parameter(randn(WIDTH, mean=1.0, std=0.1))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x, condition):
        scale, shift, mlp_scale, mlp_shift = self.modulation(condition).chunk(4, -1)
        query, key, value = self.qkv(self.norm(x, scale, shift, self.gamma)).chunk(3, -1)
        if isinstance(x, DTensor):
            whole_sequence = [Replicate() if p == Shard(1) else p for p in x.placements]
            key, value = (t.redistribute(placements=whole_sequence) for t in (key, value))
        x = x + self.softmax(query @ key.mT / WIDTH**0.5, -1) @ value
        return x + self.mlp(self.norm(x, mlp_scale, mlp_shift))


def blocks_and_data():
    """normkit's block, the same in plain PyTorch, and x, the condition and the target."""
    ours, plain = Block(), Block(ada_formula, torch.softmax)
    plain.load_state_dict(ours.state_dict())
    x, condition = randn(BATCH, TOKENS, WIDTH), randn(BATCH, WIDTH)
    return ours, plain, (x, condition, x + condition[:, None])


def train(parameters, forward, x, condition, target):
    # Not Adam, which would hide a gradient that is off by the number of ranks.
    optimiser = torch.optim.SGD(parameters, lr=0.5)
    losses = []
    for _ in range(STEPS):
        optimiser.zero_grad()
        # Not mean(): on a split tensor it needs a reduction that gloo lacks in torch 2.7.
        loss = (forward(x, condition).float() - target).square().sum() / target.numel()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack([loss.full_tensor() if isinstance(loss, DTensor) else loss for loss in losses])


def assert_trains_like(losses, plain, data, rtol=1e-5):
    expected = train(plain.parameters(), plain, *data)
    assert expected[-1] < 0.8 * expected[0]
    torch.testing.assert_close(losses, expected, rtol=rtol, atol=0)


def my_batch(data):
    return [t.chunk(dist.get_world_size())[dist.get_rank()] for t in data]


def averaged(losses):
    dist.all_reduce(losses)
    return losses / dist.get_world_size()


def assert_same_gradients(ours, plain):
    for name, parameter in ours.named_parameters():
        gradient = parameter.grad.full_tensor() if isinstance(parameter, DTensor) else parameter.grad
        torch.testing.assert_close(gradient, plain.get_parameter(name).grad, rtol=1e-4, atol=1e-6)


@SCENARIOS.add(ranks=[2])
def block_under_ddp():
    ours, plain, data = blocks_and_data()
    model = nn.parallel.DistributedDataParallel(ours)
    assert_trains_like(averaged(train(model.parameters(), model, *my_batch(data))), plain, data)
    assert_same_gradients(ours, plain)


def in_bf16_shards(block):
    return fully_shard(block, mesh=mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


@SCENARIOS.add()
def block_under_fsdp2_with_bf16_and_checkpointing():
    """On four ranks the mesh is square, which makes this HSDP."""
    ours, plain, data = blocks_and_data()
    checkpointed, kept = in_bf16_shards(copy.deepcopy(ours)), in_bf16_shards(ours)
    forward = partial(checkpoint, checkpointed, use_reentrant=False)
    losses = train(checkpointed.parameters(), forward, *my_batch(data))
    assert torch.equal(losses, train(kept.parameters(), kept, *my_batch(data)))
    for first, second in zip(checkpointed.parameters(), kept.parameters(), strict=True):
        assert torch.equal(first.grad.to_local(), second.grad.to_local())
    assert_trains_like(averaged(losses), plain, data, rtol=torch.finfo(torch.bfloat16).eps)


@SCENARIOS.add(eager=(False,))
@SCENARIOS.add(ranks=[2], backends=["cpu"], compiled=(True,))
def block_with_a_split_sequence(compiled):
    ours, plain, data = blocks_and_data()
    distribute_module(ours, mesh())
    tokens, samples = ([Shard(0), last][-mesh().ndim :] for last in (Shard(1), Replicate()))
    forward = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    losses = train(ours.parameters(), forward, *map(split, data, (tokens, samples, tokens)))
    assert_trains_like(losses, plain, data)
    assert_same_gradients(ours, plain)


@SCENARIOS.add(ranks=[4], backends=["cpu"])
def rms_norm_under_hsdp_and_inductor():
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.gamma = nn.Parameter(torch.ones(4))

        def forward(self, x, scale):
            return normkit.ada_layer_norm(x, scale, weight=self.gamma, eps=1e-6, norm="rms")

    x, dy = torch.tensor([[1.0, 2, 3, 4]]), torch.ones(1, 4)
    module = Norm()
    module.compile(fullgraph=True)
    out = fully_shard(module, mesh=mesh())(x, torch.zeros(4))
    out.backward(dy)
    torch.testing.assert_close(out, F.rms_norm(x, (4,), eps=1e-6))
    torch.testing.assert_close(module.gamma.grad.full_tensor(), out[0])
