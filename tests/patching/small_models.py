"""A model of nobody's, which Dynamo traces in a tenth of a second."""

import copy

import torch
from comparison import backpropagate
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.linear = nn.RMSNorm(8, eps=1e-6), nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x, scale):
        x = x + scale * self.linear(self.first(x) * (1 + scale))
        return x + scale * self.second(x).sin()


class MakesACudaTensor(Block):
    def forward(self, x, scale):
        x = super().forward(x, scale) * torch.ones(1, device="cuda")
        return x * x.detach().cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * x.detach().sin()


class Model(nn.Module):
    def __init__(self, block=Block, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.checkpoints = nn.ModuleList(block() for _ in range(depth)), False

    def forward(self, x, scale):
        for block in self.blocks:
            x = checkpoint(block, x, scale, use_reentrant=False) if self.checkpoints else block(x, scale)
        return x


def inputs(tokens=5):
    torch.manual_seed(tokens)
    return torch.randn(2, tokens, 8, requires_grad=True), (0.3 * torch.randn(2, 1, 8)).requires_grad_()


def gradients(model, tokens=5):
    given = inputs(tokens)
    model.zero_grad()
    output = model(*given)
    backpropagate(output)
    return [output.detach(), *copy.deepcopy([tensor.grad for tensor in (*given, *model.parameters())])]


class RMSNorm(nn.Module):
    """Written out as Llama's is, so that the stock backward keeps a float32 copy of x and not x."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(8) + 0.5)

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class OneBlock(nn.Module):
    checkpoints = False

    def __init__(self, block):
        super().__init__()
        self.blocks = nn.ModuleList([block])

    def forward(self, *given):
        (block,) = self.blocks
        return checkpoint(block, *given, use_reentrant=False) if self.checkpoints else block(*given)


def model_of(forward, extra=nn.Identity):
    """A model of one block with this forward, a ``norm``, a ``linear`` and an ``extra``."""
    torch.manual_seed(0)
    block = type("Block", (nn.Module,), {"forward": forward})()
    block.norm, block.linear, block.extra = RMSNorm(), nn.Linear(8, 8), extra()
    return OneBlock(block)


def both(forward, run, extra=nn.Identity, **options):
    """What ``run`` gives for such a model, stock and patched."""
    patched = model_of(forward, extra)
    normkit.patch(patched, **options)
    return run(model_of(forward, extra)), run(patched)
